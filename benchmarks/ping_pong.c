// Prints the one-way microseconds of an MPI ping-pong on the heap, for each size among its arguments.
// With none it only starts, passes a barrier and ends.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 9 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The median of the batches. The first warms up.
static double measure(int rank, int len) {
    char *out = malloc(len), *in = calloc(len, 1);
    int rounds = 5 + 20000000 / (len + 4000);
    double times[BATCHES + 1];
    memset(out, 1 + rank, len);
    for (int batch = 0; batch <= BATCHES; batch++) {
        double start = MPI_Wtime();
        for (int round = 0; round < rounds; round++) {
            if (rank == 0) MPI_Send(out, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
            MPI_Recv(in, len, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank == 1) MPI_Send(out, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        }
        times[batch] = (MPI_Wtime() - start) / rounds / 2 * 1e6;
    }
    for (int at = 0; at < len; at++) {
        if (in[at] != 2 - rank) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    free(out);
    free(in);
    qsort(times + 1, BATCHES, sizeof *times, compare);
    return times[1 + BATCHES / 2];
}

int main(int count, char **arguments) {
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int at = 1; at < count && rank < 2; at++) {
        double time = measure(rank, atoi(arguments[at]));
        if (rank == 0) printf("one way: %f\n", time);
    }
    return MPI_Finalize();
}
