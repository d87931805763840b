/*
 * One row of a dense layer after a ReLU. Such a layer takes as long as reading its weights does,
 * and about half of its inputs are zero, so their weights are never read.
 *
 * The weights are [depth][width], with the width padded to whole vectors, as `sums` is. `nonzero`
 * is room for the positions of the inputs that count. NaN is one of those.
 */
KERNEL void dense_skipping_zeros(int depth, int width, bool relu, const float *x,
                                 const float *weight, const float *bias, const float *residual,
                                 int32_t *nonzero, float *sums, float *out) {
    enum { AT_ONCE = 8 };
    const int padded = (width + LANES - 1) / LANES * LANES;
    int count = 0;
    for (int k = 0; k < depth; ++k) {
        nonzero[count] = k;
        count += x[k] != 0;
    }
    memset(sums, 0, sizeof(float) * padded);
    for (int first = 0; first < count; first += AT_ONCE) {
        const float *rows[AT_ONCE];
        float values[AT_ONCE];
        UNROLLED for (int n = 0; n < AT_ONCE; ++n) {
            const int k = nonzero[first + n < count ? first + n : first];
            rows[n] = weight + (ptrdiff_t)k * padded;
            values[n] = first + n < count ? x[k] : 0;
        }
        for (int j = 0; j < padded; j += LANES) {
            floats y = *(floats *)(sums + j);
            UNROLLED for (int n = 0; n < AT_ONCE; ++n) y += values[n] * *(const floats *)(rows[n] + j);
            *(floats *)(sums + j) = y;
        }
    }
#pragma omp simd
    for (int j = 0; j < width; ++j) {
        const float y = sums[j] + (bias ? bias[j] : 0) + (residual ? residual[j] : 0);
        out[j] = relu && y < 0 ? 0 : y;
    }
}
