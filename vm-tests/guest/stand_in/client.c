/* Every client of the stand-in: passes its name and arguments to server.py, and prints the answer.
 * It is static C because under emulation, starting even a shell takes longer than the answer does. */
#include <arpa/inet.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void copy(FILE *from, FILE *to, int bytes) {
    for (int byte; bytes-- > 0 && (byte = getc(from)) != EOF;) putc(byte, to);
    fflush(to);
}

int main(int count, char **words) {
    struct sockaddr_in address = {AF_INET, htons(15001), {inet_addr("10.0.0.36")}, {0}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(server, (struct sockaddr *)&address, sizeof address) != 0) return 111;

    char host[256] = "", *job = getenv("PBS_JOBID");
    gethostname(host, sizeof host - 1);
    FILE *request = fdopen(server, "w"), *answer = fdopen(server, "r");
    fprintf(request, "%d%c%s%c%u%c", count + 3, 0, basename(words[0]), 0, getuid(), 0);
    fprintf(request, "%s%c%s%c", host, 0, job ? job : "", 0);
    for (int index = 1; index < count; index++) fprintf(request, "%s%c", words[index], 0);
    fflush(request);

    int status, out_bytes, error_bytes;
    if (fscanf(answer, "%d %d %d%*c", &status, &out_bytes, &error_bytes) != 3) return 1;
    copy(answer, stdout, out_bytes);
    copy(answer, stderr, error_bytes);
    return status;
}
