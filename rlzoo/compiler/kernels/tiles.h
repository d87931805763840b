/*
 * Dense layers and convs in tiles of outputs that stay in vector registers.
 *
 * Every size is a constant at each call, and all of this is inlined, so each layer gets its own
 * loops. The three precisions differ only in how a product is summed: each 32 bits of the input
 * and of the weights hold one float32, two bfloat16 or four bytes along the depth.
 */

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KERNEL static inline __attribute__((always_inline, unused))
#ifdef __clang__
/* Given a number, clang unrolls before it inlines, and the sums never reach registers. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t unsigned_words __attribute__((vector_size(4 * LANES)));
typedef int32_t word __attribute__((aligned(1), may_alias));
typedef enum { FLOAT32, BFLOAT16, INT8 } precision;

/* One axis of a conv: `positions` windows of `taps`, `step` apart, of which the first starts
 * `padding` before an image of `size`. */
typedef struct { int positions, taps, step, padding, size; } window_axis;
typedef struct { int first, end; } range;

/* The rows are up to three nested loops: for a conv, over images, lines and pixels. The input of
 * a row is `runs` runs of `run_length` values: for a conv, the lines of its window. */
typedef struct {
    int rows[3], x_strides[3], out_strides[3];
    int runs, run_stride, run_length, width;
    int rows_per_scale;
    bool relu;
    /* Given only for a conv that is to skip its padding. */
    window_axis lines, pixels;
} dense_shape;

/* Keeps NaN. */
KERNEL floats rectified(floats x) { return (floats)((words)x & ~(x < 0)); }

/* sums + the products of unsigned bytes in `x` and signed bytes in `w`, four to a lane. */
KERNEL words add_byte_products(words sums, words x, words w) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)w);
#elif LANES == 16 && defined(__AVX512BW__)
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)x, (__m512i)w);
    return sums + (words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif LANES == 8 && defined(__AVXVNNI__)
    return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)x, (__m256i)w);
#elif LANES == 8 && defined(__AVX2__)
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)x, (__m256i)w);
    return sums + (words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8)
        sums += ((x >> shift) & 255) * ((words)((unsigned_words)w << (24 - shift)) >> 24);
    return sums;
#endif
}

/* sums + the products of the bfloat16 values in `x` and `w`, two to a lane. */
KERNEL floats add_bfloat16_products(floats sums, words x, words w) {
#if LANES == 16 && defined(__AVX512BF16__)
    return (floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)x, (__m512bh)w);
#else
    sums += (floats)((unsigned_words)x << 16) * (floats)((unsigned_words)w << 16);
    return sums + (floats)(x & -65536) * (floats)(w & -65536);
#endif
}

/* sums[row][vector] = the products of these rows of the input with one panel of the weights, over
 * the `used` part of these `runs`. `run_stride` is in bytes; `run_words` and `used` count 32 bits. */
KERNEL void multiply_tile(precision kind, int height, int vectors, const char *const *x, range runs,
                          int run_stride, int run_words, range used, const void *panel,
                          floats sums[][8]) {
    words whole[8][8];
    UNROLLED for (int r = 0; r < height; ++r)
        UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = (floats){0}, whole[r][v] = (words){0};
    for (ptrdiff_t run = runs.first; run < runs.end; ++run) {
        const floats *weight = (const floats *)panel + (run * run_words + used.first) * vectors;
        const ptrdiff_t start = run * run_stride, end = start + 4 * (ptrdiff_t)used.end;
        for (ptrdiff_t k = start + 4 * (ptrdiff_t)used.first; k < end; k += 4, weight += vectors)
            UNROLLED for (int r = 0; r < height; ++r)
                UNROLLED for (int v = 0; v < vectors; ++v) {
                    if (kind == FLOAT32) {
                        sums[r][v] += *(const float *)(x[r] + k) * weight[v];
                        continue;
                    }
                    const words group = (words){0} + *(const word *)(x[r] + k);
                    if (kind == INT8)
                        whole[r][v] = add_byte_products(whole[r][v], group, (words)weight[v]);
                    else
                        sums[r][v] = add_bfloat16_products(sums[r][v], group, (words)weight[v]);
                }
    }
    if (kind == INT8)
        UNROLLED for (int r = 0; r < height; ++r)
            UNROLLED for (int v = 0; v < vectors; ++v)
                sums[r][v] = __builtin_convertvector(whole[r][v], floats);
}

