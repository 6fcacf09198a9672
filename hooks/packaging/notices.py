"""Prints the licences of all that is linked into the static programs, for the packages to carry.

Usage: notices.py TRIPLE
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# Where Debian and Fedora's family keep the licences of the C libraries, as patterns below /usr/share.
LIBRARIES = {
    "glibc": ["doc/libc6-dev/copyright", "common-licenses/LGPL-2.1", "licenses/glibc/*"],
    "hwloc": ["doc/libhwloc-dev/copyright", "licenses/hwloc*/*", "doc/hwloc*/COPYING"],
}
LICENCE_FILES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def cargo(command: str) -> str:
    return subprocess.check_output(["cargo", *command.split(), "--locked"], text=True)


def main(triple: str) -> None:
    owners: dict[str, list[str]] = defaultdict(list)
    for name, patterns in LIBRARIES.items():
        paths = [path for pattern in patterns for path in sorted(Path("/usr/share").glob(pattern))]
        if not paths:
            sys.exit(f"the licence of {name} is not in /usr/share: install its package with its documents")
        for path in paths:
            owners[path.read_text(errors="replace")].append(name)

    tree = cargo(f"tree --package=cpusetctl --edges=normal,no-proc-macro --prefix=none --target={triple}")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    for crate in json.loads(cargo(f"metadata --format-version=1 --filter-platform={triple}"))["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        # Our own crates have no source.
        if name not in linked or not crate["source"]:
            continue
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        paths = [path for path in files if path.name.upper().startswith(LICENCE_FILES) and path.is_file()]
        stated = f"Licence: {crate['license']}\nAuthors: {', '.join(crate['authors'])}\n"
        for text in [path.read_text(errors="replace") for path in paths] or [stated]:
            owners[text].append(name)

    for text, names in owners.items():
        print(f"{'=' * 79}\n{', '.join(names)}\n{'=' * 79}\n\n{text}")


if __name__ == "__main__":
    main(sys.argv[1])
