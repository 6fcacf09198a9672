"""The cluster that needs no Torque: `guest/stand_in/`."""

from .cluster import Cluster
from .guest import Guest, wait_for
from .node import Node

PREFIX = "/vm/stand_in"
LOG = "/vm/stand_in/log"
WIRED = ["mom_priv", "cpusetctl-site"]
CLIENTS = {
    "bin": [
        "pbsdsh",
        "pbsnodes",
        "qalter",
        "qdel",
        "qmgr",
        "qrerun",
        "qrun",
        "qsig",
        "qstat",
        "qsub",
        "qterm",
    ],
    "sbin": ["momctl", "pbs_server"],
}


class StandIn(Cluster):
    answers_until_reloaded = 1

    def __init__(self, guest: Guest) -> None:
        # What `_describe_moms` gave just after `ensure_setup`. None while the moms aren't set up.
        self._as_set_up: object = None
        super().__init__(guest, PREFIX)

    # Running `setup` and undoing it takes longer than most tests do. So the moms stay set up for the next
    # test, unless a test has changed their files, their pids or their affinity.

    def ensure_setup(self) -> None:
        if self._as_set_up is None:
            self.setup()
            self._as_set_up = self._describe_moms()

    def unwire(self) -> None:
        if self._as_set_up is not None:
            self._as_set_up = None
            super()._reset_moms()

    def _reset_moms(self) -> None:
        if self._as_set_up != self._describe_moms():
            self._as_set_up = None
            super()._reset_moms()

    def _describe_moms(self) -> object:
        files = self.guest.describe(*(f"{node.pbs_home}/{name}/*" for node in self.nodes for name in WIRED))
        daemons = [(node.mom_pid, node.placement(node.mom_pid or 0)) for node in self.nodes]
        return [file for file in files if not str(file[0]).endswith("/jobs")], daemons

    def _start_daemons(self) -> None:
        for directory, names in CLIENTS.items():
            links = "; ".join(f"ln ../client {name}" for name in names)
            self.guest.run(f"mkdir {PREFIX}/{directory}; cd {PREFIX}/{directory}; {links}")
        self.guest.spawn(f"exec python3 -S {PREFIX}/server.pyc >>{LOG} 2>&1")
        for node in self.nodes:
            self._start_mom(node)
        wait_for("the moms", lambda: all(node.mom_pid for node in self.nodes))
        wait_for("the server", self._server_answers)

    def _start_mom(self, node: Node, options: str = "") -> None:
        mom = f"python3 -S {PREFIX}/mom.pyc {node.pbs_home} {options}"
        self.guest.spawn(f"exec {self.mom_wrapper} {mom} >>{LOG} 2>&1", host=node.name)

    def logs(self) -> str:
        return self.guest.read(LOG) or ""
