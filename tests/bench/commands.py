"""Times the commands that read large input, and does the same on a tenth of it.

`commands.py CPUSETCTL OTHER` also runs another build, in turns with the first, and compares the two.
It stops if their outputs differ in any byte.
"""

import filecmp
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import inputs

ROUNDS = 3
# Each command, with a text that shows that it has read the whole input. `{all}` stands for the
# input's size, and `{each}` for one user's share of it.
AUDIT = "audit", "jobs checked: {all}, unchecked: 0; findings: 0"
USAGE = "usage --json", '"jobs":{each},'
NODES = "nodes", "nodes: {all},"
BY_USER = "history --by user", " {each} "
OF_USER = "history --json --user u7", '"runs":{each},'
ALL_RUNS = "history", "{last}.head"
PLAN = "plan --mode align n/0-7 --topology", "fits NUMA"


class Case(NamedTuple):
    about: str
    make: Callable[[int], Iterator[str]]
    size: int
    commands: list[tuple[str, str]]


CASES = [
    Case("jobs, qstat -f", inputs.torque_text, 100_000, [AUDIT, USAGE]),
    Case("jobs, qstat -x", inputs.torque_xml, 100_000, [AUDIT]),
    Case("jobs, OpenPBS's JSON", inputs.openpbs_json, 100_000, [AUDIT, USAGE]),
    Case("jobs, without nodes", inputs.jobs_alone, 1_000_000, [("audit", "unchecked: {all};")]),
    Case("hosts of one job", inputs.wide_job, 100_000, [("audit", "checked: 1, unchecked: 0; findings: 0")]),
    Case("nodes, with their jobs", inputs.cluster, 100_000, [NODES]),
    Case("runs, nodes' histories", inputs.history, 1_000_000, [OF_USER, BY_USER, ALL_RUNS]),
    Case("runs, OpenPBS's log", inputs.openpbs_log, 1_000_000, [OF_USER, BY_USER]),
    Case("CPUs", inputs.machine, 2_000, [PLAN]),
]


class Cost(NamedTuple):
    cpu_seconds: float
    resident_mb: float


def measure(argv: list[str], expected: str, output: Path) -> Cost:
    with output.open("w") as file:
        child = subprocess.Popen(argv, stdout=file, stderr=subprocess.STDOUT)
    _, _, usage = os.wait4(child.pid, 0)
    # The output isn't read into memory, because a child's peak starts at that of its parent.
    if subprocess.call(["grep", "-qF", "--", expected, str(output)]) != 0:
        sys.exit(f"{argv} has not printed {expected!r}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def best_costs(programs: list[str], command: str, expected: str, path: Path, size: int) -> list[Cost]:
    """Each program's quickest run."""
    expected = expected.format(all=size, each=size // inputs.USERS, last=size - 1)
    outputs = [path.with_name(f"output-{number}") for number in range(len(programs))]
    runs: list[list[Cost]] = [[] for _ in programs]
    for _ in range(ROUNDS):
        for program, output, costs in zip(programs, outputs, runs, strict=True):
            costs.append(measure([program, *command.split(), str(path)], expected, output))
    if not filecmp.cmp(outputs[0], outputs[-1], shallow=False):
        sys.exit(f"the two builds print different output for {command}")
    return [min(costs) for costs in runs]


def main(programs: list[str]) -> None:
    against = "  time and MB against the other" if programs[1:] else ""
    print(f"{'command':<26}{'input':<44}CPU seconds     MB  time against a tenth{against}")
    with tempfile.TemporaryDirectory() as scratch:
        for about, make, size, commands in CASES:
            small, large = Path(scratch, "small"), Path(scratch, "large")
            for path, count in (small, size // 10), (large, size):
                with path.open("w") as file:
                    file.writelines(make(count))
            described = f"{size:,} {about}, {large.stat().st_size >> 20} MB"
            for command, expected in commands:
                [tenth] = best_costs(programs[:1], command, expected, small, size // 10)
                (seconds, mb), *others = best_costs(programs, command, expected, large, size)
                row = f"{command:<26.25}{described:<44}{seconds:11.2f}{mb:7.0f}{seconds / tenth.cpu_seconds:22.1f}"
                ratios = (f"{seconds / it.cpu_seconds:10.2f}{mb / it.resident_mb:7.2f}" for it in others)
                print(row + "".join(ratios), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
