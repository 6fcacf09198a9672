"""Times `audit` and `usage` on a made-up cluster, and on a tenth of it: `scale.py CPUSETCTL`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

CAPTURES = Path(__file__).resolve().parent.parent / "captures/torque/mismatch"
JOBS_PER_NODE = 10
ROUNDS = 5
# A little after the captured job started.
NOW = 1798199000


def jobs(template: str, nodes: int) -> Iterator[str]:
    """Copies of a real record, each with its own id, user, host and slots."""
    template = template.replace("0.tg036", "@ID").replace("tg036/0-3", "@HOST/@CPUS")
    template = template.replace("tg036:0-3", "@HOST:@CPUS")
    for job in range(nodes * JOBS_PER_NODE):
        node, place = divmod(job, JOBS_PER_NODE)
        text = template.replace("@ID", f"{job}.head").replace("@HOST", f"n{node}")
        yield text.replace("@CPUS", f"{4 * place}-{4 * place + 3}").replace("user1", f"u{job % 500}")


def node_fields(node: int) -> dict[str, str]:
    ids = [node * JOBS_PER_NODE + place for place in range(JOBS_PER_NODE)]
    cpus = [f"{4 * place}-{4 * place + 3}" for place in range(JOBS_PER_NODE)]
    report = "".join(f"{job}:{held}/0/;" for job, held in zip(ids, cpus, strict=True))
    listed = " ".join(f"{job}.head" for job in ids)
    return {
        "state": "job-exclusive",
        "np": "40",
        "jobs": ",".join(f"{held}/{job}.head" for job, held in zip(ids, cpus, strict=True)),
        "status": f"rectime={NOW},jobs={listed},gres=cpusets:v1;{NOW};0-39;@head;{report}end,opsys=linux",
    }


def as_text(nodes: int) -> Iterator[str]:
    yield from jobs((CAPTURES / "qstat-f.txt").read_text().split("\n\n")[0] + "\n\n", nodes)
    yield from as_listing(nodes)


def as_listing(nodes: int) -> Iterator[str]:
    for node in range(nodes):
        yield f"n{node}\n" + "".join(f"     {name} = {value}\n" for name, value in node_fields(node).items())


def as_xml(nodes: int) -> Iterator[str]:
    record = (CAPTURES / "qstat-x.xml").read_text().split("<Job>")[1]
    yield "<Data>"
    yield from jobs(f"<Job>{record}", nodes)
    yield "</Data>\n<Data>"
    for node in range(nodes):
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in node_fields(node).items())
        yield f"<Node><name>n{node}</name>{fields}</Node>"
    yield "</Data>\n"


def measure(argv: list[str], expected: str) -> tuple[float, int]:
    """Seconds and resident megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)
    assert child.stdout is not None
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0 or expected not in output:
        sys.exit(f"{argv} gave status {status} and no {expected!r} in:\n{output[-500:]}")
    return time.perf_counter() - start, usage.ru_maxrss // 1024


def main() -> None:
    formats: dict[str, Callable[[int], Iterator[str]]] = {"qstat -f": as_text, "qstat -x": as_xml}
    print("100,000 jobs on 10,000 nodes, with pbsnodes; the best of five interleaved runs\n")
    print("command  input             seconds  MB resident  time against a tenth")
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in formats.items():
            paths = {nodes: Path(scratch, str(nodes)) for nodes in (1_000, 10_000)}
            for nodes, path in paths.items():
                with path.open("w") as file:
                    file.writelines(make(nodes))
            for command in "audit", "usage":
                runs: dict[int, list[tuple[float, int]]] = {nodes: [] for nodes in paths}
                for nodes, path in [*paths.items()] * ROUNDS:
                    count = nodes * JOBS_PER_NODE
                    expected = f'"checked":{count},' if command == "audit" else f'"jobs":{count // 500},'
                    runs[nodes].append(measure([sys.argv[1], command, "--json", str(path)], expected))
                (tenth, _), (whole, resident) = (min(times) for times in runs.values())
                size = f"{name}, {paths[10_000].stat().st_size >> 20} MB"
                print(f"{command:<9}{size:<18}{whole:7.2f}{resident:13}{whole / tenth:22.1f}")


if __name__ == "__main__":
    main()
