/*
 * A batch, in blocks of BLOCK rows. Threads take the next block that is free, so a thread that
 * starts late costs little. `run_block` and `advance_state` are written for each network.
 */

#include <pthread.h>

enum { MOST_THREADS = 64 };

typedef struct {
    void *const *table;
    ptrdiff_t batch, thread, *next_block;
    int sound;
} worker;

static void *run_blocks(void *given) {
    worker *self = (worker *)given;
    const ptrdiff_t blocks = self->batch / BLOCK;
    ptrdiff_t block;
    while ((block = __atomic_fetch_add(self->next_block, 1, __ATOMIC_RELAXED)) < blocks) {
        self->sound &= run_block(self->table, block * BLOCK, self->thread);
        /* Rows that are left over make a block with some of the last one's, which must be done. */
        if (block == blocks - 1 && self->batch % BLOCK)
            self->sound &= run_block(self->table, self->batch - BLOCK, self->thread);
    }
    return NULL;
}

int rlzoo_step(void *const *table) {
    const ptrdiff_t batch = (ptrdiff_t)table[0], wanted = (ptrdiff_t)table[1];
    worker workers[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    ptrdiff_t next_block = 0, started = 1;
    workers[0] = (worker){table, batch, 0, &next_block, 1};
    for (; started < wanted && started < MOST_THREADS; ++started) {
        workers[started] = (worker){table, batch, started, &next_block, 1};
        if (pthread_create(&threads[started], NULL, run_blocks, &workers[started])) break;
    }
    run_blocks(&workers[0]);
    int sound = workers[0].sound;
    for (ptrdiff_t n = 1; n < started; ++n) {
        pthread_join(threads[n], NULL);
        sound &= workers[n].sound;
    }
    if (sound) advance_state(table, batch);
    return sound;
}
