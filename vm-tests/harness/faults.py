"""Ways to break a node for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import Cluster
from .guest import wait_for
from .node import LOCK, SETTINGS, STORE, Node


@contextmanager
def clients(
    cluster: Cluster, node: Node, settings: dict[str, str | int | bool] | None = None, **scripts: str
) -> Iterator[None]:
    """Replaces some of the node's PBS clients with scripts, as in `qstat="exit 153"`.

    A script finds the path of the real client in `$real`. The node keeps `settings` after the block.
    """
    guest, wrapped = cluster.guest, "/vm/wrapped"
    guest.run(f"mkdir -p {wrapped}; ln -sf {cluster.prefix}/bin/* {cluster.prefix}/sbin/momctl {wrapped}")
    for name, script in scripts.items():
        guest.run(f"rm {wrapped}/{name}")
        text = f"#!/bin/sh\nreal={cluster.prefix}/bin/{name}\n{script}\n"
        guest.write(f"{wrapped}/{name}", text, mode=0o755)
    node.configure(pbs_bin=wrapped, **settings or {})
    try:
        yield
    finally:
        node.configure(**settings or {})


@contextmanager
def no_inodes(node: Node) -> Iterator[None]:
    """Leaves cpusetctl unable to make any file in its store."""
    node.run(f"mkdir -p {STORE}; mount -t tmpfs -o nr_inodes=1,mode=755 none {STORE}")
    try:
        yield
    finally:
        node.run(f"umount {STORE}")


@contextmanager
def held_lock(node: Node) -> Iterator[None]:
    """Has another process hold the node's lock."""
    node.run(f"mkdir -p {STORE}")
    pid = node.guest.spawn(f"exec flock -F {LOCK} sleep 1000", host=node.name)
    wait_for("the lock", lambda: "sleep" in (node.guest.read(f"/proc/{pid}/comm") or ""))
    try:
        yield
    finally:
        node.run(f"kill {pid}")


@contextmanager
def broken_settings(node: Node) -> Iterator[None]:
    """Gives the node a settings file that isn't valid TOML."""
    node.guest.write(SETTINGS, "mode = \n", host=node.name)
    try:
        yield
    finally:
        node.configure()
