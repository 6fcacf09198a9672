"""Real pbs_server and pbs_mom, from an installed Torque."""

from pathlib import Path

from .cluster import MOM_CONFIG, Cluster
from .guest import wait_for
from .node import Node

SERVER_DIRECTORIES = (
    "jobs queues arrays accounting acl_groups acl_hosts acl_svr acl_users credentials hostlist"
)
V1_CONTROLLERS = ["cpuset", "cpu", "cpuacct", "memory", "devices"]


def has_cgroups(prefix: str) -> bool:
    """Whether this Torque is built with cgroups. Such a mom makes cpusets itself, and needs cgroup v1."""
    return b"trq-cgroup-paths" in Path(prefix, "sbin/pbs_mom").read_bytes()


class Torque(Cluster):
    """A Torque that is built with /var/spool/torque as its home."""

    def _start_daemons(self) -> None:
        self.makes_cpusets |= has_cgroups(self.prefix)
        home = self.first.pbs_home
        self.guest.run(
            f"cd {home}; mkdir server_logs job_logs; mkdir -m 750 server_priv; cd server_priv;"
            f"mkdir -m 750 {SERVER_DIRECTORIES} disallowed_types"
        )
        for node in self.nodes:
            # A build with cgroups can't find the mounts by itself on Debian. Others ignore this file.
            paths = "".join(f"{name} /sys/fs/cgroup/{name}\n" for name in V1_CONTROLLERS)
            self.guest.write(f"{node.pbs_home}/trq-cgroup-paths", paths)
            self.client("trqauthd", host=node.name)
        self.client("pbs_server -f -t create")
        wait_for("the server", self._server_answers)
        self.qmgr(
            "create queue batch queue_type=execution,enabled=true,started=true",
            "set server default_queue=batch,keep_completed=3600,mail_domain=never",
        )
        self._start_nodes()

    def _start_nodes(self) -> None:
        port = self.sister.mom_port
        self.qmgr(
            f"create node {self.first.name}",
            f"create node {self.sister.name} mom_service_port={port - 1},mom_manager_port={port}",
        )
        for node in self.nodes:
            self._start_mom(node)
        wait_for("the moms", lambda: all(node.mom_pid for node in self.nodes))
        for node in self.nodes:
            self.refresh(node)
        wait_for("the moms to trust each other", lambda: all(map(self._trusts_both_hosts, self.nodes)))

    def _start_mom(self, node: Node, options: str = "") -> None:
        if node is self.sister:
            options += f" -m -M {node.mom_port - 1} -R {node.mom_port} -A {node.name} -d {node.pbs_home}"
        # A mom that was killed can keep its ports for a moment.
        command = f"{self.mom_wrapper} pbs_mom {options}"
        wait_for("the mom", lambda: self.client(command, host=node.name, check=False).status == 0)

    def restart_mom(self, node: Node, options: str = "") -> None:
        super().restart_mom(node, options)
        wait_for("the mom to trust the other", lambda: self._trusts_both_hosts(node))

    def _trusts_both_hosts(self, node: Node) -> bool:
        """Until the server has sent its list of nodes, a mom drops the other's messages and jobs hang."""
        report = self.client(f"momctl -h {node.name} -p {node.mom_port} -d 1", check=False).stdout
        trusted = report.partition("Trusted Client List:")[2].partition("\n")[0]
        return "10.0.0.36:" in trusted and "10.0.0.37:" in trusted

    def start_server(self) -> None:
        super().start_server()
        # A server that restarts while jobs run can lose one of their slots for good.
        self.reusable = False

    def logs(self) -> str:
        home = self.first.pbs_home
        return self.guest.run(f"tail -n 25 {home}*/mom_logs/* {home}/server_logs/*").stdout


class TorqueWithBoards(Torque):
    """Torque as EPEL builds it: with cpusets in /dev/cpuset, NUMA boards, and /var/lib/torque as its home.

    A mom with boards can't have sisters, so this cluster has one mom. The mom starts with one board.
    """

    makes_cpusets = True

    def _nodes_with_moms(self) -> tuple[Node, ...]:
        self.first.pbs_home = "/var/lib/torque"
        self.first.mom_priv = f"{self.first.pbs_home}/mom_priv"
        return (self.first,)

    def _start_nodes(self) -> None:
        self.set_boards(f"0-{self.guest.machine.sockets - 1}")

    def set_boards(self, *boards: str) -> None:
        """Restarts the daemons. Each board is a list of NUMA nodes."""
        node, machine = self.first, self.guest.machine
        self.stop_server()
        self.guest.write(f"{node.mom_priv}/mom.layout", "".join(f"nodes={board}\n" for board in boards))
        entry = f"{node.name} np={machine.cpus} num_node_boards={len(boards)}\n"
        self.guest.write(f"{node.pbs_home}/server_priv/nodes", entry)
        wait_for("the server", lambda: self.client("pbs_server", check=False).status == 0)
        self._server_is_up = True
        wait_for("the server", self._server_answers)
        if node.mom_pid:
            self.restart_mom(node)
        else:
            self._start_mom(node)
            self.refresh(node)

    def refresh(self, node: Node) -> None:
        """In this version a reload doesn't restore `status_update_time`, so it is set back here."""
        before = self.pbsnodes(node).get("status")
        super().refresh(node)
        wait_for("a new status", lambda: self.pbsnodes(node).get("status") != before)
        self.momctl(node, "status_update_time=45")

    def _trusts_both_hosts(self, node: Node) -> bool:
        return True

    def reset(self) -> None:
        """Resets only the mom. The server has the node's size from its nodes file, which no test changes."""
        self._reset_moms()

    def _reset_moms(self) -> None:
        # This version keeps its starter until it restarts, and doesn't start without its layout.
        node = self.first
        self.guest.run(f"cd {node.mom_priv}; rm -rf ../cpusetctl* /var/lib/cpusetctl *logue* cpusetctl-*")
        self.guest.write(f"{node.mom_priv}/config", MOM_CONFIG)
        self.restart_mom(node)
