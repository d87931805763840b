/*
 * A 3x3 conv of stride 1 by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016). Each tile of 4x4 outputs
 * takes 36 products for a pair of channels, where the plain conv takes 144.
 *
 * The points are 0, +-sqrt(1/2), +-sqrt(2) and infinity; packing.py transforms the weights with the
 * same. Images are channels-last, and both numbers of channels are multiples of LANES.
 */

typedef struct {
    int images, height, width, channels;
    int out_height, out_width, filters;
    /* The zeros above and to the left of the image, and the tiles that are multiplied together. */
    int top, left, group;
    /* Whether a ReLU comes before the conv, and after it. */
    bool rectify, relu;
} winograd_shape;

#define NEAR 0.707106781f
#define FAR 1.414213562f

/* Six neighbouring inputs, `from` apart, to the six factors of their products, `to` apart. */
KERNEL void to_factors(const floats *d, ptrdiff_t from, floats *out, ptrdiff_t to) {
    const floats d0 = d[0], d1 = d[from], d2 = d[2 * from];
    const floats d3 = d[3 * from], d4 = d[4 * from], d5 = d[5 * from];
    const floats near_even = d4 - 2.0f * d2, near_odd = d3 - 2.0f * d1;
    const floats far_even = d4 - 0.5f * d2, far_odd = d3 - 0.5f * d1;
    out[0] = d0 + d4 - 2.5f * d2;
    out[to] = near_even + NEAR * near_odd;
    out[2 * to] = near_even - NEAR * near_odd;
    out[3 * to] = far_even + FAR * far_odd;
    out[4 * to] = far_even - FAR * far_odd;
    out[5 * to] = d1 + d5 - 2.5f * d3;
}

/* Six products, `from` apart, to four neighbouring outputs, `to` apart. */
KERNEL void to_outputs(const floats *m, ptrdiff_t from, floats *out, ptrdiff_t to) {
    const floats near_even = m[from] + m[2 * from], near_odd = m[from] - m[2 * from];
    const floats far_even = m[3 * from] + m[4 * from], far_odd = m[3 * from] - m[4 * from];
    out[0] = m[0] + near_even + far_even;
    out[to] = NEAR * near_odd + FAR * far_odd;
    out[2 * to] = 0.5f * near_even + 2.0f * far_even;
    out[3 * to] = m[5 * from] + 0.5f * NEAR * near_odd + 2.0f * FAR * far_odd;
}

/* The 6x6 inputs from (y, x) on, to 36 factors for each channel, `stride` vectors apart. */
KERNEL void transform_input(const winograd_shape *s, bool inside, const float *image, int y, int x,
                            floats *factors, ptrdiff_t stride) {
    for (int c = 0; c < s->channels; c += LANES) {
        floats lines[6][6];
        UNROLLED for (int i = 0; i < 6; ++i) {
            floats d[6];
            UNROLLED for (int j = 0; j < 6; ++j) {
                const bool there = inside || ((unsigned)(y + i) < (unsigned)s->height &&
                                              (unsigned)(x + j) < (unsigned)s->width);
                const ptrdiff_t pixel = (ptrdiff_t)(y + i) * s->width + x + j;
                d[j] = there ? *(const floats *)(image + pixel * s->channels + c) : (floats){0};
                if (s->rectify) d[j] = rectified(d[j]);
            }
            to_factors(d, 1, lines[i], 1);
        }
        UNROLLED for (int j = 0; j < 6; ++j)
            to_factors(&lines[0][j], 6, factors + j * stride + c / LANES, 6 * stride);
    }
}

