/*
 * tanh to within 5e-7 of its value, in a third of the instructions of libm's. p / q is Lambert's
 * continued fraction for half the angle. The formula that gives the whole one never exceeds 1.
 */
static inline float rational_tanh(float x) {
    const float half = 0.5f * fabsf(x), y = half > 4.75f ? 4.75f : half, s = y * y;
    const float p = y * (135135.0f + s * (17325.0f + s * (378.0f + s)));
    const float q = 135135.0f + s * (62370.0f + s * (3150.0f + s * 28.0f));
    const float twice = 2.0f * p * q;
    return copysignf(twice / (twice + (q - p) * (q - p)), x);
}
