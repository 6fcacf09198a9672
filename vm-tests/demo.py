"""Runs three jobs on a guest with 2 sockets of 8 cores, and shows the server's view beside the kernel's."""

import sys
from contextlib import closing

from harness.guest import USER
from harness.machine import Machine
from harness.testbed import Testbed

ROW = "{:<10}{:<14}{:<14}{:<14}{}"


def main() -> int:
    print("Booting a node with 2 sockets of 8 cores, one NUMA node each ...", flush=True)
    testbed = Testbed(Machine("v2"))
    with closing(testbed.guest):
        cluster = testbed.cluster()
        print("\n# cpusetctl setup", flush=True)
        print(cluster.first.setup().stdout)

        print("Starting jobs of 4, 8 and 4 cores ...\n")
        print(ROW.format("", "server", "kernel", "", "").rstrip())
        print(ROW.format("job", "exec_host", "script's CPUs", "task's CPUs", "memory nodes"), flush=True)
        agreed = True
        for size in 4, 8, 4:
            job = cluster.start(f"tg036:ppn={size}")
            exec_host, script, task = cluster.qstat(job)["exec_host"], job.placement(), job.task_placement()
            print(ROW.format(job.id, exec_host, script.cpus, task.cpus, script.mems), flush=True)
            agreed &= script == task and exec_host == f"tg036/{script.cpus}"

        print(f"\n{USER}$ cpusetctl show")
        show = (
            "TERM=xterm script -qec 'cpusetctl show' /dev/null" if sys.stdout.isatty() else "cpusetctl show"
        )
        print(cluster.first.run(show, user=USER).stdout, end="")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
