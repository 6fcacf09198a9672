"""A guest that serves one test after another."""

import os
from collections.abc import Callable

from .cluster import Cluster
from .guest import FIRST, SISTER, Guest, wait_for
from .machine import Machine
from .node import OTHER_CONTROLLERS, STORE, Node
from .openpbs import OpenPbs
from .stand_in import StandIn
from .torque import Torque, has_cgroups

TORQUE_PREFIX = os.environ.get("TORQUE_PREFIX", "")
FULL = bool(os.environ.get("FULL"))
PBS_EXEC = os.environ.get("PBS_EXEC", "")
TORQUE_HAS_CGROUPS = bool(TORQUE_PREFIX) and has_cgroups(TORQUE_PREFIX)
# The guests for a test to which the cgroup hierarchy makes no difference. A run against real Torque is rare,
# so it can afford two.
ANY_KIND = ("v1", "v2-systemd") if TORQUE_PREFIX else ("v2",)
# The guests for a test that must pass on both cgroup versions at every change, such as a race.
BOTH_VERSIONS = ("v1", "v2", "v2-systemd") if FULL else ("v1", "v2")
# The guests for a test that depends on the hierarchy, but is too slow to run on each at every change.
HIERARCHIES = ("v1", "v2", "v2-systemd") if FULL else ("v2",)


class Testbed:
    __test__ = False

    def __init__(self, machine: Machine) -> None:
        self.guest = Guest(machine)
        self.nodes = Node(self.guest, FIRST), Node(self.guest, SISTER)
        self._cluster: Cluster | None = None
        self._cluster_is_used = False

    def cluster(self, start: Callable[[], Cluster] | None = None) -> Cluster:
        """Starts the daemons when a test first needs them.

        `start` makes a cluster other than the usual one. That cluster serves the guest's later tests too,
        so a test that passes `start` needs a `Machine` that ordinary tests don't use.
        """
        if not self._cluster:
            try:
                self._cluster = (start or self._start_cluster)()
            except Exception:
                # Daemons that have half started would confuse the next test.
                self.guest.lost = True
                raise
        self._cluster_is_used = True
        for node in self._cluster.nodes:
            node.configure()
        return self._cluster

    def _start_cluster(self) -> Cluster:
        if self.guest.machine.openpbs:
            return OpenPbs(self.guest, PBS_EXEC)
        return Torque(self.guest, TORQUE_PREFIX) if TORQUE_PREFIX else StandIn(self.guest)

    def unwire(self) -> None:
        if self._cluster:
            self._cluster.unwire()

    @property
    def reusable(self) -> bool:
        return not self._cluster or self._cluster.reusable

    def logs(self) -> str:
        return self.guest.syslog() + (self._cluster.logs() if self._cluster and self._cluster_is_used else "")

    def leftovers(self) -> list[str]:
        found = [f"process {pid}: {command}" for pid, command in self.guest.processes().items()]
        for node in self.nodes:
            found += [f"cpuset {name} on {node.name}" for name in node.cpusets()]
            found += [f"cgroup {path}" for path in node.other_cgroups()]
            found += [f"record {name} on {node.name}" for name in node.records()]
        return found

    def clean(self) -> list[str]:
        """Ends the test's jobs and resets the nodes. Returns whatever the ended jobs had left behind."""
        cluster = self._cluster if self._cluster_is_used else None
        self._cluster_is_used = False
        if cluster:
            cluster.drain()
        try:
            # The server doesn't wait for a sister's epilogue.
            wait_for("the nodes to be empty", lambda: not self.leftovers(), limit=15)
            leftovers = []
        except TimeoutError:
            leftovers = self.leftovers()

        if pids := self.guest.processes():
            self.guest.run(f"kill -KILL {' '.join(map(str, pids))}", check=False)
        wait_for("the cpusets to go", self._remove_cpusets)
        for node in self.nodes:
            self.guest.remove(STORE, "/etc/cpusetctl*", "/var/log/cpusetctl", host=node.name)
        self.guest.remove("/vm/home/*/*", "/vm/home/*/.profile")
        if cluster:
            cluster.reset()
        self.guest.syslog(clear=True)
        return leftovers

    def _remove_cpusets(self) -> bool:
        parents = [node.parent_cpuset for node in self.nodes if self.guest.glob(node.parent_cpuset)]
        others = {node.parent_in(controller) for node in self.nodes for controller in OTHER_CONTROLLERS}
        all_parents = [*parents, *(other for other in others - set(parents) if self.guest.glob(other))]
        # A mom that makes cpusets itself makes their parent only when it starts, so that parent must stay.
        depth = 1 if self._cluster and self._cluster.makes_cpusets else 0
        command = f"find {' '.join(all_parents)} -mindepth {depth} -depth -type d -delete"
        for parent in parents if depth else []:
            # If the test took a CPU offline, v1 has removed that CPU from the parent for good.
            name = self.guest.kind.cpus_file.replace("effective_", "")
            self.guest.write(f"{parent}/{name}", f"0-{self.guest.machine.cpus - 1}")
        # cpusetctl keeps an empty cpuset beside each parent, whose name tells which mom the parent serves.
        parents_marks = f"busybox rmdir {self.guest.kind.root}/.torque*@*"
        return not all_parents or self.guest.run(f"{parents_marks}; {command}", check=False).status == 0
