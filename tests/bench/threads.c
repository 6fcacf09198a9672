/* Starts sleeping threads until the process has as many as its argument says, and then sleeps too. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *rest(void *unused) {
    for (;;)
        pause();
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: threads COUNT\n", stderr);
        return 2;
    }
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    /* Each guard page would be a mapping of its own, and a process may have only 65,530. */
    pthread_attr_setguardsize(&small, 0);
    for (int count = atoi(argv[1]); count > 1; count--) {
        pthread_t thread;
        int error = pthread_create(&thread, &small, rest, NULL);
        if (error) {
            fprintf(stderr, "threads: %s\n", strerror(error));
            return 1;
        }
    }
    rest(NULL);
}
