// Messages, puts, gets, atomics and barriers under MPI.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                           \
    if (!(condition)) {                                                            \
        fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, rank, #condition); \
        MPI_Abort(MPI_COMM_WORLD, 1);                                              \
    }

enum { LEN = 1 << 17, ROUNDS = 50 };

static int rank, ranks, left, right;
static long out[LEN], in[LEN];

static void check_messages(void) {
    MPI_Datatype every_other;
    MPI_Type_vector(LEN / 2, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Sendrecv(out, 1, every_other, right, 0, in, LEN / 2, MPI_LONG, left, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (long i = 0; i < LEN / 2; i++) CHECK(in[i] == left + 2 * i);
    MPI_Type_free(&every_other);
    // Not portable, but it works on UCX.
    MPI_Send(out, 1000, MPI_LONG, right, 1, MPI_COMM_WORLD);
    MPI_Recv(in, 1000, MPI_LONG, left, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(in[999] == left + 999);
}

static void check_window(void) {
    long *base = calloc(LEN + 2, sizeof(long)), one = 1, old, none = 0, mark = rank + 1, winners;
    MPI_Win window;
    MPI_Win_create(base, (LEN + 2) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Put(out, LEN, MPI_LONG, right, 2, LEN, MPI_LONG, window);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(i <= old && old < ranks * ROUNDS);
    }
    MPI_Compare_and_swap(&mark, &none, &old, MPI_LONG, 0, 1, window);
    MPI_Win_flush_all(window);
    long has_won = old == 0;
    MPI_Allreduce(&has_won, &winners, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Get(in, LEN, MPI_LONG, right, 2, LEN, MPI_LONG, window);
    MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(winners == 1 && !memcmp(in, out, sizeof out) && base[LEN + 1] == left + LEN - 1);
    CHECK(rank != 0 || base[0] == ranks * ROUNDS);
    MPI_Win_free(&window);
    free(base);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (long i = 0; i < LEN; i++) out[i] = rank + i;
    check_messages();
    check_window();
    return MPI_Finalize();
}
