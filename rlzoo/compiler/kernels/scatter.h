/* A copy of x, with each update at its flat index, which is known to be in range. `how` combines
 * it with what is there: '=' replaces, '+' adds, '*' multiplies, and '>' and '<' keep an extreme. */
static void scatter_ELEMENT(int size, int count, char how, const ELEMENT *x,
                            const int64_t *indices, const ELEMENT *updates, ELEMENT *out) {
    memcpy(out, x, sizeof *x * size);
    for (int n = 0; n < count; ++n) {
        ELEMENT *place = out + indices[n];
        const ELEMENT old = *place, update = updates[n];
        if (how == '+') *place = old + update;
        else if (how == '*') *place = (ELEMENT)(0 + old * update);
        else if (how == '=' || isnan((float)update) || (how == '>' ? update > old : update < old))
            *place = update;
    }
}
