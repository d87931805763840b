/*
 * One row of a dense layer or a conv: out = x * weight + bias, and a ReLU if asked for.
 *
 * The input is `runs` runs of `length` values, `stride` apart: the lines of a conv's window. The
 * weights come in panels of 8 outputs, [input][8], so that 8 sums stay in registers. The last panel
 * may be narrower. Its spare sums read on into the next weights, or into zeros after the last,
 * and are dropped. `bias` may be NULL.
 */
static void dense(const float *x, int runs, int stride, int length, const float *weight,
                  const float *bias, float *out, int width, bool relu) {
    for (int first = 0; first < width; first += 8) {
        const int panel = width - first < 8 ? width - first : 8;
        float s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0;
        for (int run = 0; run < runs; ++run) {
            const float *in = x + run * stride, *const end = in + length;
            do {
                const float value = *in++;
                s0 += value * weight[0];
                s1 += value * weight[1];
                s2 += value * weight[2];
                s3 += value * weight[3];
                s4 += value * weight[4];
                s5 += value * weight[5];
                s6 += value * weight[6];
                s7 += value * weight[7];
                weight += panel;
            } while (in != end);
        }
        const float sums[8] = {s0, s1, s2, s3, s4, s5, s6, s7};
        for (int j = 0; j < panel; ++j) {
            const float y = bias ? sums[j] + bias[first + j] : sums[j];
            out[first + j] = relu && y < 0 ? 0 : y;
        }
    }
}
