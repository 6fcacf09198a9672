"""The guest's end of the command channel: one JSON line in, one out. It is the syslog daemon too."""

from __future__ import annotations

import glob
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable

log_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
log_lines: list[str] = []


def wait_readable(fd: int, limit: float | None = None) -> bool:
    """Collects syslog messages while it waits.

    The messages are read before `fd`, so that a test sees whatever was logged before its request.
    """
    deadline = None if limit is None else time.monotonic() + limit
    while True:
        left = None if deadline is None else max(0, deadline - time.monotonic())
        ready = select.select([fd, log_socket.fileno()], [], [], left)[0]
        if log_socket.fileno() not in ready:
            return bool(ready)
        log_lines.append(log_socket.recv(65536).decode(errors="replace").rstrip("\n\0") + "\n")


def run(argv: list[str], environment: dict[str, str], limit: float) -> tuple[int | None, str, str]:
    # The output goes to files. With pipes, a daemon that inherited them would hold up the answer.
    stdout, stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
    pid = os.posix_spawn(
        argv[0],
        argv,
        environment,
        file_actions=[(os.POSIX_SPAWN_DUP2, stdout, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)],
        setsid=True,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )
    process = os.pidfd_open(pid)
    status = None
    if wait_readable(process, limit):
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        os.killpg(pid, signal.SIGKILL)
    os.close(process)
    return status, take_text(stdout), take_text(stderr)


def take_text(fd: int) -> str:
    data = os.pread(fd, os.fstat(fd).st_size, 0)
    os.close(fd)
    return data.decode(errors="replace")


def read(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return None


def write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(text.encode())


def processes(uids: list[int]) -> list[tuple[int, str]]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            # A zombie has no command line.
            if os.stat(f"/proc/{pid}").st_uid in uids and (command := read(f"/proc/{pid}/cmdline")):
                found.append((int(pid), command.replace("\0", " ").strip()))
        except OSError:
            continue
    return found


def remove(patterns: list[str]) -> None:
    for path in [path for pattern in patterns for path in glob.glob(pattern)]:
        if os.path.isdir(path) and not os.path.islink(path):
            remove([f"{glob.escape(path)}/{name}" for name in ("*", ".*")])
            os.rmdir(path)
        else:
            os.unlink(path)


def describe(patterns: list[str]) -> list[tuple[str, int, int]]:
    """Returns a value that differs once any matching file has been added, removed or changed."""
    # A star doesn't match a leading dot, and Debian 11's Python has no `include_hidden`.
    patterns = patterns + [pattern[:-1] + ".*" for pattern in patterns if pattern.endswith("/*")]
    found = {path: os.lstat(path) for pattern in patterns for path in glob.glob(pattern)}
    return sorted((path, stat.st_ino, stat.st_ctime_ns) for path, stat in found.items())


def syslog(clear: bool) -> str:
    text = "".join(log_lines)
    if clear:
        log_lines.clear()
    return text


OPERATIONS: dict[str, Callable[..., object]] = {
    "run": run,
    "read": read,
    "write": write,
    "glob": glob.glob,
    "processes": processes,
    "describe": describe,
    "remove": remove,
    "syslog": syslog,
}


def main() -> None:
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
    log_socket.bind("/dev/log")
    os.chmod("/dev/log", 0o666)
    port = os.open(glob.glob("/dev/vport*p1")[0], os.O_RDWR)
    with open(port, "rb") as requests, open(port, "wb", closefd=False) as replies:
        reply: dict[str, object] = {"value": "ready"}
        while True:
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()
            wait_readable(port)
            name, *arguments = json.loads(requests.readline())
            try:
                reply = {"value": OPERATIONS[name](*arguments)}
            except OSError as error:
                reply = {"error": f"{name} {arguments}: {error}"}


if __name__ == "__main__":
    main()
