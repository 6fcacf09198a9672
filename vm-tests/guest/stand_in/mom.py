"""Stands in for pbs_mom: `mom.py HOME [-p] [-c FILE]`. It has one thread, and forks each job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pwd
import select
import signal
import socket
import sys
import termios
from getopt import getopt

import formats
from launch import (
    BASE_ENVIRONMENT,
    HOST,
    IS_OLD,
    OLD_VERSION,
    SHELL,
    Files,
    exec_task,
    fork,
    redirect_output,
    run_hook,
)
from model import MOM_PORTS, SERVER, Job, receive, send

# What a SIGHUP resets the settings to. Only start-up gives the copy command and the host's name a value.
DEFAULTS = {"rcpcmd": "", "mom_host": "", "status_update_time": "45", "loglevel": "0"}


class Mom:
    """Each request from the server calls the method of that name.

    A method returns the answer. If it returns None, the answer is the exit status of the child that it
    has started.
    """

    def __init__(self, home: str) -> None:
        self.home = home
        self.starter: str | None = None
        self.commands: dict[str, str] = {}
        self.version = "6.1.3"
        if IS_OLD:
            with open(OLD_VERSION) as file:
                self.version = file.read() or "4.2.10"
        self.settings = DEFAULTS | {"rcpcmd": "/usr/bin/scp -rpB", "mom_host": HOST}
        self.sessions: dict[str, list[int]] = {}
        # For each child's pidfd: the child's pid, and the connection that waits for its exit status.
        self.children: dict[int, tuple[int, socket.socket]] = {}
        self.caller: socket.socket

    def reload(self) -> None:
        if not IS_OLD:
            self.starter, self.settings = None, dict(DEFAULTS)
        self.read_config("config")

    def read_config(self, path: str) -> None:
        self.commands = {}
        with contextlib.suppress(FileNotFoundError), open(path) as config:
            for line in config:
                name, value = [*line.strip().split(maxsplit=1), "", ""][:2]
                # A starter that doesn't exist is dropped silently.
                if name == "$job_starter" and os.path.exists(value):
                    self.starter = value
                elif name.startswith("$") and name[1:] in DEFAULTS:
                    self.settings[name[1:]] = value
                elif value.startswith("!") and not name.startswith("#"):
                    self.commands[name] = value[1:]

    def serve(self, config: str) -> None:
        self.read_config(config)
        signal.signal(signal.SIGHUP, lambda *_: self.reload())
        listener = socket.create_server(("", MOM_PORTS[HOST]))
        with open("mom.lock" if HOST == SERVER else f"mom{MOM_PORTS[HOST] - 1}.lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            print(f"{os.getpid()}\n", end="\0", file=lock, flush=True)
            while True:
                for fd in select.select([listener.fileno(), *self.children], [], [])[0]:
                    if fd in self.children:
                        self.reap(fd)
                    else:
                        self.answer(listener.accept()[0])

    def answer(self, connection: socket.socket) -> None:
        self.caller = connection
        name, *arguments = receive(connection)
        reply = getattr(self, name)(*arguments)
        if reply is not None:
            with connection:
                send(connection, reply)

    def reap(self, pidfd: int) -> None:
        pid, caller = self.children.pop(pidfd)
        os.close(pidfd)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with caller:
            send(caller, status if status >= 0 else 256 - status)

    def watch(self, pid: int) -> int:
        self.children[os.pidfd_open(pid)] = pid, self.caller
        return pid

    def save(self, files: Files) -> None:
        text = formats.job_file(files.job, files.prefix, pwd.getpwnam(files.job.user).pw_uid)
        write(files.private("JB"), text, 0o600)

    def join(self, job: Job) -> int:
        files = Files(self.home, job)
        status = run_hook("prologue.parallel", files)
        self.save(files)
        return status

    def start(self, job: Job) -> None:
        files = Files(self.home, job)
        write(files.nodefile, "".join(host + "\n" for host in job.vnodes), 0o644)
        if not job.interactive:
            write(files.private("SC"), job.script, 0o700)
            os.chown(files.private("SC"), pwd.getpwnam(job.user).pw_uid, -1)
        # The prologue of a job on one node finds no job file yet.
        if len(job.hosts) > 1:
            self.save(files)

        def child() -> None:
            os.setsid()
            redirect_output(files.output)
            os.umask(0o077)
            status = run_hook("prologue", files)
            send(self.caller, status)
            if status == 0:
                self.save(files)
                feed_shell(files)
                exec_task(files, self.starter, 1, 0, [SHELL])

        self.sessions[job.id] = [self.watch(fork(child))]

    def spawn(self, job: Job, vnode: int, argv: list[str], inherits: bool) -> None:
        files, sessions = Files(self.home, job), self.sessions.setdefault(job.id, [])

        def child() -> None:
            os.setsid()
            redirect_output(files.output)
            exec_task(files, self.starter, len(sessions) + 2, vnode, argv, inherits)

        sessions.append(self.watch(fork(child)))

    def signal(self, job: Job, number: int) -> int:
        """Signals the job's sessions, as pbs_mom does. A process that has called setsid is missed."""
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) in self.sessions.get(job.id, []):
                    os.kill(pid, number)
        return 0

    def leave(self, job: Job) -> int:
        self.signal(job, signal.SIGKILL)
        return run_hook("epilogue.parallel", Files(self.home, job))

    def finish(self, job: Job) -> None:
        self.signal(job, signal.SIGKILL)
        files = Files(self.home, job)

        def child() -> None:
            redirect_output(files.output)
            run_hook("epilogue", files, self.sessions[job.id][0])
            # Output for another host than its own needs the copy command.
            if job.output_directory and (self.settings["mom_host"] == SERVER or self.settings["rcpcmd"]):
                with open(files.output) as output:
                    write(f"{job.output_directory}/{files.prefix}.OU", output.read(), 0o644)
            os.unlink(files.output)

        self.watch(fork(child))

    def forget(self, job: Job) -> int:
        files = Files(self.home, job)
        self.sessions.pop(job.id, None)
        for path in files.private("JB"), files.private("SC"), files.nodefile:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        return 0

    def resources(self) -> dict[str, str]:
        return {name: self.query(name) for name in self.commands}

    def query(self, name: str, value: str = "") -> str:
        """A setting, or the first line of a `NAME !COMMAND` in the config. An unknown name is no error."""
        if name in self.commands:
            with os.popen(self.commands[name]) as output:
                return output.readline().rstrip("\n")
        if value:
            self.settings[name] = value
        return self.version if name == "version" else self.settings.get(name, "? 15201")


def write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "w") as file:
        file.write(text)


def feed_shell(files: Files) -> None:
    """A batch job's shell reads the script's name from a pipe; an interactive one has a terminal."""
    job = files.job
    if job.interactive:
        keyboard, terminal = os.openpty()
        # The shell keeps the other end open, above the descriptors that a login shell closes.
        os.dup2(keyboard, 100)
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        for fd in range(3):
            os.dup2(terminal, fd)
    else:
        reader, writer = os.pipe()
        os.write(writer, f"{files.private('SC')} {job.arguments}\n".encode())
        os.dup2(reader, 0)


if __name__ == "__main__":
    write("/proc/self/comm", "pbs_mom", 0)
    os.environ.update(BASE_ENVIRONMENT)
    os.chdir(f"{sys.argv[1]}/mom_priv")
    Mom(sys.argv[1]).serve(dict(getopt(sys.argv[2:], "pc:")[0]).get("-c", "config"))
