// The peer of `collectives.py`: the microseconds of an MPI_Allreduce of floats in place, after a
// barrier. Each call counts with its slowest rank, and it prints the median for each size.
//
//   mpicc -O2 allreduce.c -o allreduce && mpirun -n 4 ./allreduce BYTES:CALLS...

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP = 2 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double measure(int count, int calls) {
    float *data = malloc(count * sizeof *data);
    double *times = malloc(calls * sizeof *times);
    if (!data || !times) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int at = 0; at < count; at++) data[at] = 0;
    for (int call = -WARM_UP; call < calls; call++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double started = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (call >= 0) times[call] = MPI_Wtime() - started;
    }
    MPI_Allreduce(MPI_IN_PLACE, times, calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, calls, sizeof *times, compare);
    double median = times[calls / 2];
    free(data);
    free(times);
    return median * 1e6;
}

int main(int argc, char **argv) {
    int rank, bytes, calls;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int at = 1; at < argc; at++) {
        if (sscanf(argv[at], "%d:%d", &bytes, &calls) != 2 || bytes < 4 || calls < 1) {
            fprintf(stderr, "usage: %s BYTES:CALLS...\n", argv[0]);
            MPI_Abort(MPI_COMM_WORLD, 2);
        }
        double micros = measure(bytes / sizeof(float), calls);
        if (rank == 0) printf("%f\n", micros);
    }
    return MPI_Finalize();
}
