/* The least that a create, an attach and a destroy can cost on cgroup v1: the system calls that cpusetctl
 * makes on the job's cgroups, record, ticket and logs, with no topology, settings, survey or error handling.
 * With LIMIT in the environment, the job also gets a memory limit, and with GPUS all but GPU 1 are hidden. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define JOB "/sys/fs/cgroup/cpuset/torque/floor"
#define CPUACCT "/sys/fs/cgroup/cpuacct/torque/floor"
#define MEMORY "/sys/fs/cgroup/memory/torque/floor"
#define DEVICES "/sys/fs/cgroup/devices/torque/floor"

static char text[4096];

static void put(const char *path, const char *value) {
    int file = open(path, O_WRONLY | O_CREAT, 0644);
    if (write(file, value, strlen(value)) < 0) exit(1);
    close(file);
}

static void get(const char *path) {
    int file = open(path, O_RDONLY);
    int length = read(file, text, sizeof text - 1);
    if (length < 0) exit(1);
    text[length] = 0;
    close(file);
}

static int say(void) {
    struct sockaddr_un log = {AF_UNIX, "/dev/log"};
    return sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "floor", 5, 0, (struct sockaddr *)&log, sizeof log) < 0;
}

/* v1 tells what it denies only by refusing that to a cgroup below. */
static void hide_gpus(void) {
    mkdir(DEVICES, 0755);
    int file = open(DEVICES "/devices.deny", O_WRONLY);
    for (int minor = 0; minor < 192; minor++) {
        if (minor < 32 && minor != 1) dprintf(file, "c 195:%d rw", minor);
        if (minor < 64 || minor >= 128) dprintf(file, "c 226:%d rw", minor);
    }
    put(DEVICES "/devices.allow", "c 195:1 rw");
    mkdir(DEVICES "/probe", 0755);
    file = open(DEVICES "/probe/devices.allow", O_WRONLY);
    for (int minor = 0; minor < 4; minor++)
        if ((dprintf(file, "c 195:%d rw", minor) > 0) != (minor == 1)) exit(1);
    rmdir(DEVICES "/probe");
}

int main(int count, char **words) {
    if (count > 2) {
        char path[64];
        cpu_set_t all;
        memset(&all, 0xff, sizeof all);
        put(MEMORY "/cgroup.procs", words[2]);
        put(CPUACCT "/cgroup.procs", words[2]);
        if (getenv("GPUS")) put(DEVICES "/cgroup.procs", words[2]);
        put(JOB "/cgroup.procs", words[2]);
        snprintf(path, sizeof path, "/proc/%s/cgroup", words[2]);
        get(path);
        return sched_setaffinity(atoi(words[2]), sizeof all, &all);
    }
    flock(open("/run/floor.lock", O_WRONLY | O_CREAT, 0600), LOCK_EX);
    if (strcmp(words[1], "create") == 0) {
        put("/run/floor.new", "{}");
        rename("/run/floor.new", "/run/floor.json");
        mkdir(JOB, 0755);
        put(JOB "/cpuset.cpus", "4-11");
        put(JOB "/cpuset.mems", "0-1");
        get(JOB "/cpuset.cpus");
        get(JOB "/cpuset.mems");
        mkdir(MEMORY, 0755);
        mkdir(CPUACCT, 0755);
        if (getenv("LIMIT")) {
            put(MEMORY "/memory.limit_in_bytes", "104857600");
            put(MEMORY "/memory.memsw.limit_in_bytes", "104857600");
            get(MEMORY "/memory.limit_in_bytes");
            get(MEMORY "/memory.memsw.limit_in_bytes");
        }
        if (getenv("GPUS")) hide_gpus();
        return symlink("900", "/run/floor.notes") || symlink("2001", "/run/floor.ready") || say();
    }
    unlink("/run/floor.notes");
    unlink("/run/floor.ready");
    while (get(JOB "/cgroup.procs"), atoi(text) > 1) {
        struct pollfd process = {syscall(SYS_pidfd_open, atoi(text), 0), POLLIN, 0};
        syscall(SYS_pidfd_send_signal, process.fd, SIGKILL, NULL, 0);
        poll(&process, 1, 20);
    }
    get(MEMORY "/memory.stat");
    get(MEMORY "/memory.oom_control");
    get(MEMORY "/memory.max_usage_in_bytes");
    get(MEMORY "/memory.memsw.max_usage_in_bytes");
    get(CPUACCT "/cpuacct.usage");
    if (write(open("/var/log/floor", O_WRONLY | O_APPEND | O_CREAT, 0644), text, 400) < 0) return 1;
    while (getenv("GPUS") && rmdir(DEVICES) != 0) usleep(200);
    while (rmdir(CPUACCT) != 0) usleep(200);
    while (rmdir(MEMORY) != 0) usleep(200);
    while (rmdir(JOB) != 0) usleep(200);
    return unlink("/run/floor.json") || say();
}
