/* [outer][length][inner] -> [outer][inner]: where the largest or the smallest value is. Of equal
 * ones it takes the first, or the last. */
static void arg_extreme_ELEMENT(int outer, int length, int inner, bool largest, bool last,
                                const ELEMENT *x, int64_t *out) {
    for (int i = 0; i < outer; ++i, x += length * inner)
        for (int j = 0; j < inner; ++j) {
            ELEMENT best = x[j];
            int place = 0;
            for (int k = 1; k < length; ++k) {
                const ELEMENT value = x[k * inner + j];
                const bool better = (largest ? value > best : value < best) | (last & (value == best));
                best = better ? value : best;
                place = better ? k : place;
            }
            *out++ = place;
        }
}
