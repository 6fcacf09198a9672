/* A program, or one rank of one, as users write them: its first thread fills the arrays, and each OpenMP
 * thread then has a part of them. It calls no MPI function, because launchers bind a rank before it starts.
 *
 * Each thread prints a line of numbers: its CPU, its pages, how many of those are on another NUMA node, the
 * process's id, and all the CPUs on which the kernel lets the thread run. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGES 128

int main(void) {
    size_t page = getpagesize(), size = page * PAGES * omp_get_max_threads();
    char *arrays = memset(aligned_alloc(page, size), 1, size);
#pragma omp parallel
    {
        void *pages[PAGES];
        int nodes[PAGES], remote = 0;
        unsigned cpu, node;
        cpu_set_t allowed;
        for (int each = 0; each < PAGES; each++) pages[each] = arrays + page * (PAGES * omp_get_thread_num() + each);
        if (getcpu(&cpu, &node) || syscall(SYS_move_pages, 0, PAGES, pages, NULL, nodes, 0)) exit(1);
        if (sched_getaffinity(0, sizeof allowed, &allowed)) exit(1);
        for (int each = 0; each < PAGES; each++) remote += nodes[each] != (int)node;
#pragma omp critical
        {
            printf("%u %d %d %d", cpu, PAGES, remote, getpid());
            for (int each = 0; each < CPU_SETSIZE; each++)
                if (CPU_ISSET(each, &allowed)) printf(" %d", each);
            printf("\n");
        }
    }
    return 0;
}
