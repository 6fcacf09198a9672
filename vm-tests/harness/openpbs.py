"""Real OpenPBS: a server, a scheduler and two moms. The scheduler places a job only when it is told to."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from shlex import join, quote
from typing import Any

from .cluster import Cluster
from .guest import FIRST, SISTER, USER, Guest, wait_for
from .job import Job
from .node import Node, Placement

# The moms poll often, because a sister's resources_used reach the server only at a poll.
MOM_CONFIG = f"$clienthost {FIRST}\n$min_check_poll 2\n$max_check_poll 4\n"
# The seconds that making the server's database may take. It takes a minute under emulation.
INSTALL_LIMIT = 600
UNKNOWN_JOB = 153
# The cgroup hook that comes with OpenPBS.
STOCK = "pbs_cgroups"
CHECKPOINT = "#!/bin/sh\nmkdir -p $2; pkill -KILL -s $1; exit 0\n"
RESTART = "#!/bin/sh\nPBS_ENVIRONMENT=PBS_BATCH exec setpriv --reuid $1 --regid $2 --clear-groups /vm/job\n"
CHECKPOINT_CONFIG = """$action checkpoint_abort 30 !/vm/checkpoint %sid %path
$action restart 30 !/vm/restart %uid %gid
$restart_transmogrify true
"""


class OpenPbsJob(Job):
    def pbsdsh(self, argv: Sequence[str], host: str | None = None, *, check: bool = True) -> int:
        # Without `--`, OpenPBS's pbsdsh would take the task's options for its own.
        return super().pbsdsh(["--", *argv], host, check=check)


class OpenPbs(Cluster):
    """cpusetctl's hook stays installed from test to test, because a new hook is slow to reach the moms."""

    def __init__(self, guest: Guest, prefix: str) -> None:
        self._undo: list[str] = []
        super().__init__(guest, prefix)

    def _make_home(self, node: Node) -> None:
        is_first = node.name == FIRST
        node.pbs_home = "/var/spool/pbs" if is_first else "/var/spool/pbs-sister"
        node.mom_priv = f"{node.pbs_home}/mom_priv"
        # cpusetctl has to find the home and the clients in pbs.conf.
        node.base_settings.pop("pbs_home", None)
        conf = {"EXEC": self.prefix, "HOME": node.pbs_home, "SERVER": FIRST, "START_MOM": 1}
        conf |= {f"START_{daemon}": int(is_first) for daemon in ("SERVER", "SCHED", "COMM")}
        conf |= {"LOG_HIGHRES_TIMESTAMP": 1, "SCP": "/usr/bin/scp"}
        lines = "".join(f"PBS_{name}={value}\n" for name, value in conf.items())
        self.guest.write("/etc/pbs.conf", lines, host=node.name)
        node.run(f"{self.prefix}/libexec/pbs_postinstall")
        if not is_first:
            node.run(f"rm -r {node.pbs_home}/server_priv {node.pbs_home}/sched_priv")
        self.guest.write(f"{node.mom_priv}/config", MOM_CONFIG)

    def _start_daemons(self) -> None:
        self.guest.run(
            "echo postgres:x:101:104::/tmp:/bin/sh >>/etc/passwd; echo postgres:x:104: >>/etc/group;"
            "mkdir -m 1777 /run/postgresql;"
            "printf '%s required pam_permit.so\\n' auth account session | tee /etc/pam.d/su /etc/pam.d/su-l"
        )
        self.guest.run(f"{self.prefix}/libexec/pbs_habitat", limit=INSTALL_LIMIT)
        self._start_installed_daemons()

    def _start_installed_daemons(self) -> None:
        self.client("pbs_comm && pbs_sched && pbs_server")
        wait_for("the server", self._server_answers)
        for node in self.nodes:
            self._start_mom(node)
        self.qmgr("set server scheduling=false,job_history_enable=true,flatuid=true", f"create node {SISTER}")
        self._wait_for_free_nodes()

    def _start_mom(self, node: Node, options: str = "") -> None:
        self.client(f"pbs_mom {options}", host=node.name)

    def logs(self) -> str:
        return self.guest.run(
            "for log in /var/spool/pbs*/mom_logs/* /var/spool/pbs/server_logs/*; do echo $log;"
            "grep -Ev 'Type [0-9]+ request|no active tasks|;TPP;|set_vnode_state' $log | tail -n 15; done"
        ).stdout

    def log(self, directory: str) -> str:
        """The text of all files in a directory of the first host's PBS home, such as `server_logs`."""
        return "".join(
            self.guest.read(path) or "" for path in self.guest.glob(f"/var/spool/pbs/{directory}/*")
        )

    # A job's life.

    def submit(self, nodes: str, *options: str, user: str = USER, interactive: bool = False) -> Job:
        """Queues a job. `nodes` is spelled as for Torque, and each of its parts becomes a chunk.

        A part can name a vnode or more resources, as in `tg036:ppn=2:mem=1mb+tg036[1]:ppn=1`.
        """
        self._submissions += 1
        scratch = f"/vm/home/{user}/qsub-{self._submissions}"
        select = re.sub(
            r"(\w+):ppn=", r"host=\1:ncpus=", re.sub(r"(\w+\[\d+]):ppn=", r"vnode=\1:ncpus=", nodes)
        )
        qsub = ["qsub", "-l", f"select={select}", *options]
        if interactive:
            job_id = self._submit_interactive(qsub, scratch, user)
        else:
            # Without -f, qsub leaves a daemon behind.
            qsub += ["-f", "-j", "oe", "-o", f"{scratch}/", "/vm/job"]
            job_id = self.client(f"mkdir {scratch}; {join(qsub)}", user=user).stdout.strip()
        hosts = re.findall(r"(\w+)(?:\[\d+])?:ppn=", nodes)
        job = OpenPbsJob(self.guest, job_id, user, hosts, f"{self.prefix}/bin/pbsdsh", scratch)
        self.jobs.append(job)
        return job

    def asking_for(self, nodes: str, **megabytes_each: int) -> tuple[str, ...]:
        sizes = "".join(f":{name}={size}mb" for name, size in megabytes_each.items())
        return ("+".join(chunk + sizes for chunk in nodes.split("+")),)

    def with_gpus(self, nodes: str, count: int) -> str:
        return super().with_gpus(nodes, count).replace("gpus", "ngpus")

    def count_gpus(self, count: int) -> None:
        """Tells the server of the GPUs. The scheduler ignores them, since its config doesn't list ngpus."""
        if "ngpus" not in self.client("qmgr -c 'list resource'").stdout:
            self.qmgr("create resource ngpus type=long,flag=nh")
        self.qmgr(*(f"set node {node.name} resources_available.ngpus={count}" for node in self.nodes))

    def submit_array(self, nodes: str, size: int) -> list[Job]:
        parent = self.submit(nodes, "-J", f"1-{size}")
        members = [replace(parent, id=parent.id.replace("[]", f"[{index + 1}]")) for index in range(size)]
        self.jobs[-1:] = members
        return members

    def resume(self, job: Job) -> None:
        # The server only asks the scheduler to resume the job. Scheduling is off, so qrun has to follow.
        self.client(f"qsig -s resume {quote(job.id)}; qrun {quote(job.id)}")
        self.wait(job, "R")

    # What the server says.

    def qstat(self, job: Job) -> dict[str, str]:
        """The job's attributes, with names such as `resources_used.cpuset`."""
        result = self.client(f"qstat -x -f -F json {quote(job.id)}", check=False)
        if result.status not in (0, UNKNOWN_JOB):
            raise RuntimeError(f"qstat gave {result}")
        return _flat(result.json()["Jobs"][job.id]) if result.status == 0 else {}

    def state(self, job: Job) -> str | None:
        """The job's state letter. A job or subjob that is over gets Torque's `C`, so tests can be shared."""
        state = super().state(job)
        return "C" if state in ("F", "X") else state

    def pbsnodes(self, node: Node) -> dict[str, str]:
        return _flat(self.client(f"pbsnodes -v -F json {node.name}").json()["nodes"][node.name])

    def shown(self, job: Job) -> dict[str, Placement]:
        """The CPUs and memory nodes that the job's owner reads in `qstat -f`, by host."""
        text = self.client(f"qstat -f -w {quote(job.id)}", user=job.user).stdout
        values = dict(re.findall(r"resources_used\.(cpuset|memset) = '?({.*})", text))
        cpus, mems = (json.loads(values.get(name, "{}")) for name in ("cpuset", "memset"))
        return {host: Placement(cpus[host], mems.get(host, "")) for host in cpus}

    def wait_until_shown(self, job: Job, expected: dict[str, Placement]) -> None:
        wait_for(f"qstat to show {expected}", lambda: self.shown(job) == expected)

    # What an admin does.

    def setup(self) -> None:
        if self._server_is_changed or not self.has_hook(self.first):
            self.first.cpusetctl("setup")
            self.wait_for_hook("cpusetctl")
            self._server_is_changed = False

    def has_hook(self, node: Node) -> bool:
        return bool(self.guest.glob(f"{node.mom_priv}/hooks/cpusetctl.HK"))

    def wait_for_hook(self, name: str) -> None:
        """Waits until both moms have the same copy of the hook as the server."""

        def copies(file: str) -> set[str | None]:
            places = [f"{self.first.pbs_home}/server_priv", *(node.mom_priv for node in self.nodes)]
            return {self.guest.read(f"{place}/hooks/{file}") for place in places}

        files = [f"{name}.{kind}" for kind in ("HK", "PY", "CF")]
        wait_for(f"the moms to get the hook {name}", lambda: all(len(copies(file)) == 1 for file in files))

    def configure_stock_hook(self, *, cpuset: bool, **keys: object) -> None:
        """Imports the stock hook's own config, with cpusets on or off and with `keys` at its top level."""
        config = json.loads(self.guest.read(f"{self.prefix}/lib/python/altair/pbs_hooks/{STOCK}.CF") or "")
        config["cgroup"]["cpuset"]["enabled"] = cpuset
        config["cgroup"]["memory"]["reserve_amount"] = "0MB"
        self.guest.write("/tmp/stock.json", json.dumps(config | keys))
        self.qmgr(f"import hook {STOCK} application/x-config default /tmp/stock.json")

    def change(self, *commands: str, undo: str) -> None:
        """Runs qmgr commands, and `undo` when the test is over."""
        self._undo.append(undo)
        self.qmgr(*commands)

    def add_sites_hook(self, name: str, event: str, code: str, *, order: int = 1) -> None:
        """Gives the moms another hook until the test is over. `code` finds the event in `event`."""
        self.guest.write(f"/tmp/{name}.py", f"import pbs\nevent = pbs.event()\n{code}\n")
        self.change(
            f"create hook {name} event={event},order={order}",
            f"import hook {name} application/x-python default /tmp/{name}.py",
            undo=f"delete hook {name}",
        )
        self.wait_for_hook(name)

    def schedule_with_preemption(self, order: str) -> None:
        """Starts the scheduler, and lets jobs of the queue `urgent` preempt others.

        The queue stays after the test, since the server keeps one that has jobs in its history.
        """
        if self.client("qstat -Q urgent", check=False).status != 0:
            # From a priority of 150 on, a queue's jobs preempt others.
            self.qmgr("create queue urgent queue_type=execution,enabled=true,started=true,priority=200")
        self.change(f"set sched preempt_order={order}", undo="unset sched preempt_order")
        self.change("set server scheduling=true", undo="set server scheduling=false")

    def run_periodic_hook(self) -> None:
        """Makes the moms run the periodic hook now, by deleting the hook and installing it again.

        A mom runs a new hook at once. Lowering `freq` wouldn't do, because a mom keeps its old timer.
        """
        self.qmgr("delete hook cpusetctl")
        wait_for("the moms to drop the hook", lambda: not any(map(self.has_hook, self.nodes)))
        self.setup()

    @contextmanager
    def mom_config(self, lines: str) -> Iterator[None]:
        """Restarts both moms, which have no jobs, with more lines in their config."""

        def restart_with(config: str) -> None:
            for node in self.nodes:
                self.guest.write(f"{node.mom_priv}/config", config)
                self._restart_mom(node)

        restart_with(MOM_CONFIG + lines)
        try:
            yield
        finally:
            self.drain()
            restart_with(MOM_CONFIG)

    @contextmanager
    def checkpoints(self) -> Iterator[None]:
        """Lets the moms checkpoint jobs. A checkpoint kills the job, and a restart runs its script anew."""
        self.guest.write("/vm/checkpoint", CHECKPOINT, mode=0o755)
        self.guest.write("/vm/restart", RESTART, mode=0o755)
        with self.mom_config(CHECKPOINT_CONFIG):
            yield

    @contextmanager
    def stopped_mom(self, node: Node) -> Iterator[None]:
        """Stops a mom with SIGSTOP. After the block that mom is killed, and a new one is started."""
        pid = node.mom_pid
        self.guest.run(f"kill -STOP {pid}")
        try:
            yield
        finally:
            self.guest.run(f"kill -KILL {pid}")
            wait_for("the node to be down", lambda: "down" in self.vnodes()[node.name])
            self._start_mom(node)
            self._wait_for_free_nodes()

    @contextmanager
    def numa_vnodes(self, node: Node, megabytes_each: int = 0) -> Iterator[None]:
        """Splits a host that has no jobs into a vnode for each socket.

        The host's own vnode keeps the memory, unless `megabytes_each` is given.
        """
        machine = self.guest.machine
        vnodes = [f"{node.name}[{socket}]" for socket in range(machine.sockets)]
        lines = [f"{node.name}: resources_available.ncpus = 0"]
        lines += [f"{vnode}: resources_available.ncpus = {machine.cores}" for vnode in vnodes]
        if megabytes_each:
            lines += [f"{node.name}: resources_available.mem = 0"]
            lines += [f"{vnode}: resources_available.mem = {megabytes_each}mb" for vnode in vnodes]
        with self.vnode_definitions(node, lines, vnodes):
            wait_for("the vnodes", lambda: vnodes[-1] in self.client("pbsnodes -av").stdout)
            yield

    @contextmanager
    def vnode_definitions(self, node: Node, lines: list[str], vnodes: Sequence[str] = ()) -> Iterator[None]:
        """Restarts a mom with `lines` as its vnode definitions. `vnodes` names the vnodes that they add."""
        self.guest.write("/vm/vnodes", "\n".join(["$configversion 2", *lines, ""]))
        self.client("pbs_mom -s insert numa /vm/vnodes", host=node.name)
        self._restart_mom(node)
        try:
            yield
        finally:
            self.drain()
            self.client("pbs_mom -s remove numa", host=node.name)
            self.qmgr(*(f"delete node {vnode}" for vnode in [*vnodes, node.name]))
            self._restart_mom(node, f"create node {node.name}")

    def give_full_name(self, node: Node) -> str:
        """Renames an idle node on the server to its full host name. No later test can use the guest."""
        self.reusable = False
        name = f"{node.name}.example.org"
        hosts = self.guest.read("/etc/hosts") or ""
        self.qmgr(f"delete node {node.name}")
        for each in self.nodes:
            self.guest.write("/etc/hosts", hosts.replace(node.name, f"{name} {node.name}"), host=each.name)
        self._restart_mom(node, f"create node {name}")
        return name

    def remove_sister(self) -> None:
        """Leaves a cluster of one host. No later test can use the guest."""
        self.reusable = False
        self._stop_mom(self.sister)
        self.qmgr(f"delete node {SISTER}")
        self.nodes = (self.first,)

    def vnodes(self) -> dict[str, str]:
        """The state of each vnode, by name."""
        listing = self.client("pbsnodes -av -F json").json()["nodes"]
        return {name: attributes["state"] for name, attributes in listing.items()}

    def restart_mom(self, node: Node, options: str = "") -> None:
        self._restart_mom(node)

    def restart_mom_without_waiting(self, node: Node) -> None:
        """For a mom whose vnodes won't all come back."""
        self._stop_mom(node)
        self._start_mom(node)

    def restart_mom_as_new_node(self, node: Node) -> None:
        """For a node that has been deleted on the server."""
        self._restart_mom(node, f"create node {node.name}")

    def restart_mom_with_conf(self, node: Node, path: str) -> None:
        """Gives the mom, and no other program, `path` as its PBS_CONF_FILE."""
        self._stop_mom(node)
        self.client(f"PBS_CONF_FILE={path} pbs_mom", host=node.name)
        self._wait_for_free_nodes()

    @contextmanager
    def without_mom(self, node: Node) -> Iterator[None]:
        self._stop_mom(node)
        try:
            yield
        finally:
            self._start_mom(node)
            self._wait_for_free_nodes()

    def _stop_mom(self, node: Node) -> None:
        pid = node.mom_pid
        self.guest.run(f"kill {pid}")
        wait_for("the mom to stop", lambda: not self.guest.read(f"/proc/{pid}/cmdline"))

    def _restart_mom(self, node: Node, *commands: str) -> None:
        self._stop_mom(node)
        self._start_mom(node)
        if commands:
            self.qmgr(*commands)
        self._wait_for_free_nodes()

    def stop_server(self) -> None:
        raise NotImplementedError("stopping OpenPBS's server")

    def reset(self) -> None:
        while self._undo:
            self.qmgr(self._undo.pop())
        if self.reusable and "offline" in self.client("pbsnodes -l").stdout:
            self.client(f"pbsnodes -r -C '' {FIRST} {SISTER}")

    def _wait_for_free_nodes(self) -> None:
        wait_for("the nodes", lambda: set(self.vnodes().values()) == {"free"})

    def _server_answers(self) -> bool:
        return self.client("qstat -B", check=False).status == 0


def _flat(attributes: dict[str, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in attributes.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{resource}": str(amount) for resource, amount in value.items()}
        else:
            flat[name] = str(value)
    return flat
