"""Real Torque on two guests that have their own kernels and full host names, and share only a link."""

import contextlib
import socket
from dataclasses import replace
from shlex import quote

from .guest import FIRST, SISTER, Guest, Link, Result, wait_for
from .job import Job
from .machine import Machine
from .node import Node
from .torque import SERVER_DIRECTORIES, Torque

DOMAIN = "cluster.example"
NUMBERS = {FIRST: 36, SISTER: 37}
HOSTS = "127.0.0.1 localhost\n" + "".join(
    f"10.0.0.{n} {host}.{DOMAIN} {host}\n" for host, n in NUMBERS.items()
)
# The files that outlast a power cut. The cgroups and /run are lost.
DISK = "var/spool/torque var/lib/cpusetctl var/log/cpusetctl etc/cpusetctl.toml vm/home"


class TwoHosts(Torque):
    """`first` has the server. Each node has a guest of its own, and `guest` is the first one's."""

    def __init__(self, machines: tuple[Machine, Machine], prefix: str) -> None:
        self.prefix = prefix
        self.jobs = []
        self._submissions = 0
        self._server_is_up = True
        self._a_start_failed = False
        self._machines = dict(zip(NUMBERS, machines, strict=True))
        # With datagrams, a guest that is killed can't leave half a frame behind.
        self._ends = dict(zip(NUMBERS, socket.socketpair(type=socket.SOCK_DGRAM), strict=True))
        self._guests: dict[str, Guest] = {}
        self._sisters_disk = ""
        try:
            self.first, self.sister = self.nodes = self._boot(FIRST), self._boot(SISTER)
            self.guest = self.first.guest
            for node in self.nodes:
                self._make_home(node)
            self._start_daemons()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for guest in self._guests.values():
            guest.close()
        for end in self._ends.values():
            end.close()

    def _boot(self, host: str) -> Node:
        guest = self._guests[host] = Guest(self._machines[host], Link(self._ends[host], NUMBERS[host]))
        # Each host has a kernel to itself, so both use the paths and ports of a first host.
        node = Node(guest, FIRST)
        node.name = f"{host}.{DOMAIN}"
        node.base_settings["pbs_bin"] = f"{self.prefix}/bin"
        guest.write("/etc/hosts", HOSTS)
        guest.write("/proc/sys/kernel/hostname", node.name)
        return node

    def _make_home(self, node: Node) -> None:
        node.run(
            f"mkdir -p {node.pbs_home}; cd {node.pbs_home}; mkdir -m 1777 spool undelivered checkpoint;"
            f"mkdir aux mom_logs; mkdir -m 751 mom_priv mom_priv/jobs; echo {self.first.name} >server_name"
        )
        node.guest.write(f"{node.pbs_home}/pbs_environment", "PATH=/bin:/usr/bin\nLANG=C.UTF-8\n")
        node.guest.write(f"{node.mom_priv}/config", f"$pbsserver {self.first.name}\n$status_update_time 3\n")
        node.configure()

    def _start_daemons(self) -> None:
        self.first.run(
            f"cd {self.first.pbs_home}; mkdir server_logs job_logs; mkdir -m 750 server_priv; cd server_priv;"
            f"mkdir -m 750 {SERVER_DIRECTORIES} disallowed_types"
        )
        self.client("trqauthd; pbs_server -f -t create")
        wait_for("the server", self._server_answers)
        self.qmgr(
            "create queue batch queue_type=execution,enabled=true,started=true",
            "set server default_queue=batch,keep_completed=3600,mail_domain=never",
            *(f"set server operators+=root@{node.name}" for node in self.nodes),
            *(f"create node {node.name} np={node.guest.machine.cpus}" for node in self.nodes),
        )
        self.client("trqauthd", host=SISTER)
        for node in self.nodes:
            self._start_mom(node)
        self.wait_for_moms()

    def _start_mom(self, node: Node, options: str = "") -> None:
        self.client(f"pbs_mom {options}", host=node.name)

    def wait_for_moms(self) -> None:
        for node in self.nodes:
            self.refresh(node)
        wait_for("the moms to trust each other", lambda: all(map(self._trusts_both_hosts, self.nodes)))

    def refresh(self, node: Node) -> None:
        """Only waits, because these moms send their status every few seconds."""
        wait_for(f"{node.name} to be up", lambda: "down" not in self.pbsnodes(node)["state"])

    def client(self, command: str, *, user: str = "root", host: str = FIRST, check: bool = True) -> Result:
        path = f"PATH={self.prefix}/bin:{self.prefix}/sbin:$PATH"
        return self._guests[host.partition(".")[0]].run(f"{path}; {command}", user=user, check=check)

    def setup(self) -> None:
        for node in self.nodes:
            node.setup()

    def start_on(self, sizes: dict[Node, int], *options: str) -> Job:
        """Starts a job with so many slots on each node. Returns when its script runs on the first node."""
        job = self.submit("+".join(f"{node.name}:ppn={size}" for node, size in sizes.items()), *options)
        vnodes = [node.name for node, size in sizes.items() for _ in range(size)]
        self.jobs[-1] = replace(job, guest=next(iter(sizes)).guest, vnodes=vnodes)
        # The guests' `scp` copies locally, so the output's directory has to exist on the job's first node.
        self.jobs[-1].guest.run(f"mkdir -p {job.output_directory}", user=job.user)
        return self.run(self.jobs[-1])

    def task(self, job: Job, node: Node, command: str) -> str:
        """As `Job.task`, for hosts that don't share their homes."""
        output = f"/vm/home/{job.user}/task"
        node.guest.remove(output)
        job.pbsdsh(["/bin/sh", "-c", f"exec >{quote(output)} 2>&1; {command}"], node.name)
        return node.guest.read(output) or ""

    def cut_sisters_power(self) -> None:
        self._sisters_disk = self.sister.run(f"tar --ignore-failed-read -c {DISK} | base64").stdout
        self._guests.pop(SISTER).close()

    def boot_sister(self) -> None:
        # The socket has queued the frames that were sent while the sister was off. A cable would lose them.
        with contextlib.suppress(BlockingIOError):
            while True:
                self._ends[SISTER].recv(1, socket.MSG_DONTWAIT)
        self.sister.guest = self._boot(SISTER).guest
        self.sister.guest.write("/tmp/disk", self._sisters_disk)
        self.sister.run("base64 -d /tmp/disk | tar -xp")
        self.client("trqauthd", host=SISTER)
        self._start_mom(self.sister)
        self.wait_for_moms()

    def logs(self) -> str:
        tail = "tail -n 25 /var/spool/torque/mom_logs/* /var/spool/torque/server_logs/*"
        guests = [guest for guest in self._guests.values() if not guest.lost]
        return "".join(guest.syslog() + guest.run(tail, check=False).stdout for guest in guests)
