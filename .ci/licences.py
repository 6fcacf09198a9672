"""Fails if a crate that is built for Linux can't be had under a permissive licence."""

import json
import re
import subprocess
import sys

PERMISSIVE = {
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "bzip2-1.0.6",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
}


def is_permissive(expression: str) -> bool:
    """Evaluates an SPDX expression, innermost brackets first."""
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_permissive(inner[1]) else "other")
    choices = re.split(r" OR |/", expression)
    return any(all(part.strip() in PERMISSIVE for part in choice.split(" AND ")) for choice in choices)


def main() -> None:
    command = "cargo metadata --locked --format-version=1 --filter-platform=x86_64-unknown-linux-gnu"
    crates = json.loads(subprocess.check_output(command.split()))["packages"]
    others = [f"{one['name']}: {one['license']}" for one in crates if not is_permissive(one["license"] or "")]
    if others:
        sys.exit("not permissive:\n" + "\n".join(others))
    print(f"all {len(crates)} crates have a permissive licence")


if __name__ == "__main__":
    main()
