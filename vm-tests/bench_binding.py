"""What two jobs that bind their threads get, with and without cpusetctl: `bench_binding.py BOUND`."""

import sys
from contextlib import closing

from harness.machine import Machine
from harness.testbed import Testbed

SIZES = 4, 8


def main() -> None:
    testbed = Testbed(Machine("v2"))
    with closing(testbed.guest) as guest:
        guest.copy_in(sys.argv[1], "/vm/bound")
        cluster = testbed.cluster()
        print("mode     CPUs that both jobs use  remote pages")
        for mode in "none", "exact", "align":
            if mode != "none":
                cluster.first.configure(mode=mode)
                cluster.setup()
            jobs = [cluster.start(f"tg036:ppn={size}") for size in SIZES]
            cpus, pages, remote = [], 0, 0
            for job, size in zip(jobs, SIZES, strict=True):
                output = job.run(f"OMP_NUM_THREADS={size} OMP_PROC_BIND=close /vm/bound").stdout
                threads = [[int(word) for word in line.split()] for line in output.splitlines()]
                cpus.append({thread[0] for thread in threads})
                pages += sum(thread[1] for thread in threads)
                remote += sum(thread[2] for thread in threads)
            cluster.drain()
            print(f"{mode:<9}{len(cpus[0] & cpus[1]):23}{remote / pages:14.0%}")


if __name__ == "__main__":
    main()