/* 36 products for each filter, `stride` vectors apart, to the 4x4 outputs from (y, x) on. */
KERNEL void transform_output(const winograd_shape *s, const floats *products, ptrdiff_t stride,
                             int y, int x, const float *bias, const float *residual, float *image) {
    for (int c = 0; c < s->filters; c += LANES) {
        floats columns[4][6];
        UNROLLED for (int j = 0; j < 6; ++j)
            to_outputs(products + j * stride + c / LANES, 6 * stride, &columns[0][j], 6);
        UNROLLED for (int i = 0; i < 4; ++i) {
            if (s->out_height % 4 && y + i >= s->out_height) break;
            floats line[4];
            to_outputs(columns[i], 1, line, 1);
            UNROLLED for (int j = 0; j < 4; ++j) {
                if (s->out_width % 4 && x + j >= s->out_width) break;
                const ptrdiff_t place = ((ptrdiff_t)(y + i) * s->out_width + x + j) * s->filters + c;
                floats value = line[j];
                if (bias) value += *(const floats *)(bias + c);
                if (residual) value += *(const floats *)(residual + place);
                *(floats *)(image + place) = s->relu ? rectified(value) : value;
            }
        }
    }
}

/* `height` tiles' factors at one of the 36 positions, times one panel of that position's weights. */
KERNEL void multiply_factors(int height, int vectors, int channels, const float *factors,
                             const float *panel, float *products, int padded) {
    const char *rows[8];
    floats sums[8][8];
    UNROLLED for (int r = 0; r < height; ++r) rows[r] = (const char *)(factors + r * channels);
    const range all = {0, channels};
    multiply_tile(FLOAT32, height, vectors, rows, (range){0, 1}, 0, channels, all, panel, sums);
    UNROLLED for (int r = 0; r < height; ++r)
        UNROLLED for (int v = 0; v < vectors; ++v) ((floats *)(products + r * padded))[v] = sums[r][v];
}

/* The weights are [36][panel][channels][vectors * LANES]. */
KERNEL void winograd(const winograd_shape *s, int height, int vectors, const float *x,
                     const float *weight, const float *bias, const float *residual, float *scratch,
                     float *out) {
    const int across = (s->out_width + 3) / 4, per_image = across * ((s->out_height + 3) / 4);
    const int tiles = s->images * per_image, panel = vectors * LANES, rest = tiles % height;
    const int padded = (s->filters + panel - 1) / panel * panel;
    /* A cache line more than is needed, or the 36 positions could all fall into one set. */
    const int factor_stride = s->group * s->channels + 16, product_stride = s->group * padded + 16;
    float *factors = scratch, *products = scratch + 36 * factor_stride;
    for (int first = 0; first < tiles; first += s->group) {
        const int count = tiles - first < s->group ? tiles - first : s->group;
        for (int t = 0; t < count; ++t) {
            const unsigned image = (unsigned)(first + t) / per_image, tile = (unsigned)(first + t) % per_image;
            const int top = (int)(tile / across) * 4 - s->top, left = (int)(tile % across) * 4 - s->left;
            const float *source = x + (ptrdiff_t)image * s->height * s->width * s->channels;
            floats *own = (floats *)(factors + t * s->channels);
            if (top >= 0 && left >= 0 && top + 6 <= s->height && left + 6 <= s->width)
                transform_input(s, true, source, top, left, own, factor_stride / LANES);
            else
                transform_input(s, false, source, top, left, own, factor_stride / LANES);
        }
        for (int position = 0; position < 36; ++position)
            for (int left = 0; left < padded; left += panel) {
                const float *in = factors + position * factor_stride;
                const float *own = weight + ((ptrdiff_t)position * padded + left) * s->channels;
                float *to = products + position * product_stride + left;
                int t = 0;
                for (; t + height <= count; t += height)
                    multiply_factors(height, vectors, s->channels, in + t * s->channels, own, to + t * padded, padded);
                if (rest && t < count)
                    multiply_factors(rest, vectors, s->channels, in + t * s->channels, own, to + t * padded, padded);
            }
        for (int t = 0; t < count; ++t) {
            const unsigned image = (unsigned)(first + t) / per_image, tile = (unsigned)(first + t) % per_image;
            const ptrdiff_t start = (ptrdiff_t)image * s->out_height * s->out_width * s->filters;
            transform_output(s, (const floats *)(products + t * padded), product_stride / LANES,
                             (int)(tile / across) * 4, (int)(tile % across) * 4, bias,
                             residual ? residual + start : NULL, out + start);
        }
    }
}
