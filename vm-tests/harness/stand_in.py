"""The cluster that needs no Torque: `guest/stand_in/`."""

from .cluster import Cluster
from .guest import Guest, wait_for
from .node import Node

PREFIX = "/vm/stand_in"
LOG = "/vm/stand_in/log"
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
        super().__init__(guest, PREFIX)

    def _start_daemons(self) -> None:
        client = self.guest.read(f"{PREFIX}/client") or ""
        for directory, names in CLIENTS.items():
            self.guest.run(f"mkdir {PREFIX}/{directory}")
            for name in names:
                self.guest.write(f"{PREFIX}/{directory}/{name}", client, mode=0o755)
        self.guest.spawn(f"exec python3 -S {PREFIX}/server.py >>{LOG} 2>&1")
        for node in self.nodes:
            self._start_mom(node)
        wait_for("the moms", lambda: all(node.mom_pid for node in self.nodes))
        wait_for("the server", self._server_answers)

    def _start_mom(self, node: Node, options: str = "") -> None:
        command = f"exec python3 -S {PREFIX}/mom.py {node.pbs_home} {options} >>{LOG} 2>&1"
        self.guest.spawn(command, host=node.name)

    def logs(self) -> str:
        return self.guest.read(LOG) or ""
