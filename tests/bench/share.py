"""Times `history --job` on a `history_dir` that has a month of 1,000 nodes: 1,000,000 runs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs

RUNS, NODES = 1_000_000, 1000
JOBS_IN_A_DIRECTORY = 10_000


def fill(directory: Path) -> None:
    """Deals the runs out to the nodes in turn, so that every node has a file in every directory."""
    lines = inputs.history(RUNS)
    for first in range(0, RUNS, JOBS_IN_A_DIRECTORY):
        some = [next(lines) for _ in range(JOBS_IN_A_DIRECTORY)]
        (directory / str(first)).mkdir(parents=True)
        for node in range(NODES):
            (directory / str(first) / f"n{node}.jsonl").write_text("".join(some[node::NODES]))


def seconds(argv: list[str], expected: str) -> float:
    began = time.monotonic()
    if expected not in subprocess.run(argv, capture_output=True, text=True, check=True).stdout:
        sys.exit(f"{argv} has not printed {expected!r}")
    return time.monotonic() - began


def main(program: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch, "all"))
        Path(scratch, "users", str(os.getuid())).mkdir(parents=True, mode=0o700)
        settings = Path(scratch, "settings.toml")
        settings.write_text(f'history_dir = "{scratch}"\nshow_other_users = true\n')
        history = [program, "--config", str(settings), "history"]
        one = max(seconds([*history, "--job", str(job)], f"{job}.head") for job in (17, 345_678, RUNS - 1))
        every = seconds([*history, "--by", "user"], f" {RUNS // inputs.USERS} ")
        print(f"history --job: {one:.3f} s at worst; history --by user: {every:.1f} s; ratio {one / every:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
