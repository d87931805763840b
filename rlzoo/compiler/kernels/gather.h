/* [outer][length][inner] -> [outer][count][inner], at indices that are known to be in range. */
static void gather_ELEMENT(int outer, int length, int inner, int count,
                           const ELEMENT *x, const int64_t *indices, ELEMENT *out) {
    for (int i = 0; i < outer; ++i, x += length * inner)
        for (int n = 0; n < count; ++n)
            for (int j = 0; j < inner; ++j) *out++ = x[(int)indices[n] * inner + j];
}
