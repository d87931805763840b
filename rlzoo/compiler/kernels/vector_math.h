/* libm's functions in forms that a compiler vectorises. Each gives NaN for NaN. */

#define MATH static inline __attribute__((always_inline, unused))

/* e^x = 2^n e^r, for a whole n from -125 to 128. Also gives e^r - 1. */
MATH float scaled_exp(float x, float n, float *rest) {
    /* Half of 2^n, since no float holds 2^128. */
    const union { int32_t bits; float value; } half = {((int32_t)n + 126) << 23};
#ifdef FP_FAST_FMAF
    const float r = fmaf(n, -0.693147181f, x);
#else
    const float r = (float)(x - n * 0.6931471805599453);
#endif
    /* A minimax fit, to within 2e-8 of the value. */
    const float tail = 0.0416672f + r * (0.008366514f + r * 0.001388252f);
    *rest = r + r * r * (0.49999998f + r * (0.16666544f + r * tail));
    return (2.0f * *rest + 2.0f) * half.value;
}

MATH float exponent_of(float x) {
    const float n = rintf(x * 1.44269504f);
    const float above = n > -125.0f ? n : -125.0f;
    return above < 128.0f ? above : 128.0f;
}

/* Within 5e-7 of the value, or 2e-5 above 2e38, where n is held at 127. Below 2e-38 it is 0. */
MATH float vector_expf(float x) {
    float rest;
    const float y = scaled_exp(x, exponent_of(x), &rest);
    return x < -86.98f ? 0.0f : x > 88.72283f ? INFINITY : y;
}

MATH float vector_expm1f(float x) {
    float rest;
    const float n = exponent_of(x), y = scaled_exp(x, n, &rest) - 1.0f;
    return x < -86.98f ? -1.0f : x > 88.72283f ? INFINITY : n == 0.0f ? rest : y;
}

/* p / q is a minimax fit, to within 3e-8 of the value. Its rounding errors could take it past 1. */
MATH float vector_tanhf(float x) {
    const float y = fabsf(x), s = y * y;
    const float p = 0.13382687f + s * (3.4974576e-3f + s * (2.0635821e-5f + s * 1.3384289e-8f));
    const float q = 0.46716008f + s * (2.5884361e-2f + s * (3.2885172e-4f + s * 7.7902485e-7f));
    const float size = y * (1.0f + s * p) / (1.0f + s * q);
    return copysignf(((y > 9.0f) | (size > 1.0f)) ? 1.0f : size, x);
}

/* Abramowitz and Stegun's 7.1.26 and, where that loses digits, the Taylor series. */
MATH float vector_erff(float x) {
    const float s = x * x, t = 1.0f / (1.0f + 0.3275911f * fabsf(x));
    const float tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    const float far = 1.0f - t * (0.254829592f + t * (-0.284496736f + t * tail)) * vector_expf(-s);
    const float near = x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f - s * 0.0268662f)));
    return s < 0.0625f ? near : copysignf(far, x);
}

/* log(2^n m) for m in [sqrt(1/2), sqrt(2)), by the series of 2 atanh((m - 1) / (m + 1)). */
MATH float vector_logf(float x) {
    const int tiny = x < 1e-30f;
    const union { float value; int32_t bits; } given = {tiny ? x * 0x1p64f : x};
    const int32_t n = ((given.bits & 0x7fffffff) - 0x3f3504f3) >> 23;
    const union { uint32_t bits; float value; } m = {(uint32_t)given.bits - ((uint32_t)n << 23)};
    const float r = (m.value - 1.0f) / (m.value + 1.0f), s = r * r;
    const float series = s * (2.0f / 3 + s * (2.0f / 5 + s * (2.0f / 7 + s * (2.0f / 9))));
    const float y = (float)(tiny ? n - 64 : n) * 0.693147181f + (r * series + 2.0f * r);
    return x > 0.0f ? (x < INFINITY ? y : x) : x == 0.0f ? -INFINITY : NAN;
}

/* The factor makes up for the digits of x that 1 + x loses. */
MATH float vector_log1pf(float x) {
    const float sum = 1.0f + x;
    return sum == 1.0f ? x : vector_logf(sum) * (x / (sum - 1.0f));
}

/* To the nearest, and to even at a tie. */
MATH uint16_t to_bfloat16(float x) {
    const union { float value; uint32_t bits; } given = {x};
    const uint32_t rounded = given.bits + 0x7fff + ((given.bits >> 16) & 1);
    return (uint16_t)(x != x ? 0x7fc0 : rounded >> 16);
}
