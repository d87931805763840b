/* [outer][length][inner] -> [outer][count][inner]: the largest or the smallest values in order, and
 * where they were. Of equal ones the first comes first. NaN counts as the largest, as in torch. */
static void top_k_ELEMENT(int outer, int length, int inner, int count, bool largest,
                          const ELEMENT *x, ELEMENT *out, int64_t *places) {
    for (int i = 0; i < outer; ++i, x += length * inner, out += count * inner, places += count * inner)
        for (int j = 0; j < inner; ++j)
            for (int k = 0; k < length; ++k) {
                const ELEMENT value = x[k * inner + j];
                int n = k < count ? k : count;
                for (; n > 0; --n) {
                    const ELEMENT other = out[(n - 1) * inner + j];
                    const ELEMENT high = largest ? value : other, low = largest ? other : value;
                    if (high <= low || isnan((float)low)) break;
                    if (n < count) {
                        out[n * inner + j] = other;
                        places[n * inner + j] = places[(n - 1) * inner + j];
                    }
                }
                if (n < count) out[n * inner + j] = value, places[n * inner + j] = k;
            }
}
