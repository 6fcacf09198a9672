"""The same jobs under OpenPBS's own cgroups hook, after the take-over, and after the move to cgroup v2."""

import os
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch

import pytest

from harness.machine import KINDS
from harness.side_by_side import UNLIMITED, Host, Site
from harness.testbed import Testbed

MIXED = {
    "pair": ("tg036:ppn=2:mem=200mb",),
    "no cpus": ("tg036:ppn=0:mem=100mb",),
    "no mem": ("tg036:ppn=2",),
    "vmem": ("tg036:ppn=1:mem=100mb:vmem=164mb",),
}
EXCLUSIVE = {"exclusive": ("tg036:ppn=1", "-l", "place=exclhost")}
# The stock hook finds GPUs only where `devices` is enabled.
WITH_GPUS = {
    "one gpu": ("tg036:ppn=1:ngpus=1:mem=100mb:vmem=100mb", "-l", "pvmem=500mb"),
    "two gpus": ("tg036:ppn=1:ngpus=2:mem=100mb",),
}
ON_VNODES = {
    "second vnode": ("tg036[1]:ppn=2:mem=100mb",),
    "both vnodes": ("tg036[0]:ppn=2:mem=100mb+tg036[1]:ppn=1:mem=100mb",),
}
SWAP_LIMITS = {"memsw.enabled": True, "memsw.reserve_amount": "0MB", "memory.reserve_amount": "0MB"}

SITES = {
    "shipped": Site([MIXED, EXCLUSIVE]),
    "numa": Site([MIXED, ON_VNODES, EXCLUSIVE], {"vnode_per_numa_node": True}),
    # Means what the config in CESNET/pbs.hooks does, and also spares a CPU.
    "cesnet": Site(
        [MIXED, WITH_GPUS],
        {
            **SWAP_LIMITS,
            "exclude_hosts": ["login1", "login2"],
            "cpuset.exclude_hosts": ["login2"],
            "cpuset.exclude_cpus": [0],
            "devices.enabled": True,
            "devices.allow": ["c *:* m", "c 1:* rwm", "c 5:* rwm", "c 136:* rwm", "c 195:255 rwm"],
            "memory.default": "400MB",
            "memsw.default": "400B",
        },
    ),
    # Means what the config in Azure/az-hop does.
    "az-hop": Site(
        [MIXED, EXCLUSIVE],
        {
            "cgroup_prefix": "pbspro",
            "run_only_on_hosts": ["tg035", "tg036"],
            "use_hyperthreads": True,
            "cpuset.mem_fences": True,
            "memory.enabled": False,
            "memory.reserve_amount": "64MB",
        },
    ),
    # Means what the config in Mhuzvar/RadioPBS does. The shipped `devices.allow` leaves every GPU open.
    "radio": Site(
        [MIXED, WITH_GPUS, EXCLUSIVE], {**SWAP_LIMITS, "use_hyperthreads": True, "devices.enabled": True}
    ),
}
CHOSEN = os.environ.get("STOCK_CONFIGS", "").replace(",", " ").split() or list(SITES)
SCOPE = KINDS["v2-systemd"].root.removeprefix("/sys/fs/cgroup")


def more(old, new):
    return isinstance(new, int) and new > old


def is_new(old, _):
    return old is None


def becomes(value):
    return lambda _, new: new == value


