"""Times commands on made-up input, and on a tenth of it: `growth.py CPUSETCTL`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from scale import as_listing, measure

FORMATS = Path(__file__).resolve().parent.parent / "formats"
USERS = 500
ROUNDS = 3
RECORD = (
    "03/02/2024 08:30:05;E;12.head;user=ann group=staff jobname=solve queue=batch ctime=1709366400"
    " qtime=1709366400 etime=1709366400 start=1709366405 owner=ann@login exec_host=n1/4-7"
    " Resource_List.mem=1gb Resource_List.nodes=1:ppn=4 session=4100 end=1709368205 Exit_status=0"
    " resources_used.cput=00:30:00 resources_used.mem=524288kb resources_used.walltime=00:30:00\n"
)


def copies(line: str) -> Callable[[int], Iterator[str]]:
    return lambda count: (
        line.replace("12.head", f"{job}.head").replace("ann", f"u{job % USERS}") for job in range(count)
    )


def wide_job(hosts: int) -> Iterator[str]:
    """One job, with a cpuset and a report from each of its hosts."""
    yield f"Job Id: 1.s\n    job_state = R\n    exec_host = {'+'.join(f'n{n}/0' for n in range(hosts))}\n\n"
    for host in range(hosts):
        yield f"n{host}\n     state = free\n     status = gres=cpusets:v1;9;0-3;@s;1:0/0//;end\n\n"
    yield from (f"n{host}: /torque/1.s/cpuset.cpus:0\n" for host in range(hosts))


def vnodes(jobs: int) -> Iterator[str]:
    """OpenPBS's jobs, each alone on one of a host's two vnodes."""
    for job in range(jobs):
        host, vnode = f"n{job // 2}", f"n{job // 2}[{job % 2}]"
        yield f"Job Id: {job}.s|Job_Name=a|job_state=R|exec_host={host}/0|exec_vnode=({vnode}:ncpus=1)\n"
        yield f"Name={vnode}|Mom={host}|jobs={job}.s/0|resources_available.ncpus=2|sharing=force_excl\n"


def machine(cpus: int) -> Iterator[str]:
    lstopo = ["lstopo-no-graphics", "--of", "xml", "-i", f"pack:{cpus // 100} numa:1 core:50 pu:2"]
    yield subprocess.check_output(lstopo, text=True)


def main() -> None:
    query = ["history", "--json", "--user", "u7"]
    by_user = ["history", "--by", "user"]
    history = (FORMATS / "history-1.jsonl").read_text()
    cases = [
        ("history", copies(history), 1_000_000, query, USERS, '"runs":{},'),
        ("accounting log", copies(RECORD), 1_000_000, query, USERS, '"runs":{},'),
        ("all runs, by user", copies(history), 2_000_000, by_user, USERS, " {} "),
        ("all records, by user", copies(RECORD), 2_000_000, by_user, USERS, " {} "),
        ("pbsnodes", as_listing, 10_000, ["nodes"], 1, "nodes: {},"),
        ("one job's hosts", wide_job, 100_000, ["audit"], 1, "checked: 1, unchecked: 0; findings: 0"),
        ("jobs on vnodes", vnodes, 100_000, ["usage", "--json"], 1, '"requested":{},'),
        ("CPUs", machine, 2_000, ["plan", "--mode", "align", "n/0-7", "--topology"], 1, "fits NUMA"),
    ]
    print("\ncommand  input                                     seconds  MB resident  time against a tenth")
    with tempfile.TemporaryDirectory() as scratch:
        for name, make, size, command, divisor, expected in cases:
            paths = {count: Path(scratch, str(count)) for count in (size // 10, size)}
            for count, path in paths.items():
                with path.open("w") as file:
                    file.writelines(make(count))
            runs: dict[int, list[tuple[float, int]]] = {count: [] for count in paths}
            for count, path in [*paths.items()] * ROUNDS:
                argv = [sys.argv[1], *command, str(path)]
                runs[count].append(measure(argv, expected.format(count // divisor)))
            (tenth, _), (whole, resident) = (min(times) for times in runs.values())
            about = f"{name}, {size:,}, {paths[size].stat().st_size >> 20} MB"
            print(f"{command[0]:<9}{about:<42}{whole:7.2f}{resident:13}{whole / tenth:22.1f}")


if __name__ == "__main__":
    main()
