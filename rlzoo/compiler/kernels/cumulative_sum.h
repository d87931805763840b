/* Along the middle axis of [outer][length][inner]. An exclusive sum leaves each value's own out. */
static void cumulative_sum_ELEMENT(int outer, int length, int inner, bool exclusive, bool reverse,
                                   const ELEMENT *x, ELEMENT *out) {
    for (int i = 0; i < outer; ++i)
        for (int j = 0; j < inner; ++j) {
            ELEMENT total = 0;
            for (int k = 0; k < length; ++k) {
                const int place = (i * length + (reverse ? length - 1 - k : k)) * inner + j;
                out[place] = exclusive ? total : total + x[place];
                total += x[place];
            }
        }
}
