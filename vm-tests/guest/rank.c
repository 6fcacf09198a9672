// An MPI rank for test_mpi.py: `rank DIRECTORY MEGABYTES`. It talks to the others, touches that much memory,
// leaves `HOST PID SUM THREAD…` in DIRECTORY/RANK, and sleeps until DIRECTORY/stop exists. Each THREAD is the
// kernel's id of one of its OpenMP threads.
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *volatile memory;

int main(int argc, char **argv) {
    int rank, sum;
    char host[256], name[16];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);

    size_t bytes = (size_t)atoi(argv[2]) << 20;
    memory = memset(malloc(bytes), 1, bytes);
    gethostname(host, sizeof host);
    snprintf(name, sizeof name, "%d", rank);
    FILE *file = chdir(argv[1]) ? NULL : fopen(name, "w");
    if (!file)
        MPI_Abort(MPI_COMM_WORLD, 1);
    fprintf(file, "%s %d %d", host, getpid(), sum);
#pragma omp parallel
    fprintf(file, " %d", gettid());
    fclose(file);

    // A rank that waits inside MPI spins, which would starve an emulated guest.
    while (access("stop", F_OK))
        sleep(1);
    return MPI_Finalize();
}
