"""Times `history` and `nodes` on made-up input, and on a tenth of it: `history.py CPUSETCTL`."""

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


def main() -> None:
    query = ["history", "--json", "--user", "u7"]
    cases = [
        ("history", copies((FORMATS / "history-1.jsonl").read_text()), 1_000_000, query, USERS, '"runs":{},'),
        ("accounting log", copies(RECORD), 1_000_000, query, USERS, '"runs":{},'),
        ("pbsnodes", as_listing, 10_000, ["nodes"], 1, "nodes: {},"),
    ]
    print("\ncommand  input                            seconds  MB resident  time against a tenth")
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
            print(f"{command[0]:<9}{about:<33}{whole:7.2f}{resident:13}{whole / tenth:22.1f}")


if __name__ == "__main__":
    main()
