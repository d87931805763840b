/*
 * Runs an exported policy on rows of bytes. What comes before this defines rlzoo_state,
 * rlzoo_reset, rlzoo_step(state, row), and RLZOO_STATE, which is where a row holds its state.
 * A row's first byte says whether its episode has started.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

void rlzoo_run(char *row, size_t count, size_t stride) {
    for (; count--; row += stride) {
        rlzoo_state *const state = (rlzoo_state *)(row + RLZOO_STATE);
        if (!row[0]) rlzoo_reset(state);
        row[0] = 1;
        rlzoo_step(state, row);
    }
}

/*
 * The loop of a process of its own. It first sends the size of a state. Each request then has a
 * number of rows, how many bytes of each follow, and the size of a whole row. The same bytes go
 * back. An alarm ends a step that hangs.
 */
void rlzoo_serve(int requests, int replies, unsigned seconds) {
    FILE *const in = fdopen(requests, "rb"), *const out = fdopen(replies, "wb");
    const struct rlimit no_core_file = {0, 0};
    uint64_t sizes[3] = {sizeof(rlzoo_state)};
    setrlimit(RLIMIT_CORE, &no_core_file);
    fwrite(sizes, sizeof *sizes, 1, out);
    while (!fflush(out) && fread(sizes, sizeof sizes, 1, in)) {
        const size_t count = sizes[0], sent = sizes[1];
        char *const rows = malloc(count * sent), *const row = calloc(1, sizes[2]);
        if (!rows || !row || fread(rows, sent, count, in) != count) return;
        for (size_t number = 0; number < count; ++number) {
            memcpy(row, rows + number * sent, sent);
            alarm(seconds);
            rlzoo_run(row, 1, 0);
            memcpy(rows + number * sent, row, sent);
        }
        alarm(0);
        fwrite(rows, sent, count, out);
        free(rows), free(row);
    }
}
