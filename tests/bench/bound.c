/* A program as users write them: its first thread fills the arrays, and OpenMP binds one thread to each CPU
 * that the program sees. It prints each thread's CPU, its pages, and how many of those are on another NUMA
 * node. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGES 1024

int main(void) {
    size_t page = getpagesize(), size = page * PAGES * omp_get_max_threads();
    char *arrays = memset(aligned_alloc(page, size), 1, size);
#pragma omp parallel
    {
        void *pages[PAGES];
        int nodes[PAGES], remote = 0;
        unsigned cpu, node;
        for (int each = 0; each < PAGES; each++) pages[each] = arrays + page * (PAGES * omp_get_thread_num() + each);
        if (getcpu(&cpu, &node) || syscall(SYS_move_pages, 0, PAGES, pages, NULL, nodes, 0)) exit(1);
        for (int each = 0; each < PAGES; each++) remote += nodes[each] != (int)node;
        printf("%u %d %d\n", cpu, PAGES, remote);
    }
    return 0;
}
