/* libm's functions in forms that a compiler vectorises. Each gives NaN for NaN. */

/* e^x = 2^n e^r, for a whole n from -126 to 127. Also gives e^r - 1. */
static inline float scaled_exp(float x, float n, float *rest) {
    const union { int32_t bits; float value; } power = {((int32_t)n + 127) << 23};
#ifdef FP_FAST_FMAF
    const float r = fmaf(n, -0.693147181f, x);
#else
    const float r = (float)(x - n * 0.6931471805599453);
#endif
    const float last = 1.0f / 720 + r * (1.0f / 5040 + r * (1.0f / 40320));
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * last);
    *rest = r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
    return (*rest + 1.0f) * power.value;
}

static inline float exponent_of(float x) {
    const float n = rintf(x * 1.44269504f);
    const float above = n > -126.0f ? n : -126.0f;
    return above < 127.0f ? above : 127.0f;
}

/* A result below 2e-38 is 0. */
static inline float vector_expf(float x) {
    float rest;
    const float y = scaled_exp(x, exponent_of(x), &rest);
    return x < -86.98f ? 0.0f : x > 88.72f ? INFINITY : y;
}

static inline float vector_expm1f(float x) {
    float rest;
    const float n = exponent_of(x), y = scaled_exp(x, n, &rest) - 1.0f;
    return x < -86.98f ? -1.0f : x > 88.72f ? INFINITY : n == 0.0f ? rest : y;
}

static inline float vector_tanhf(float x) {
    float rest;
    const float twice = 2.0f * fabsf(x), n = rintf(twice * 1.44269504f);
    const float y = scaled_exp(twice, n < 127.0f ? n : 127.0f, &rest) - 1.0f;
    const float grown = n == 0.0f ? rest : y, size = grown / (grown + 2.0f);
    return copysignf(twice > 20.0f ? 1.0f : size, x);
}

/* Abramowitz and Stegun's 7.1.26 and, where that loses digits, the Taylor series. */
static inline float vector_erff(float x) {
    const float s = x * x, t = 1.0f / (1.0f + 0.3275911f * fabsf(x));
    const float tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    const float far = 1.0f - t * (0.254829592f + t * (-0.284496736f + t * tail)) * vector_expf(-s);
    const float near = x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f - s * 0.0268662f)));
    return s < 0.0625f ? near : copysignf(far, x);
}

#define expf vector_expf
#define expm1f vector_expm1f
#define tanhf vector_tanhf
#define erff vector_erff
