// Puts, gets, atomics and barriers under OpenSHMEM, on its heap and on globals.

#include <shmem.h>
#include <stdio.h>
#include <string.h>

#define CHECK(condition)                                                           \
    if (!(condition)) {                                                            \
        fprintf(stderr, "%s:%d: PE %d: %s\n", __FILE__, __LINE__, me, #condition); \
        shmem_global_exit(1);                                                      \
    }

enum { LEN = 1 << 17, ROUNDS = 50 };

struct target {
    long data[LEN], counter, winner, wins, flag;
};

static struct target global;
static long out[LEN], in[LEN];

static void check(struct target *it) {
    int me = shmem_my_pe(), count = shmem_n_pes(), right = (me + 1) % count;
    for (long i = 0; i < LEN; i++) out[i] = me + i;
    shmem_long_put_nbi(it->data, out, LEN, right);
    shmem_fence();
    shmem_long_p(&it->flag, 1, right);
    shmem_long_wait_until(&it->flag, SHMEM_CMP_EQ, 1);
    for (long i = 0; i < LEN; i++) CHECK(it->data[i] == (me + count - 1) % count + i);
    for (int i = 0; i < ROUNDS; i++) CHECK(shmem_long_atomic_fetch_add(&it->counter, 1, 0) >= i);
    if (shmem_long_atomic_compare_swap(&it->winner, 0, me + 1, 0) == 0) shmem_long_atomic_inc(&it->wins, 0);
    shmem_barrier_all();
    shmem_long_get(in, it->data, LEN, right);
    CHECK(!memcmp(in, out, sizeof in));
    CHECK(shmem_long_g(&it->counter, 0) == count * ROUNDS && shmem_long_g(&it->wins, 0) == 1);
    shmem_barrier_all();
}

int main(void) {
    shmem_init();
    struct target *on_heap = shmem_calloc(1, sizeof *on_heap);
    check(on_heap);
    check(&global);
    shmem_free(on_heap);
    shmem_finalize();
    return 0;
}
