/*
 * One row of a dense layer or a conv: out = x * weight * scale + bias, and a ReLU if asked for.
 *
 * The input is `runs` runs of `length` values, `stride` apart: the lines of a conv's window. Each
 * output has its weights in a row. `scale` and `bias` may be NULL.
 */
static void dense_small(const float *x, int runs, int stride, int length, const ELEMENT *weight,
                        const float *scale, const float *bias, float *out, int width, bool relu) {
    for (int j = 0; j < width; ++j) {
        float y = 0;
        for (int run = 0; run < runs; ++run)
            for (int k = 0; k < length; ++k) y += x[run * stride + k] * *weight++;
        if (scale) y *= scale[j];
        if (bias) y += bias[j];
        out[j] = relu && y < 0 ? 0 : y;
    }
}
