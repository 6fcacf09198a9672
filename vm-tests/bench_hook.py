"""Times our OpenPBS hook against an empty one: PBS_EXEC=/opt/pbs /usr/bin/python3 vm-tests/bench_hook.py

Every feature is on. Both hooks run at each begin, launch, epilogue and end of the same jobs,
and take turns to go first. A time is
that between the mom's own `started` and `finished` lines in its log. The periodic clean-up slows a
few jobs, which the medians leave out.
"""

import re
import sys
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime
from statistics import median

from harness.gpus import nvidia_gpus
from harness.guest import USER
from harness.machine import Machine
from harness.openpbs import MOM_CONFIG, OpenPbs
from harness.testbed import PBS_EXEC, Testbed

OURS, EMPTY = "cpusetctl", "empty"
EVENTS = ["begin", "launch", "epilogue", "end"]
GOAL = 1.15
ALL_ON = dict.fromkeys(["limit_memory", "hide_gpus", "job_summary", "accounting"], True)
POLL_SECONDS = 3


def measure(cluster: OpenPbs, jobs: int) -> dict[tuple[str, str], list[float]]:
    """Seconds, by hook and event."""
    guest, node = cluster.guest, cluster.first
    guest.write("/tmp/empty.py", "import pbs\n")
    events = ",".join(f"execjob_{event}" for event in EVENTS)
    cluster.change(f'create hook {EMPTY} event="{events}"', undo=f"delete hook {EMPTY}")
    cluster.qmgr(f"import hook {EMPTY} application/x-python default /tmp/empty.py")
    cluster.change(f"set hook {OURS} order=2", undo=f"set hook {OURS} order=1")
    cluster.change("set server scheduling=true", undo="set server scheduling=false")
    # PBSEVENT_DEBUG3 has those lines.
    guest.write(f"{node.mom_priv}/config", MOM_CONFIG + "$logevent 0x400\n")
    guest.run(f"kill -HUP {node.mom_pid}")

    times = defaultdict(list)
    for number in range(jobs):
        cluster.qmgr(f"set hook {EMPTY} order={3 if number % 2 else 1}")
        cluster.wait_for_hook(EMPTY)
        seen = len(cluster.log("mom_logs"))
        # Nothing polls meanwhile, which would take the emulator's time from the hooks.
        select = f"select=host={node.name}:ncpus=2:mem=100mb:ngpus=1"
        cluster.client(f"qsub -f -W block=true -l {select} -- /bin/true", user=USER)
        log = wait_for_end(cluster, seen)
        for hook in OURS, EMPTY:
            for event, seconds in zip(EVENTS, durations(log, hook), strict=True):
                times[hook, event].append(seconds)
    return times


def wait_for_end(cluster: OpenPbs, seen: int) -> str:
    """The mom's log since `seen`. qsub returns before the end hooks have run."""
    for _ in range(8):
        time.sleep(POLL_SECONDS)
        log = cluster.log("mom_logs")[seen:]
        if sum(log.count(f";Hook;{hook};finished") for hook in (OURS, EMPTY)) > 2 * len(EVENTS):
            return log
    raise TimeoutError("the end hooks didn't finish")


def durations(log: str, hook: str) -> list[float]:
    """End hooks run in the background: the first is `finished` twice, and the second is never `started`."""
    lines = re.findall(r"^([^;\n]+);.*;Hook;(\w+);(started|finished)$", log, re.MULTILINE)
    stamps = [datetime.strptime(stamp, "%m/%d/%Y %H:%M:%S.%f") for stamp, _, _ in lines]
    spans = [
        (stamps[index] - stamps[index - 1]).total_seconds()
        for index, (_, name, word) in enumerate(lines)
        if (name, word) == (hook, "finished")
    ]
    return [*spans[:3], sum(spans[3:])]


def report(times: dict[tuple[str, str], list[float]]) -> float:
    rows = {event: [median(times[hook, event]) for hook in (EMPTY, OURS)] for event in EVENTS}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    print(f"{'event':<8}{'empty':>8}{'ours':>8}{'ratio':>7}")
    for event, (empty, ours) in rows.items():
        print(f"{event:<8}{empty:>7.3f}s{ours:>7.3f}s{ours / empty:>7.2f}")
    return rows["all"][1] / rows["all"][0]


def main() -> int:
    if not PBS_EXEC:
        sys.exit("set PBS_EXEC to an installed OpenPBS")
    testbed = Testbed(Machine("v2-systemd", cores=2, openpbs=True))
    with closing(testbed.guest), nvidia_gpus(testbed.guest):
        cluster = testbed.cluster()
        assert isinstance(cluster, OpenPbs)
        cluster.first.configure(**ALL_ON)
        cluster.count_gpus(3)
        cluster.setup()
        return int(report(measure(cluster, jobs=20)) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