# Each key is a pattern for CONFIG/JOB/FACT or CONFIG/VNODE/FACT. Its rule gets the old value and the new one.
ALLOWED = {
    # The default memory is for each CPU, so that a wider job has more.
    "*/no mem/memory limit": lambda old, new: new == 2 * old,
    # An exclusive job gets the whole node, which nobody else could use.
    "*/exclusive/nproc": more,
    "*/exclusive/cores": more,
    "*/exclusive/CPUs by NUMA node": lambda _, new: len(new) == 2,
    "*/exclusive/memory nodes": becomes("all"),
    "*/exclusive/memory limit": more,
    # A job without CPUs has a cpuset of its own, and yields to the jobs that own the CPUs.
    "*/no cpus/cpuset cgroup": lambda old, new: new == f"{old}/ID",
    "*/no cpus/CPU weight": becomes("low"),
    # That job also keeps off the core that `exclude_cpus` spares.
    "cesnet/no cpus/nproc": becomes(10),
    "cesnet/no cpus/cores": becomes(5),
    "cesnet/no cpus/CPUs by NUMA node": becomes([4, 6]),
    # A job's memory is counted by a cgroup even where it isn't limited.
    "az-hop/*/memory cgroup": becomes("/pbspro.service/jobid/ID"),
    # There the reserve was only left out of the node's size, and now jobs can't take it either.
    "az-hop/*/limit of all jobs less MemTotal": lambda old, new: (old, new) == (UNLIMITED, -64),
    # The stock hook ignores `vmem` where memsw is off. A job that states it now gets what it says.
    "*/vmem/swap limit": lambda old, new: (old, new) == (UNLIMITED, 64),
    # A job can no longer open other jobs' GPUs, which the shipped `devices.allow` lets it do.
    "radio/*/GPUs that open": lambda old, new: new < old,
    # qstat and pbsnodes show where jobs run, and what they used on each host.
    "*/resources_used.host_usage": is_new,
    "*/resources_used.cpuset": is_new,
    "*/resources_used.memset": is_new,
    "*/resources_used.gpuset": is_new,
    "*/resources_available.cpusets": is_new,
    # A NUMA vnode has its host's `arch`.
    "numa/*/resources_available.arch": is_new,
    # GPUs are counted even where they aren't hidden.
    "*/resources_available.ngpus": lambda old, new: not old and new is not None,
    # The 64 MB of swap that `memsw.reserve_amount` holds back are offered too.
    "*/resources_available.vmem less MemTotal": lambda old, new: new in range(old, old + 65),
    # Master's stock hook sets this for every job, and we do only when there is something to tell.
    "*/resources_used.diag_messages": becomes(None),
}
ALLOWED_ON_V2 = {
    # A job has one cgroup for all controllers, and it lies in the scope that systemd has delegated.
    "* cgroup": lambda old, new: new.startswith(SCOPE + old) and new.endswith(".service/jobid/ID"),
    # With nothing reserved, the stock hook limits all jobs together to MemTotal, which they can never reach.
    "*/limit of all jobs less MemTotal": lambda old, new: (old, new) == (0, UNLIMITED),
}


def unexplained(name, kind, stock, ours):
    allowed = ALLOWED | (ALLOWED_ON_V2 if kind == "v2" else {})
    lines = []
    for key in sorted(stock.keys() | ours.keys()):
        path, old, new = "/".join([name, *key]), stock.get(key), ours.get(key)
        rules = [rule for pattern, rule in allowed.items() if fnmatch(path, pattern)]
        if old != new and not any(rule(old, new) for rule in rules):
            lines.append(f"on {kind}, {path} was {old!r} and is {new!r}")
    return lines


@pytest.mark.fresh_guest
@pytest.mark.guests("v1", cores=3, threads=2, megabytes_per_socket=1536, openpbs=True)
def test_jobs_and_scheduler_lose_nothing_by_the_take_over_or_by_the_move_to_v2(testbed, machine):
    """One test has all configs, so that they share two boots."""
    stock, settings, found = {}, {}, []
    with closing(Host(testbed)) as host:
        for name in CHOSEN:
            host.start_with_stock_hook(SITES[name])
            stock[name] = host.facts(SITES[name])
            old = host.cluster.start("tg036:ppn=2:mem=100mb")

            settings[name] = host.take_over()

            assert old.task_placement() == old.placement()
            old.tell_to_exit(7)
            host.wait_until_gone(old)
            assert host.cluster.qstat(old)["Exit_status"] == "7"
            host.restart_mom()
            found += unexplained(name, "v1", stock[name], host.facts(SITES[name]))

    # The fixture leaves a lost guest alone.
    testbed.guest.lost = True
    testbed.guest.close()
    rebooted = Testbed(replace(machine, kind="v2-systemd"))
    with closing(rebooted.guest), closing(Host(rebooted)) as host:
        for name in CHOSEN:
            host.start_with_settings(SITES[name], settings[name])
            found += unexplained(name, "v2", stock[name], host.facts(SITES[name]))

    assert not found, "\n".join(found)
