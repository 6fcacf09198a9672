"""Runs the same jobs on one OpenPBS host under the stock hook and under cpusetctl, and notes what they get.

There is no sister, because the guest's two hosts share a kernel, and so would share the stock hook's cgroups.
"""

import json
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from . import gpus
from .guest import FIRST, wait_for
from .job import Job
from .node import SETTINGS
from .openpbs import STOCK, OpenPbs
from .testbed import Testbed

# Each value is keyed by its subject, which is a job or a vnode, and by the name of the fact.
Facts = dict[tuple[str, str], object]
# The arguments of `OpenPbs.submit` for jobs that run at the same time, by a name for each job.
Batch = dict[str, tuple[str, ...]]

UNLIMITED = "unlimited"
SCHED_PRIV = "/var/spool/pbs/sched_priv"
GPU_NODES = (1, 0, 0)
# The first job holds this many megabytes, and uses this many seconds of CPU time.
HELD, BURNT = 48, 5


@dataclass(frozen=True)
class Site:
    """`changes` apply to the stock hook's shipped config, and have keys such as `memory.default`."""

    batches: list[Batch]
    changes: dict[str, object] = field(default_factory=dict)


class Host:
    """A guest's first host, with swap and GPUs."""

    def __init__(self, testbed: Testbed) -> None:
        cluster = testbed.cluster()
        assert isinstance(cluster, OpenPbs)
        self.cluster, self.guest, self.node = cluster, testbed.guest, cluster.first
        cluster.remove_sister()
        cluster.count_gpus(0)
        self.guest.load_modules("swap")
        self.guest.run("echo 256M >/sys/block/zram0/disksize && mkswap /dev/zram0 && swapon /dev/zram0")
        self._add_gpus()
        self._sched_config = self._read(f"{SCHED_PRIV}/sched_config")

    def close(self) -> None:
        self._gpus.close()

    def _add_gpus(self) -> None:
        self._gpus = ExitStack()
        self._gpus.enter_context(gpus.nvidia_gpus(self.guest))
        self._gpus.enter_context(gpus.on_numa_nodes(self.guest, *GPU_NODES))
        # The stock hook learns of GPUs only from `nvidia-smi -q -x`.
        listing = ""
        for minor, path in enumerate(reversed(self.guest.glob(f"{gpus.DRIVER}/gpus/*/information"))):
            uuid = f"GPU-00000000-0000-0000-0000-{minor:012}"
            self.guest.write(path, f"{self._read(path)}\nGPU UUID: \t {uuid}\n")
            address = path.split("/")[-2]
            listing += f'<gpu id="{address}"><minor_number>{minor}</minor_number><uuid>{uuid}</uuid></gpu>'
        self.guest.write("/usr/bin/nvidia-smi", f"#!/bin/sh\necho '<log>{listing}</log>'\n", mode=0o755)

    # What an admin does.

    def start_with_stock_hook(self, site: Site) -> None:
        config = json.loads(self._read(f"{self.cluster.prefix}/lib/python/altair/pbs_hooks/{STOCK}.CF"))
        for name, value in site.changes.items():
            controller, _, key = name.rpartition(".")
            (config["cgroup"][controller] if controller else config)[key] = value
        self.guest.write("/tmp/stock.json", json.dumps(config))
        self.guest.remove(SETTINGS)
        if self.cluster.has_hook(self.node):
            self.cluster.qmgr("delete hook cpusetctl")
            wait_for("the mom to drop the hook", lambda: not self.cluster.has_hook(self.node))
        self.cluster.qmgr(
            f"import hook {STOCK} application/x-config default /tmp/stock.json",
            f"set hook {STOCK} enabled=true",
        )
        self.cluster.wait_for_hook(STOCK)
        self._start_as_new(site)

    def take_over(self) -> str:
        """Installs the settings that `setup` prints, takes over, and returns those settings."""
        settings = self.node.cpusetctl("setup").stdout
        self.guest.write(SETTINGS, settings)
        self.node.cpusetctl("setup --take-over")
        for hook in STOCK, "cpusetctl":
            self.cluster.wait_for_hook(hook)
        return settings

    def start_with_settings(self, site: Site, settings: str) -> None:
        self.guest.write(SETTINGS, settings)
        self.node.cpusetctl("setup")
        self.cluster.wait_for_hook("cpusetctl")
        self._start_as_new(site)

    def restart_mom(self) -> None:
        """Unlike `OpenPbs.restart_mom`, returns even if a vnode comes back `Stale`."""
        self.cluster._stop_mom(self.node)
        wait_for("the node to be down", lambda: "down" in self.cluster.vnodes()[FIRST])
        self.cluster._start_mom(self.node)
        self._wait_for_node()

    def _start_as_new(self, site: Site) -> None:
        """Starts the mom on a node of which the server, the kernel and cpusetctl remember nothing."""
        self.cluster._stop_mom(self.node)
        self.cluster.qmgr(*(f"delete node {name}" for name in sorted(self.cluster.vnodes(), reverse=True)))
        self.guest.run("find /sys/fs/cgroup -depth -type d -path '*pbs*.service*' -delete")
        self.guest.remove("/run/cpusetctl")
        # The stock hook's manual has a site with memsw add vmem to the scheduler's resources.
        more = "ngpus, vmem" if site.changes.get("memsw.enabled") else "ngpus"
        config = self._sched_config.replace('\nresources: "', f'\nresources: "{more}, ')
        self.guest.write(f"{SCHED_PRIV}/sched_config", config)
        self.guest.run(f"kill -HUP {self._read(f'{SCHED_PRIV}/sched.lock')}")
        self.cluster._start_mom(self.node)
        self.cluster.qmgr(f"create node {FIRST}")
        self._wait_for_node()

    def _wait_for_node(self) -> None:
        wait_for("the node", lambda: self.cluster.vnodes()[FIRST] in ("free", "Stale"), limit=180)

    # What the scheduler and the users see.

    def facts(self, site: Site) -> Facts:
        facts = self._vnodes()
        for batch in site.batches:
            jobs = {name: self.cluster.start(*request) for name, request in batch.items()}
            seen = {name: self._seen_by(job) for name, job in jobs.items()}
            for name, job in jobs.items():
                # A job that has asked for no CPUs is meant to share them.
                others = [other for other in jobs if other != name and "ppn=0" not in batch[other][0]]
                shared = [other for other in others if _cpus(jobs[other]) & _cpus(job)]
                seen[name]["shares CPUs with"] = shared
            first, *_ = jobs
            if batch is site.batches[0]:
                self._work(jobs[first])
            for job in jobs.values():
                job.tell_to_exit()
            for name, job in jobs.items():
                seen[name] |= self._ending(job)
                if batch is site.batches[0] and name == first:
                    seen[name] |= self._usage(job)
                facts |= {(name, fact): value for fact, value in seen[name].items()}
        return facts

    def wait_until_gone(self, job: Job) -> None:
        self.cluster.wait(job)
        find = f"find /sys/fs/cgroup -type d -name '{job.id}*'"
        wait_for(f"job {job.id}'s cgroups to go", lambda: not self.guest.run(find, check=False).stdout)

    def _vnodes(self) -> Facts:
        facts: Facts = {}
        for name, vnode in self.cluster.client("pbsnodes -av -F json").json()["nodes"].items():
            facts |= {(name, key): vnode.get(key) for key in ("state", "sharing", "comment")}
            for resource, value in vnode["resources_available"].items():
                if resource in ("mem", "vmem") and (size := _megabytes(value)):
                    resource, value = f"{resource} less MemTotal", size - self._total(name)
                elif resource.endswith("mem"):
                    value = _megabytes(value)
                facts[name, f"resources_available.{resource}"] = value
        return facts

    def _seen_by(self, job: Job) -> dict[str, object]:
        machine, cpus = self.guest.machine, _cpus(job)
        # nproc prints OMP_NUM_THREADS if that is set, and pbs_mom sets it.
        probe = "echo $$; echo $OMP_NUM_THREADS; unset OMP_NUM_THREADS; nproc; bash -c 'ulimit -v'"
        probe += f"; echo ${{CUDA_VISIBLE_DEVICES-unset}}; {gpus.OPENABLE}"
        pid, threads, nproc, address_space, visible, *devices = job.run(probe).stdout.splitlines()
        nodes = Counter(cpu // (machine.cores * machine.threads) for cpu in cpus)
        vnodes = self.cluster.qstat(job)["exec_vnode"]
        mems = _numbers(job.placement().mems)
        return {
            "exec_vnode": vnodes,
            "nproc": int(nproc),
            "OMP_NUM_THREADS": threads,
            "cores": len({cpu // machine.threads for cpu in cpus}),
            # Which NUMA node a job gets is open, unless the scheduler has chosen vnodes.
            "CPUs by NUMA node": dict(sorted(nodes.items())) if "[" in vnodes else sorted(nodes.values()),
            "memory nodes": "all" if len(mems) == machine.sockets else mems == set(nodes) and "local",
            "ulimit -v": address_space,
            "GPUs that open": len(set(devices) - {"255"}),
            "CUDA_VISIBLE_DEVICES": re.sub(r"\b\d\b", "NUMBER", re.sub(r"GPU-[\d-]+", "UUID", visible)),
            **self._cgroups(job, int(pid)),
        }

    def _cgroups(self, job: Job, pid: int) -> dict[str, object]:
        lines = [line.split(":") for line in self._read(f"/proc/{pid}/cgroup").splitlines()]
        paths = {controller: path for _, controller, path in lines}
        v1 = self.guest.kind.v1

        def value(controller: str, file: str, up: str = "") -> int | None:
            """None stands for no limit."""
            cgroup = f"{controller}{paths[controller]}" if v1 else paths[""]
            text = (self.guest.read(f"/sys/fs/cgroup/{cgroup}/{up}{file}") or "max").strip()
            return None if text == "max" or int(text) >= 1 << 62 else int(text)

        limit_file = "memory.limit_in_bytes" if v1 else "memory.max"
        memory, of_all = value("memory", limit_file), value("memory", limit_file, up="../")
        swap = value("memory", "memory.memsw.limit_in_bytes" if v1 else "memory.swap.max")
        if v1 and swap and memory:
            swap -= memory
        weight = value("cpu", "cpu.shares" if v1 else "cpu.weight")
        return {
            "memory limit": memory >> 20 if memory else UNLIMITED,
            "limit of all jobs less MemTotal": (of_all >> 20) - self._total() if of_all else UNLIMITED,
            "swap limit": UNLIMITED if swap is None else swap >> 20,
            "out of memory kills": "the job" if value("memory", "memory.oom.group") else "a process",
            "CPU weight": "low" if weight and weight < (1024 if v1 else 100) else "usual",
            **{
                f"{controller} cgroup": paths[controller if v1 else ""].replace(job.id, "ID")
                for controller in ("cpuset", "cpuacct", "memory", "devices")
            },
        }

    def _work(self, job: Job) -> None:
        job.use_memory(HELD)
        job.run(f"bash -c 'ulimit -t {BURNT}; while :; do :; done'", check=False)

    def _ending(self, job: Job) -> dict[str, object]:
        self.wait_until_gone(job)
        ended = self.cluster.qstat(job)
        used: dict[str, object] = {key: "set" for key in ended if key.startswith("resources_used.")}
        return used | {key: ended[key] for key in ("resources_used.ncpus", "Exit_status", "run_count")}

    def _usage(self, job: Job) -> dict[str, object]:
        """Judges what the server has charged for `_work`."""
        ended = self.cluster.qstat(job)
        seconds = int(ended["resources_used.cput"].replace(":", ""))
        memory, virtual = (_megabytes(ended[f"resources_used.{name}"]) for name in ("mem", "vmem"))
        return {
            "resources_used.cput": "plausible" if BURNT - 1 <= seconds < BURNT + 20 else seconds,
            "resources_used.mem": "plausible" if HELD - 2 <= memory < 2 * HELD else memory,
            "resources_used.vmem": "plausible" if HELD - 2 <= virtual < 4 * HELD else virtual,
        }

    def _total(self, vnode: str = FIRST) -> int:
        """MemTotal in megabytes. It differs from boot to boot, so sizes are noted relative to it."""
        number = re.search(r"\[(\d+)]", vnode)
        path = f"/sys/devices/system/node/node{number[1]}/meminfo" if number else "/proc/meminfo"
        return int(re.findall(r"MemTotal:\s*(\d+)", self._read(path))[0]) >> 10

    def _read(self, path: str) -> str:
        text = self.guest.read(path)
        if text is None:
            raise FileNotFoundError(path)
        return text.strip()


def _numbers(kernel_list: str) -> set[int]:
    ranges = [[int(end) for end in part.split("-")] for part in kernel_list.split(",")]
    return {number for ends in ranges for number in range(ends[0], ends[-1] + 1)}


def _cpus(job: Job) -> set[int]:
    return _numbers(job.placement().cpus)


def _megabytes(size: object) -> int:
    [(number, unit)] = re.findall(r"(\d+)([kmg]?)", str(size))
    return int(number) << {"": 0, "k": 10, "m": 20, "g": 30}[unit] >> 20
