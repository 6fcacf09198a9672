"""The time from `qrun` to the first line of a job's script, under real daemons.

Torque is measured if TORQUE_PREFIX is set, and OpenPBS if PBS_EXEC is. The rivals take turns in one guest,
so they meet the same noise. Noise only ever adds time, so each rival's figure is a low quantile.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import quantiles

from harness.cluster import Cluster
from harness.guest import FIRST, USER, Guest
from harness.machine import Machine
from harness.openpbs import STOCK, OpenPbs
from harness.schedulers import PbsSched
from harness.testbed import PBS_EXEC, TORQUE_PREFIX
from harness.torque import Torque

# A job takes several times as long under OpenPBS.
TORQUE_ROUNDS, OPENPBS_ROUNDS = 6, 3
JOBS_IN_A_TURN = 3
JOBS_IN_THE_ARRAY = 200
# Seconds.
TIME_LIMIT = 1200


@dataclass(frozen=True)
class Rival:
    name: str
    installed: Callable[[], AbstractContextManager[object]]
    confines: bool = False


BARE = Rival("no hook", nullcontext)


def time_starts(cluster: Cluster, rivals: list[Rival], rounds: int, qsub: str, qrun: str) -> list[float]:
    """The milliseconds of a start under each rival: the first decile of all its starts."""
    guest, times = cluster.guest, defaultdict(list)
    command = f"cd /tmp; PATH={cluster.prefix}/bin:$PATH /vm/time-starts {JOBS_IN_A_TURN} '{qsub}' '{qrun}'"
    for rival in rivals * rounds:
        with rival.installed():
            lines = guest.run(command, limit=TIME_LIMIT).stdout.splitlines()
        for microseconds, cpus in map(str.split, lines):
            is_confined = cpus != f"0-{guest.machine.cpus - 1}"
            if is_confined != rival.confines:
                raise RuntimeError(f"with {rival.name}, a job ran on CPUs {cpus}")
            times[rival].append(int(microseconds) / 1000)
    return [quantiles(times[rival], n=10, method="inclusive")[0] for rival in rivals]


def print_table(mom: str, least: str, usual: str, rivals: list[Rival], times: list[float]) -> None:
    """The first rival is `BARE`. The headings `least` and `usual` stand for the second and the last."""
    added = [each - times[0] for each in times]
    print(f"\n| under {mom} | ms | adds | against {least} | against {usual} |\n|---|---|---|---|---|")
    print(f"| {rivals[0].name} | {times[0]:,.0f} | | | |")
    for rival, whole, more in zip(rivals[1:], times[1:], added[1:], strict=True):
        print(
            f"| {rival.name} | {whole:,.0f} | {more:,.0f} | {more / added[1]:.2f} | {more / added[-1]:.2f} |"
        )


@contextmanager
def sites_hooks(cluster: Torque, **scripts: str) -> Iterator[None]:
    paths = [f"{cluster.first.mom_priv}/{name}" for name in scripts]
    for path, script in zip(paths, scripts.values(), strict=True):
        cluster.guest.write(path, script, mode=0o755)
    yield
    cluster.guest.remove(*paths)


@contextmanager
def our_hooks(cluster: Torque, mode: str) -> Iterator[None]:
    cluster.first.configure(mode=mode)
    cluster.first.setup()
    yield
    cluster.first.setup("--undo")


def sites_script(cluster: Torque) -> Rival:
    guest = cluster.guest
    guest.run("cgcreate -g cpuset:site")
    guest.run(f"cgset -r cpuset.cpus=0-{guest.machine.cpus - 1} -r cpuset.mems=0-1 site")
    prologue, epilogue = guest.read("/vm/site-prologue") or "", '#!/bin/sh\ncgdelete "cpuset:site/$1"\n'
    installed = partial(sites_hooks, cluster, prologue=prologue, epilogue=epilogue)
    return Rival("a site's script of `qstat`, `hwloc-calc` and cgroup-tools", installed, confines=True)


def time_array(cluster: Torque, rival: Rival) -> float:
    """The seconds from the `qsub` of an array of empty jobs until the server has logged the end of all."""
    guest = cluster.guest

    def ends() -> int:
        logs = guest.glob(f"{cluster.first.pbs_home}/server_priv/accounting/*")
        return sum((guest.read(log) or "").count(";E;") for log in logs)

    with rival.installed():
        before, began = ends(), time.monotonic()
        cluster.client(f"echo : | qsub -k oe -l nodes={FIRST}:ppn=1 -t 1-{JOBS_IN_THE_ARRAY}", user=USER)
        # The log grows long, and each reading of it takes the emulator's time from the jobs.
        while ends() - before < JOBS_IN_THE_ARRAY:
            if time.monotonic() - began > TIME_LIMIT:
                raise TimeoutError("the array didn't finish")
            time.sleep(2)
        return time.monotonic() - began


def measure_torque() -> None:
    with closing(Guest(Machine("v1"))) as guest:
        cluster = Torque(guest, TORQUE_PREFIX)
        # A hook's PATH is /bin:/usr/bin.
        guest.run(f"ln -sf {cluster.prefix}/bin/qstat /usr/bin")
        only_qstat = partial(sites_hooks, cluster, prologue='#!/bin/sh\nqstat -x "$1" >/dev/null\n')
        exact, align = (
            Rival(f"`{mode}`", partial(our_hooks, cluster, mode), confines=True)
            for mode in ("exact", "align")
        )
        rivals = [BARE, Rival("a prologue that only calls `qstat`", only_qstat), exact, align]
        rivals.append(sites_script(cluster))
        times = time_starts(cluster, rivals, TORQUE_ROUNDS, f"qsub -k oe -l nodes={FIRST}:ppn=4", "qrun")
        print_table("Torque", "`qstat` alone", "the script", rivals, times)

        with PbsSched(cluster).running():
            bare, ours = time_array(cluster, BARE), time_array(cluster, exact)
        print(f"\nAn array of {JOBS_IN_THE_ARRAY} empty jobs takes {ours / bare:.1f} times as long", end=" ")
        print(f"in `exact` mode as with no hook: {ours:.0f} s against {bare:.0f} s.")


def switch(cluster: OpenPbs, hook: str, value: str) -> None:
    cluster.qmgr(f"set hook {hook} enabled={value}")
    cluster.wait_for_hook(hook)


@contextmanager
def enabled(cluster: OpenPbs, hook: str) -> Iterator[None]:
    switch(cluster, hook, "true")
    yield
    switch(cluster, hook, "false")


def install_hooks_disabled(cluster: OpenPbs) -> None:
    cluster.first.configure()
    cluster.setup()
    switch(cluster, "cpusetctl", "false")
    cluster.guest.write("/tmp/empty.py", "import pbs\n")
    cluster.qmgr(
        'create hook empty event="execjob_begin,execjob_launch,execjob_end",enabled=false',
        "import hook empty application/x-python default /tmp/empty.py",
    )
    cluster.configure_stock_hook(cpuset=True)


def measure_openpbs() -> None:
    with closing(Guest(Machine("v1", cores=2, openpbs=True))) as guest:
        cluster = OpenPbs(guest, PBS_EXEC)
        # A second mom would run each hook's periodic event too, in the same emulator.
        cluster.remove_sister()
        install_hooks_disabled(cluster)
        rivals = [
            BARE,
            Rival("an empty hook", partial(enabled, cluster, "empty")),
            Rival("ours", partial(enabled, cluster, "cpusetctl"), confines=True),
            Rival("the stock hook", partial(enabled, cluster, STOCK), confines=True),
        ]
        qsub, qrun = "qsub -f -k oe -l select=ncpus=2", f"qrun -H ({FIRST}:ncpus=2)"
        times = time_starts(cluster, rivals, OPENPBS_ROUNDS, qsub, qrun)
        print_table("OpenPBS", "the empty hook", "the stock hook", rivals, times)


if __name__ == "__main__":
    for variable, prefix, measure in (
        ("TORQUE_PREFIX", TORQUE_PREFIX, measure_torque),
        ("PBS_EXEC", PBS_EXEC, measure_openpbs),
    ):
        if prefix:
            measure()
        else:
            print(f"Skipped: the time from qrun to the script, since {variable} is not set.")