/* How far row number `row` lies from the first, with these strides for the three loops. */
KERNEL ptrdiff_t row_offset(const dense_shape *shape, const int *strides, unsigned row) {
    if (shape->rows[0] * shape->rows[1] == 1) return (ptrdiff_t)row * strides[2];
    const unsigned line = row / shape->rows[2], image = shape->rows[0] == 1 ? 0 : line / shape->rows[1];
    return (ptrdiff_t)image * strides[0] + (ptrdiff_t)(line - image * shape->rows[1]) * strides[1] +
           (ptrdiff_t)(row - line * shape->rows[2]) * strides[2];
}

/* The taps that lie on the image in any of the windows from number `first` to `last`. The numbers
 * count on through the lines or images that follow. */
KERNEL range taps_on_image(window_axis axis, unsigned first, unsigned last) {
    if (first / axis.positions != last / axis.positions) return (range){0, axis.taps};
    const int from = axis.padding - (int)(last % axis.positions) * axis.step;
    const int to = axis.padding - (int)(first % axis.positions) * axis.step + axis.size;
    return (range){from > 0 ? from : 0, to < axis.taps ? to : axis.taps};
}

/* The outputs from column `left` on, for `height` rows from `top` on. */
KERNEL void dense_tile(const dense_shape *shape, precision kind, int height, int vectors, int top,
                       int left, const void *x, const void *weight, const float *scale,
                       const float *x_scale, const float *bias, const float *residual, float *out) {
    const int bytes = kind == FLOAT32 ? 4 : kind == BFLOAT16 ? 2 : 1;
    const int run_words = shape->run_length * bytes / 4, rest = shape->width % LANES;
    const char *rows[8];
    floats sums[8][8];
    UNROLLED for (int r = 0; r < height; ++r)
        rows[r] = (const char *)x + bytes * row_offset(shape, shape->x_strides, top + r);
    range runs = {0, shape->runs}, used = {0, run_words};
    if (shape->lines.taps) {
        const int last = top + height - 1, across = shape->pixels.positions;
        const int tap_bytes = shape->run_length / shape->pixels.taps * bytes;
        const range taps = taps_on_image(shape->pixels, top, last);
        runs = taps_on_image(shape->lines, top / across, last / across);
        used = (range){taps.first * tap_bytes / 4, (taps.end * tap_bytes + 3) / 4};
    }
    multiply_tile(kind, height, vectors, rows, runs, shape->run_stride * bytes, run_words, used,
                  (const word *)weight + (ptrdiff_t)left * shape->runs * run_words, sums);
    UNROLLED for (int r = 0; r < height; ++r) {
        float *line = out + row_offset(shape, shape->out_strides, top + r);
        const ptrdiff_t first = (ptrdiff_t)(top + r) * shape->width;
        UNROLLED for (int v = 0; v < vectors; ++v) {
            const int j = left + v * LANES;
            if (shape->width % (vectors * LANES) && j >= shape->width) continue;
            const bool whole = !rest || j + LANES <= shape->width;
            floats y = sums[r][v], added = {0};
            if (kind == INT8) y *= *(const floats *)(scale + j) * x_scale[(top + r) / shape->rows_per_scale];
            if (bias) y += *(const floats *)(bias + j);
            if (residual) {
                if (whole) added = *(const floats *)(residual + first + j);
                else memcpy(&added, residual + first + j, 4 * rest);
                y += added;
            }
            if (shape->relu) y = rectified(y);
            if (whole) *(floats *)(line + j) = y;
            else memcpy(line + j, &y, 4 * rest);
        }
    }
}

/* out = x * weight + bias + residual, and a ReLU if asked for. For INT8, the product is scaled by
 * `scale` for each output and by `x_scale` for each `rows_per_scale` rows. The weights are
 * [panel][depth][vectors * LANES]; they, `scale` and `bias` are padded to whole panels. */
KERNEL void dense_in_tiles(const dense_shape *shape, precision kind, int height, int vectors,
                           const void *x, const void *weight, const float *scale,
                           const float *x_scale, const float *bias, const float *residual,
                           float *out) {
    const int rows = shape->rows[0] * shape->rows[1] * shape->rows[2], rest = rows % height;
    /* A band of the input stays in the L2 cache while each panel of the weights passes over it. */
    const int fitting = 32768 / (shape->runs * shape->run_length) / height;
    const int band = height * (fitting < 4 ? 4 : fitting);
    for (int start = 0; start < rows; start += band) {
        const int end = start + band < rows - rest ? start + band : rows - rest;
        for (int left = 0; left < shape->width; left += vectors * LANES) {
            for (int top = start; top < end; top += height)
                dense_tile(shape, kind, height, vectors, top, left, x, weight, scale, x_scale, bias,
                           residual, out);
            if (rest && start + band >= rows)
                dense_tile(shape, kind, rest, vectors, rows - rest, left, x, weight, scale, x_scale,
                           bias, residual, out);
        }
    }
}
