/*
 * One row of a dense layer or a conv: out = x * weight * scale + bias, and a ReLU if asked for.
 *
 * The input is `runs` runs of `length` values, `stride` apart: the lines of a conv's window. The
 * weights come in panels of 8 outputs, [input][8], so that 8 sums stay in registers. Any outputs
 * that are left over follow, each with its weights in a row. `scale` and `bias` may be NULL.
 */
static void dense(const float *x, int runs, int stride, int length, const ELEMENT *weight,
                  const float *scale, const float *bias, float *out, int width, bool relu) {
    int j = 0;
    for (; j + 8 <= width; j += 8) {
        float s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0;
        for (int run = 0; run < runs; ++run) {
            const float *in = x + run * stride;
            for (int k = 0; k < length; ++k, weight += 8) {
                const float value = in[k];
                s0 += value * weight[0];
                s1 += value * weight[1];
                s2 += value * weight[2];
                s3 += value * weight[3];
                s4 += value * weight[4];
                s5 += value * weight[5];
                s6 += value * weight[6];
                s7 += value * weight[7];
            }
        }
        float *sums = out + j;
        sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3;
        sums[4] = s4, sums[5] = s5, sums[6] = s6, sums[7] = s7;
    }
    for (; j < width; ++j) {
        float sum = 0;
        for (int run = 0; run < runs; ++run)
            for (int k = 0; k < length; ++k) sum += x[run * stride + k] * *weight++;
        out[j] = sum;
    }
    for (j = 0; j < width; ++j) {
        float y = out[j];
        if (scale) y *= scale[j];
        if (bias) y += bias[j];
        out[j] = relu && y < 0 ? 0 : y;
    }
}
