/* Whether no value is off by more than `allowed`. Floats without their sign are ordered as their
 * bits are, with NaN last. Comparing bits finds NaN even under -ffast-math. */
static bool are_near_ELEMENT(const ELEMENT *got, const ELEMENT *wanted, int count, float allowed) {
    uint32_t most, bits;
    memcpy(&most, &allowed, sizeof most);
    for (int i = 0; i < count; ++i) {
        const float error = (float)(got[i] - wanted[i]);
        memcpy(&bits, &error, sizeof bits);
        if ((bits & 0x7FFFFFFFu) > most && memcmp(got + i, wanted + i, sizeof *got)) return false;
    }
    return true;
}
