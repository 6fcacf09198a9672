"""A PBS server with two moms and no scheduler, as tests see it.

The commands here are Torque's. The stand-in offers the same clients, so it only starts its daemons in
another way. `openpbs.py` replaces the commands that differ under OpenPBS.
"""

import glob
import itertools
import re
from abc import ABC, abstractmethod
from dataclasses import replace
from shlex import join, quote
from typing import Literal
from xml.etree import ElementTree

from .guest import FIRST, SISTER, USER, Guest, Result, wait_for
from .job import Job
from .node import Node

Permission = Literal["none", "query", "operator"]
MOM_CONFIG = f"$pbsserver {FIRST}\n"
# A Torque mom gives itself these settings when it starts, and a SIGHUP wipes them. So `reload_mom` puts them
# into the config for the length of the reload.
STARTUP_VALUES = (
    "$rcpcmd /usr/bin/scp -rpB\n$thread_unlink_calls true\n$ignmem false\n$ignvmem false\n$mom_host {}\n"
)


class Cluster(ABC):
    # False once the daemons are in a state that `reset` can't undo.
    reusable = True
    # How often `reload_mom` has to query the mom before the reload is sure to be done. A real mom can still
    # answer one query after the SIGHUP, before its main loop gets to the reload.
    answers_until_reloaded = 2
    # Whether the moms make cpusets by themselves.
    makes_cpusets = False
    # A command that Torque's moms are started through, such as `setpriv --no-new-privs`.
    mom_wrapper = ""

    def __init__(self, guest: Guest, prefix: str) -> None:
        self.guest = guest
        self.prefix = prefix
        self.first, self.sister = Node(guest, FIRST), Node(guest, SISTER)
        self.nodes = self._nodes_with_moms()
        # The jobs that aren't known to be complete. `drain` deletes them after the test.
        self.jobs: list[Job] = []
        self._submissions = 0
        self._server_is_up = True
        self._server_is_changed = True
        self._a_start_failed = False
        for node in self.nodes:
            self._make_home(node)
        self._start_daemons()
        self.reset()

    def _nodes_with_moms(self) -> tuple[Node, ...]:
        return self.first, self.sister

    def _make_home(self, node: Node) -> None:
        node.base_settings["pbs_bin"] = f"{self.prefix}/bin"
        self.guest.run(
            f"mkdir -p {node.pbs_home}; cd {node.pbs_home}; mkdir -m 1777 spool undelivered checkpoint;"
            f"mkdir aux mom_logs; mkdir -m 751 mom_priv mom_priv/jobs; echo {FIRST} >server_name"
        )
        self.guest.write(f"{node.pbs_home}/pbs_environment", "PATH=/bin:/usr/bin\nLANG=C.UTF-8\n")
        self.guest.write(f"{node.mom_priv}/config", MOM_CONFIG)

    @abstractmethod
    def _start_daemons(self) -> None:
        """Returns when the server answers, and knows the queue `batch` and both nodes."""

    @abstractmethod
    def _start_mom(self, node: Node, options: str = "") -> None:
        """`options` go on pbs_mom's command line."""

    @abstractmethod
    def logs(self) -> str:
        """The end of the daemons' own logs, for the report of a failed test."""

    def client(self, command: str, *, user: str = "root", host: str = FIRST, check: bool = True) -> Result:
        path = f"PATH={self.prefix}/bin:{self.prefix}/sbin:$PATH"
        return self.guest.run(f"{path}; {command}", user=user, host=host, check=check)

    # A job's life.

    def submit(self, nodes: str, *options: str, user: str = USER, interactive: bool = False) -> Job:
        """Queues a job. `nodes` names its hosts, as in `tg036:ppn=2+tg037:ppn=2`; `options` go to qsub."""
        self._submissions += 1
        scratch = f"/vm/home/{user}/qsub-{self._submissions}"
        qsub = ["qsub", "-l", f"nodes={nodes}", *options]
        if interactive:
            job_id = self._submit_interactive(qsub, scratch, user)
        else:
            qsub += ["-j", "oe", "-o", f"{scratch}/", "/vm/job"]
            job_id = self.client(f"mkdir {scratch}; {join(qsub)}", user=user).stdout.strip()
        vnodes = [host for host, ppn in re.findall(r"(\w+):ppn=(\d+)", nodes) for _ in range(int(ppn))]
        job = Job(self.guest, job_id, user, vnodes, f"{self.prefix}/bin/pbsdsh", scratch)
        self.jobs.append(job)
        return job

    def on_login_node(self, arguments: str, *, user: str = USER) -> Result:
        """Runs cpusetctl as on a host that has the settings and the clients, but no mom and no history."""
        places = f"/run/cpusetctl /var/log/cpusetctl {self.first.mom_priv}"
        hide = f"for place in {places}; do mkdir -p $place; mount -t tmpfs none $place; done"
        command = f"{hide}; setpriv --reuid {user} --regid {user} --clear-groups cpusetctl {arguments}"
        return self.client(f"unshare -m sh -c {quote(command)}")

    def _submit_interactive(self, qsub: list[str], scratch: str, user: str) -> str:
        """Returns the job's id."""
        # `qsub -I` needs a terminal. Nothing is typed there: /etc/bash.bashrc starts the job's script.
        terminal = f"script -qc {quote(join([*qsub, '-I']))} /dev/null <>{scratch}.keys >{scratch}"
        self.client(f"mkfifo {scratch}.keys; {terminal} &", user=user)
        return wait_for("qsub -I", lambda: re.search(r"job (\S+) to", self.guest.read(scratch) or ""))[1]

    def asking_for(self, nodes: str, **megabytes_each: int) -> tuple[str, ...]:
        """The arguments of `submit` for a job that gets this much `mem` or `vmem` on each of its hosts."""
        sizes = (f"{name}={size * len(nodes.split('+'))}mb" for name, size in megabytes_each.items())
        return nodes, "-l", ",".join(sizes)

    def with_gpus(self, nodes: str, count: int) -> str:
        """Adds a request for `count` GPUs on each host to the `nodes` argument of `submit`."""
        return "+".join(f"{host}:gpus={count}" for host in nodes.split("+"))

    def count_gpus(self, count: int) -> None:
        """Tells the server that each node has `count` GPUs."""
        self.qmgr(*(f"set node {node.name} gpus={count}" for node in self.nodes))

    def submit_array(self, nodes: str, size: int) -> list[Job]:
        parent = self.submit(nodes, "-t", f"1-{size}")
        ids = [parent.id.replace("[]", f"[{index + 1}]") for index in range(size)]
        members = [replace(parent, id=member) for member in ids]
        self.jobs[-1:] = members
        for member in members:
            self.wait(member, "Q")
        return members

    def try_run(self, job: Job) -> bool:
        """Sends a queued job to its nodes. Returns False if the job came back without having run."""
        self.guest.remove(glob.escape(job.directory))
        self.client(f"qrun {quote(job.id)}")
        polls = itertools.count(1)

        def settled() -> bool:
            # Looking for the script's file is far cheaper than qstat, so only every seventh poll calls qstat.
            return job.is_listening() or (next(polls) % 7 == 0 and self.state(job) in ("Q", "C"))

        wait_for(f"job {job.id} to start or come back", settled)
        started = job.has_started()
        self._a_start_failed |= not started
        return started

    def run(self, job: Job) -> Job:
        if not self.try_run(job):
            raise RuntimeError(f"job {job.id} didn't start; its state is {self.state(job)}")
        return job

    def start(self, nodes: str, *options: str, user: str = USER, interactive: bool = False) -> Job:
        """Submits a job, and returns when its script runs."""
        return self.run(self.submit(nodes, *options, user=user, interactive=interactive))

    def wait(self, job: Job, state: str = "C") -> None:
        wait_for(f"job {job.id} to reach state {state}", lambda: self.state(job) == state)
        if state == "C" and job in self.jobs:
            self.jobs.remove(job)

    def wait_for_session(self, job: Job) -> None:
        """Waits until the server knows the job's session id. Before that, the job counts as starting."""
        wait_for(f"job {job.id}'s session", lambda: "session_id" in self.qstat(job))

    def finish(self, job: Job, status: int = 0) -> None:
        """Lets the script end, and waits for the epilogues."""
        job.tell_to_exit(status)
        self.wait(job)

    def delete(self, *jobs: Job) -> None:
        # qdel refuses a job that is already ending.
        self.client("; ".join(f"qdel {quote(job.id)}" for job in jobs), check=False)
        for job in jobs:
            self.wait(job)

    def requeue(self, job: Job) -> None:
        self.client(f"qrerun {quote(job.id)}")
        self.wait(job, "Q")

    def suspend(self, job: Job) -> None:
        self.client(f"qsig -s suspend {quote(job.id)}")
        self.wait(job, "S")

    def resume(self, job: Job) -> None:
        self.client(f"qsig -s resume {quote(job.id)}")
        self.wait(job, "R")

    # What the server says.

    def qstat(self, job: Job) -> dict[str, str]:
        """The job's attributes by name. Empty if the server doesn't know the job."""
        result = self.client(f"qstat -x {quote(job.id)}", check=False)
        if result.status not in (0, 153):
            raise RuntimeError(f"qstat gave {result}")
        return _fields(result.stdout) if result.status == 0 else {}

    def state(self, job: Job) -> str | None:
        return self.qstat(job).get("job_state")

    def comment(self, job: Job) -> str:
        return self.qstat(job).get("comment", "").strip()

    def pbsnodes(self, node: Node) -> dict[str, str]:
        return _fields(self.client(f"pbsnodes -x {node.name}").stdout)

    # What an admin does.

    def configure(self, **settings: str | int | bool) -> None:
        """Gives every node the same settings."""
        for node in self.nodes:
            node.configure(**settings)

    def setup(self) -> None:
        self.guest.run_on_both(*(f"cpusetctl setup --pbs-home {node.pbs_home}" for node in self.nodes))

    def ensure_setup(self) -> None:
        """Like `setup`, but may keep the setup of an earlier test."""
        self.setup()

    def qmgr(self, *commands: str) -> None:
        self._server_is_changed = True
        self.client(" && ".join(f"qmgr -c {quote(command)}" for command in commands))

    def permit(self, permission: Permission) -> None:
        """Sets what root on the sister may do with users' jobs. Root on the server's host has no limits."""
        self.qmgr(*_permission_commands(permission))

    def stop_server(self) -> None:
        self.client("qterm -t quick")
        self._server_is_up = False
        wait_for("the server to stop", lambda: not self._server_answers())

    def start_server(self) -> None:
        self.client("pbs_server")
        self._server_is_up = True
        wait_for("the server to start", self._server_answers)
        for node in self.nodes:
            self.refresh(node)

    def reload_mom(self, node: Node) -> None:
        """Leaves the mom as if it had been started with its present config."""
        path = f"{node.mom_priv}/config"
        config = self.guest.read(path) or ""
        self.guest.write(path, STARTUP_VALUES.format(node.name) + config)
        answered = f"momctl -h {node.name} -p {node.mom_port} -q version"
        self.client(" && ".join([f"kill -HUP {node.mom_pid}", *[answered] * self.answers_until_reloaded]))
        self.guest.write(path, config)

    def restart_mom(self, node: Node, options: str = "") -> None:
        old = node.mom_pid
        self.guest.run(f"kill -KILL {old}")
        wait_for("the mom to end", lambda: not self.guest.read(f"/proc/{old}/cmdline"))
        self._start_mom(node, f"-p {options}")
        wait_for("the new mom", lambda: node.mom_pid not in (old, None))
        self.refresh(node)

    def momctl(self, node: Node, query: str) -> str:
        answer = self.client(f"momctl -h {node.name} -p {node.mom_port} -q {quote(query)}").stdout
        return answer.partition("'")[2].rpartition("'")[0]

    def refresh(self, node: Node) -> None:
        """Has the mom send its status now, which also brings back a node that was marked down."""
        momctl = f"momctl -h {node.name} -p {node.mom_port}"
        # A mom sends no status before `status_update_time` has passed, even when told to, so that interval is
        # cut to a second. The reload after the test restores it.
        self.client(f"{momctl} -q clearmsg && {momctl} -q status_update_time=1 && {momctl} -C")
        wait_for(f"{node.name} to be up", lambda: "down" not in self.pbsnodes(node)["state"])

    # Between tests.

    def drain(self) -> None:
        if not self._server_is_up:
            self.start_server()
        if self.jobs:
            self.delete(*self.jobs)

    def reset(self) -> None:
        """Gives the next test two free nodes. Their moms may stay set up until `unwire` is called."""
        # The server marks a node down for a failed prologue only at the node's next status. Asking for that
        # status now keeps the node from going down in the middle of a later test.
        if self._a_start_failed or "down" in self.client("pbsnodes -x").stdout:
            for node in self.nodes:
                self.refresh(node)
            self._a_start_failed = False
        self._reset_moms()
        if self._server_is_changed:
            sizes = [f"set node {node.name} np={self.guest.machine.cpus}" for node in self.nodes]
            self.qmgr(*sizes, *_permission_commands("operator"))
            self._server_is_changed = False

    def unwire(self) -> None:  # noqa: B027
        """Undoes a `setup` that `reset` has kept, for a test that needs moms without cpusetctl."""

    def _reset_moms(self) -> None:
        for node in self.nodes:
            self.guest.run(
                f"cd {node.mom_priv}; rm -rf ../cpusetctl*; find . -mindepth 1 -maxdepth 1"
                " ! -name jobs ! -name 'mom*.lock' -exec rm -r {} +;"
                f"taskset -apc 0-{self.guest.machine.cpus - 1} {node.mom_pid}"
            )
            self.guest.write(f"{node.mom_priv}/config", MOM_CONFIG)
            self.reload_mom(node)

    def _server_answers(self) -> bool:
        return self.client("qstat -x", check=False).status == 0


def _permission_commands(permission: Permission) -> list[str]:
    return [
        f"set server query_other_jobs={'true' if permission == 'query' else 'false'}",
        f"set server operators=root@{SISTER if permission == 'operator' else FIRST}",
    ]


def _fields(xml: str) -> dict[str, str]:
    # Torque prints the control characters of a job's name as they are, and XML forbids them.
    return {field.tag: field.text or "" for field in ElementTree.fromstring(xml.replace("\x1b", ""))[0]}
