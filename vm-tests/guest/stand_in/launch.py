"""How pbs_mom starts hooks and tasks: their arguments, environment, descriptors and parents."""

from __future__ import annotations

import os
import pwd
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from model import MOM_PORTS, SERVER, Job

HOST = socket.gethostname()
BASE_ENVIRONMENT = {"PATH": "/bin:/usr/bin", "LANG": "C.UTF-8"}
SHELL = "/bin/bash"
# A mom that starts while this file exists plays an old Torque. The file has the version, or is empty for
# 4.2.10. An old mom resets nothing at a SIGHUP, and doesn't give its hooks the path of the job's script.
OLD_VERSION = "/vm/stand_in/old-version"
IS_OLD = os.path.exists(OLD_VERSION)


@dataclass
class Files:
    """A job's files in one mom's home."""

    home: str
    job: Job

    @property
    def prefix(self) -> str:
        return self.job.id.replace("[", "-").replace("]", "")

    def private(self, suffix: str) -> str:
        # A mom that runs with -m adds its port.
        port = "" if HOST == SERVER else MOM_PORTS[HOST]
        return f"{self.home}/mom_priv/jobs/{self.prefix}{port}.{suffix}"

    @property
    def nodefile(self) -> str:
        return f"{self.home}/aux//{self.job.id}"

    @property
    def output(self) -> str:
        """All hosts write to this one file. Real Torque sends the sisters' output through pbs_demux."""
        return f"/var/spool/torque/spool/{self.job.id}.OU"


def fork(child: Callable[[], object]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            child()
        except OSError as error:
            os.write(2, f"pbs_mom: {error}\n".encode())
            os._exit(254)
        finally:
            os._exit(0)
    return pid


def redirect_output(path: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(fd, 1)
    os.dup2(fd, 2)


def shared_environment(job: Job) -> dict[str, str]:
    return BASE_ENVIRONMENT | {
        "PBS_NUM_PPN": "1",
        "PBS_NP": str(len(job.vnodes)),
        "PBS_NODENUM": str(job.hosts.index(HOST)),
        "PBS_O_WORKDIR": job.variables["PBS_O_WORKDIR"],
    }


def run_hook(name: str, files: Files, session: int = 0) -> int:
    """Runs a hook as a child. As in Torque, a hook that is missing or killed counts as a success."""
    job, path = files.job, f"{files.home}/mom_priv/{name}"
    if not os.path.exists(path):
        return 0
    stat = os.stat(path)
    if stat.st_uid != 0 or stat.st_mode & 0o522 != 0o500:
        return 255

    limits = ",".join(f"{key}={value}" for key, value in job.resources.items())
    if name.startswith("prologue"):
        rest = [limits, "batch", job.account]
    else:
        # The node file is as old as the run. A sister has none.
        seconds = time.time() - os.stat(files.nodefile).st_mtime if os.path.exists(files.nodefile) else 0
        walltime = time.strftime("%H:%M:%S", time.gmtime(seconds))
        used = f"cput=00:00:00,vmem=0kb,walltime={walltime},mem=0kb,energy_used=0"
        rest = [str(session), limits, used, "batch", job.account, str(job.exit_status or 0)]
    if not IS_OLD:
        rest.append(files.private("SC"))
    environment = shared_environment(job)
    environment |= {"PBS_RESOURCE_NODES": job.nodes, "PBS_NUM_NODES": "0", "PBS_MSHOST": job.hosts[0]}
    if job.hosts[0] == HOST:
        environment["PBS_NODEFILE"] = files.nodefile

    def child() -> None:
        os.setsid()
        os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
        # One of the mom's pipes leaks in, as do its signal settings.
        os.set_inheritable(os.pipe()[1], True)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD])
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        if name == "prologue.parallel":
            redirect_output("/dev/null")
        elif name == "epilogue.parallel":
            os.closerange(1, 3)
        os.execve(path, [path, job.id, job.user, job.user, job.name, *rest], environment)

    return max(0, os.waitstatus_to_exitcode(os.waitpid(fork(child), 0)[1]))


def exec_task(
    files: Files, starter: str | None, task: int, vnode: int, argv: list[str], inherits: bool = False
) -> NoReturn:
    """Task 1 is the job's shell. A task that `inherits` gets the script's variables, as with pbsdsh -E."""
    job, user = files.job, pwd.getpwnam(files.job.user)
    environment = shared_environment(job) | job.variables
    environment |= {"HOME": user.pw_dir, "USER": job.user, "LOGNAME": job.user, "SHELL": SHELL}
    environment |= {
        "PBS_ENVIRONMENT": "PBS_INTERACTIVE" if job.interactive else "PBS_BATCH",
        "PBS_JOBID": job.id,
        "PBS_JOBNAME": job.name,
        "PBS_QUEUE": "batch",
        "PBS_NODEFILE": files.nodefile,
        "PBS_MOMPORT": str(MOM_PORTS[HOST]),
        "PBS_TASKNUM": "1" if inherits else str(task),
        "PBS_VNODENUM": str(vnode),
    }
    os.initgroups(job.user, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.chdir(user.pw_dir)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if starter:
        os.execve(starter, [starter, *argv], environment)
    os.execvpe(argv[0], ["-bash"] if task == 1 else argv, environment)
