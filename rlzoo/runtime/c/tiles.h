/* A matrix product in tiles that fit the vector registers. Its sizes are constants at each call. */

#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 6 };

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

static inline __attribute__((always_inline)) void product_tile(
    int height, int vectors, int depth, int width,
    const float *x, const float *weight, const float *bias, float *out
) {
    lanes sums[TILE_ROWS][TILE_VECTORS];
    for (int r = 0; r < height; ++r)
        for (int v = 0; v < vectors; ++v) sums[r][v] = bias ? ((const lanes *)bias)[v] : (lanes){0};
    for (int k = 0; k < depth; ++k)
        for (int r = 0; r < height; ++r)
            for (int v = 0; v < vectors; ++v)
                sums[r][v] += x[r * depth + k] * ((const lanes *)(weight + k * width))[v];
    for (int r = 0; r < height; ++r)
        for (int v = 0; v < vectors; ++v) ((lanes *)(out + r * width))[v] = sums[r][v];
}

/* [rows, depth] times [depth, width]. The last tile on each side overlaps the one before it. */
static inline __attribute__((always_inline)) void tiled_product(
    int rows, int depth, int width,
    const float *x, const float *weight, const float *bias, float *out
) {
    const int vectors = width < TILE_VECTORS * LANES ? width / LANES : TILE_VECTORS;
    const int height = rows < TILE_ROWS ? rows : TILE_ROWS;
    const int columns = vectors * LANES;
    for (int left = 0; left < width; left += columns) {
        const int j = left + columns > width ? width - columns : left;
        for (int top = 0; top < rows; top += height) {
            const int i = top + height > rows ? rows - height : top;
            product_tile(
                height, vectors, depth, width,
                x + i * depth, weight + j, bias ? bias + j : 0, out + i * width + j
            );
        }
    }
}
