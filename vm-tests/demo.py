"""Runs three jobs in each mode on a guest of 2x8 cores, and shows the server's view beside the kernel's.

The first three have the default settings, and the aligned ones a memset of their own.
A last job outgrows its memory, and is told so.
"""

import sys
from contextlib import closing

from harness.cluster import Cluster
from harness.guest import USER, wait_for
from harness.machine import ARM, X86, Machine
from harness.testbed import Testbed

ROW = "{:<11}{:<13}{:<34}{:<15}{:<13}{}"


def three_jobs(cluster: Cluster, **settings: str) -> bool:
    """Whether the server and the kernel agree on all of them."""
    lines = ", ".join(f'{key} = "{value}"' for key, value in settings.items())
    print(f"\n# {lines or 'no settings'}\n")
    print(ROW.format("", "server", "", "kernel", "", "").rstrip())
    print(
        ROW.format("job", "exec_host", "comment", "script's CPUs", "task's CPUs", "memory nodes"), flush=True
    )
    cluster.first.configure(**settings)
    agreed = True
    for size in 4, 8, 4:
        job = cluster.start(f"tg036:ppn={size}")
        shown, script, task = cluster.qstat(job), job.placement(), job.task_placement()
        exec_host, comment = shown["exec_host"], shown.get("comment", "")
        print(ROW.format(job.id, exec_host, comment or "-", script.cpus, task.cpus, script.mems), flush=True)
        published = f"cpuset tg036:{script.cpus} memset tg036:{script.mems}"
        agreed &= script == task and (
            comment == published if comment else exec_host == f"tg036/{script.cpus}"
        )

    print(f"\n{USER}$ cpusetctl show")
    show = "TERM=xterm script -qec 'cpusetctl show' /dev/null" if sys.stdout.isatty() else "cpusetctl show"
    print(cluster.first.run(show, user=USER).stdout, end="")
    return agreed


def over_its_limit(cluster: Cluster) -> bool:
    """Whether its output has the summary, and the cause of its death."""
    print("\n# limit_memory = true, job_summary = true; a job asks for 64mb, and takes 100mb\n", flush=True)
    cluster.first.configure(limit_memory=True, job_summary=True)
    job = cluster.start("tg036:ppn=2", "-l", "mem=64mb")
    job.exit_after("dd if=/dev/zero of=/dev/null bs=100M count=1")
    cluster.wait(job)
    output = wait_for("the job's output", job.output)
    print(output, end="")
    return "used here:" in output and "went over its own limit" in output


def main() -> int:
    architecture = sys.argv[1] if sys.argv[1:] else X86
    if architecture not in (X86, ARM):
        sys.exit(f"there are guests for {X86} and {ARM}, and none for {architecture}")
    print(f"Booting an {architecture} node of 2x8 cores, and a stand-in for Torque ...", flush=True)
    testbed = Testbed(Machine("v2", architecture=architecture))
    with closing(testbed.guest):
        cluster = testbed.cluster()
        print("\n# cpusetctl setup", flush=True)
        print(cluster.first.setup().stdout, end="")
        agreed = three_jobs(cluster)
        cluster.drain()
        agreed &= three_jobs(cluster, mode="align", mems="local")
        cluster.drain()
        agreed &= over_its_limit(cluster)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
