"""`setup` and `doctor` under real OpenPBS, and what a site can have configured there."""

import pytest

from harness.guest import FIRST, SISTER, USER, wait_for
from harness.openpbs import STOCK
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def faults(node):
    checks = node.cpusetctl("doctor --json", check=False).json()["checks"]
    return [check["name"] for check in checks if check["status"] == "fault"]


def test_setup_can_be_repeated_previewed_and_undone(cluster):
    def configuration():
        listing = cluster.client("qmgr -c 'print hook'; qmgr -c 'print server'").stdout
        return [line for line in listing.splitlines() if line.startswith("create") and "set" in line]

    first = cluster.first
    cluster.finish(cluster.start("tg036:ppn=1"))
    wired = configuration()
    assert len(wired) == 5
    assert first.cpusetctl("setup --json").json()["changes"] == []
    assert [faults(node) for node in cluster.nodes] == [[], []]
    assert "would run qmgr -c 'delete hook cpusetctl'" in first.cpusetctl("setup --undo --dry-run").stdout
    assert configuration() == wired

    # The server keeps a resource that a job has, even one that is only in its history.
    unfinished = first.cpusetctl("setup --undo", check=False)
    assert (unfinished.status, "run setup --undo again" in unfinished.stderr) == (3, True)
    assert unfinished.stderr.count("failed") == 1
    cluster.client("qdel -x $(qselect -x)")
    cluster.client(unfinished.stderr.partition("without cpusetctl: ")[2])
    assert configuration() == []
    first.cpusetctl("setup --undo")

    assert configuration() == []
    wait_for("the moms to drop the hook", lambda: not any(map(cluster.has_hook, cluster.nodes)))
    assert faults(cluster.sister) == ["hook"]
    assert first.cpusetctl("setup --undo --json").json()["changes"] == []
    assert "would run qmgr -c 'create hook cpusetctl'" in first.cpusetctl("setup --dry-run").stdout
    assert "on the server's host" in cluster.sister.cpusetctl("setup", check=False).stderr
    assert configuration() == []

    early = cluster.start("tg036:ppn=1")
    cluster.setup()
    assert early.task_placement().cpus == "0-3"
    [shown] = first.cpusetctl("show --json").json()["jobs"]
    assert (shown["id"], shown["verdict"]) == (early.id, "unconfined")
    assert "reconcile --move" in first.cpusetctl("doctor").stdout

    def findings():
        return first.cpusetctl("audit --cluster --json", check=False).json()["findings"]

    assert [finding["kind"] for finding in wait_for("the node's report", findings)] == ["unconfined"]
    first.cpusetctl("reconcile --move")
    assert early.task_placement().cpus == "0"
    assert cluster.start("tg036:ppn=1").placement().cpus == "1"


def enable_idle_stock_hook(cluster):
    cluster.configure_stock_hook(cpuset=True)
    # With no event to run at, it leaves the guest's cgroups alone.
    events = cluster.client(f"qmgr -c 'list hook {STOCK} event'").stdout.partition("=")[2]
    events = "".join(events.split())
    cluster.change(f"set hook {STOCK} fail_action=none", undo=f"set hook {STOCK} fail_action=offline_vnodes")
    cluster.change(f"set hook {STOCK} event=execjob_end", undo=f'set hook {STOCK} event="{events}"')
    cluster.change(f"set hook {STOCK} enabled=true", undo=f"set hook {STOCK} enabled=false")
    cluster.wait_for_hook(STOCK)


def test_while_the_stock_hook_manages_cpusets_setup_only_prints_settings_and_doctor_objects(cluster):
    enable_idle_stock_hook(cluster)

    printed = cluster.first.cpusetctl("setup")

    assert f"nothing was changed, because the hook {STOCK} manages cpusets" in printed.stderr
    assert 'cgroup_parent = "pbs_jobs.service/jobid"' in printed.stdout
    assert cluster.first.cpusetctl("setup --check", check=False).status == 1
    assert [faults(node) for node in cluster.nodes] == [["other hooks"], ["other hooks"]]


def test_a_take_over_that_would_lose_numa_vnodes_is_refused_and_vntypes_become_sections(cluster):
    enable_idle_stock_hook(cluster)
    cluster.configure_stock_hook(
        cpuset=True, vnode_per_numa_node=True, run_only_on_hosts=[], enabled="vntype in: a"
    )
    resource = "node tg037 resources_available.vntype"
    cluster.change(f"set {resource}=a", undo=f"unset {resource}")

    refusal = cluster.first.cpusetctl("setup --take-over", check=False)

    assert (refusal.status, 'no node_resources = "numa"' in refusal.stderr) == (2, True), refusal
    printed = cluster.first.cpusetctl("setup").stdout
    assert '[node."tg037"]\nmode = "exact"\nnode_resources = "numa"' in printed, printed
    cluster.qmgr(f"set hook {STOCK} enabled=false")
    cluster.wait_for_hook(STOCK)


@pytest.mark.guests("v2-systemd", cores=2, openpbs=True)
def test_nothing_is_taken_over_or_started_beside_jobs_in_the_cgroups_of_pbs_professional(cluster, guest):
    foreign = "/sys/fs/cgroup/pbs_jobs.service/jobs/7"
    pid = guest.spawn("exec sleep 600")
    guest.run(f"mkdir -p {foreign} && echo {pid} >{foreign}/cgroup.procs")
    try:
        for arguments in "setup", "setup --take-over":
            refusal = cluster.first.cpusetctl(arguments, check=False)
            assert (refusal.status, f"a job runs in {foreign}" in refusal.stderr) == (3, True), refusal
        assert not cluster.try_run(cluster.submit("tg036:ppn=1"))
        wait_for("the node to leave service", lambda: "offline" in cluster.vnodes()["tg036"])
        assert "does not understand" in cluster.pbsnodes(cluster.first)["comment"]
    finally:
        guest.run(f"kill {pid}; sleep 1; find /sys/fs/cgroup/pbs_jobs.service -depth -type d -delete")
    assert cluster.first.health() == "OK\n"


@pytest.mark.guests("v1", cores=2, openpbs=True)
def test_the_stock_hook_can_stay_for_memory_limits(cluster):
    cluster.configure_stock_hook(cpuset=False)
    cluster.change(f"set hook {STOCK} enabled=true", undo=f"set hook {STOCK} enabled=false")
    cluster.wait_for_hook(STOCK)

    cluster.first.cpusetctl("setup")
    cluster.first.configure(limit_memory=True)
    assert faults(cluster.first) == []
    assert f"left to the hook {STOCK}" in cluster.first.cpusetctl("doctor").stdout
    job = cluster.start("tg036:ppn=2:mem=200mb")

    assert job.placement() == job.task_placement() == ("0-1", "0-1")
    limit = job.run(
        "cat /sys/fs/cgroup/memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)/memory.limit_in_bytes"
    )
    assert int(limit.stdout) == 200 << 20 and cluster.first.shown(job.id)["memory_limit"] is None
    cluster.finish(job)


@pytest.mark.guests("v1", cores=2, openpbs=True)
def test_a_host_that_the_stock_hook_leaves_out_gets_our_limits_and_a_section(cluster):
    cluster.configure_stock_hook(cpuset=False, exclude_hosts=["tg03[7-9]"])
    cluster.change(f"set hook {STOCK} enabled=true", undo=f"set hook {STOCK} enabled=false")
    cluster.wait_for_hook(STOCK)
    cluster.sister.configure(limit_memory=True)

    job = cluster.start("tg037:ppn=1:mem=200mb")

    assert cluster.sister.memory_limit(job.id) == 200
    assert "pbs_jobs" not in job.run("cat /proc/self/cgroup").stdout
    assert '[node."tg03[7-9]"]\nmode = "observe"' in cluster.first.cpusetctl("setup --dry-run").stdout
    cluster.finish(job)


def test_a_job_gets_the_numa_vnodes_that_the_scheduler_gave_it(cluster):
    with cluster.numa_vnodes(cluster.sister):
        small = cluster.start("tg037[1]:ppn=1")
        alone = cluster.start("tg037[0]:ppn=1", "-l", "place=excl")
        assert [small.placement(), alone.placement()] == [("2", "0-1"), ("0", "0-1")]
        wait_for("qstat to show both jobs", lambda: cluster.shown(small) and cluster.shown(alone))
        assert cluster.sister.cpusetctl("audit --json").json()["checked"] == 2
        cluster.delete(alone)

        wide = cluster.start("tg036:ppn=1+tg037:ppn=3")
        assert "tg037[0]" in cluster.qstat(wide)["exec_vnode"]
        expected = {FIRST: ("0", "0-1"), SISTER: ("0-1,3", "0-1")}
        assert wide.task_placement(SISTER) == expected[SISTER]
        wait_for("qstat to show both hosts", lambda: cluster.shown(wide) == expected)
        assert faults(cluster.sister) == []
        cluster.sister.configure(reserved="0")
        assert "so that they add up to 3" in cluster.sister.cpusetctl("doctor", check=False).stdout


def test_a_job_that_releases_one_vnode_of_a_host_keeps_the_others_cpus(cluster):
    with cluster.numa_vnodes(cluster.sister):
        job = cluster.start("tg036:ppn=1+tg037:ppn=4")
        assert job.task_placement(SISTER) == ("0-3", "0-1")
        wait_for("qstat to show both hosts", lambda: SISTER in cluster.shown(job))

        cluster.client(f"pbs_release_nodes -j {job.id} 'tg037[0]'")

        wait_for("the kernel to follow", lambda: cluster.sister.cpuset(job.id) == ("2-3", "0-1"))
        # OpenPBS lets a resize hook set nothing, so qstat lags. That must not draw the job back.
        cluster.sister.cpusetctl("reconcile --move", check=False)
        assert cluster.sister.cpuset(job.id) == ("2-3", "0-1")
        cluster.run_periodic_hook()
        wait_for("qstat to follow", lambda: cluster.shown(job).get(SISTER) == ("2-3", "0-1"))
        assert job.task_placement(SISTER) == ("2-3", "0-1")


def test_an_abort_with_no_end_frees_the_first_node(cluster, guest):
    cluster.change("set hook cpusetctl event -= execjob_end", undo="set hook cpusetctl event += execjob_end")
    cluster.wait_for_hook("cpusetctl")
    cluster.sister.configure(reserved="0-2")
    job = cluster.submit("tg036:ppn=2+tg037:ppn=2")

    cluster.client(f"qrun {job.id}", check=False)

    wait_for("the abort", lambda: f"job {job.id}: ended: cpus 0-1" in guest.syslog())
    assert cluster.first.cpusets() == cluster.first.records() == []
    cluster.wait(job, "Q")


def test_a_move_goes_by_the_jobs_vnodes_and_keeps_its_run_count(cluster):
    node = cluster.sister
    with cluster.numa_vnodes(node):
        node.configure(mode="observe")
        job = cluster.start("tg037[1]:ppn=1")
        cluster.requeue(job)
        cluster.run(job)
        cluster.wait_for_session(job)
        node.configure()

        node.cpusetctl("reconcile --move")

        placed = node.cpuset(job.id).cpus
        node.cpusetctl(f"hook end --node={SISTER} --run=1 {job.id}")
        assert (placed, node.cpusets()) == ("2", [job.id])
        cluster.finish(job)
        wait_for("its own end to free it", lambda: not node.cpusets())


@pytest.mark.parametrize(
    "client, wrapper, said",
    [
        ("qmgr", 'case $2 in *"event ="*) exit 1; esac; REAL "$@"', f"{STOCK} is still on"),
        ("qstat", 'REAL "$@" | sed "s/pbs_version = .*/pbs_version = 19.1.3/"', "upgrade to OpenPBS 20"),
    ],
    ids=["last-step", "old-server"],
)
def test_a_take_over_that_fails_leaves_the_stock_hook_on(cluster, guest, client, wrapper, said):
    cluster.qmgr("delete hook cpusetctl")
    enable_idle_stock_hook(cluster)
    real = f"{cluster.prefix}/bin"
    guest.run(f"rm -rf /run/clients; mkdir /run/clients; cd /run/clients; ln -s {real}/* .; rm {client}")
    script = f"#!/bin/sh\n{wrapper.replace('REAL', f'{real}/{client}')}\n"
    guest.write(f"/run/clients/{client}", script, mode=0o755)
    cluster.first.configure(pbs_bin="/run/clients")

    failure = cluster.first.cpusetctl("setup --take-over", check=False)

    guest.remove(f"{cluster.first.pbs_home}/cpusetctl-took-over")
    assert "enabled = true" in cluster.client(f"qmgr -c 'list hook {STOCK} enabled'").stdout
    assert failure.status != 0 and said in failure.stderr


def test_a_mom_with_a_home_and_a_pbs_conf_of_its_own_is_found(cluster, guest):
    node, other = cluster.sister, "/run/other.conf"
    usual = guest.read("/etc/pbs.conf", host=SISTER)
    guest.run("mkdir -p /var/spool/shared/mom_priv/jobs")
    guest.run(f"cp {node.pbs_home}/pbs_environment /var/spool/shared")
    moved = usual.replace("PBS_HOME=", "PBS_HOME=/var/spool/shared\nPBS_MOM_HOME=")
    try:
        guest.write("/etc/pbs.conf", moved, host=SISTER)
        assert faults(node) == []

        guest.write(other, moved, host=SISTER)
        guest.write("/etc/pbs.conf", "", host=SISTER)
        cluster.restart_mom_with_conf(node, other)
        job = cluster.start("tg037:ppn=1")
        # Only pbsnodes can have told the hook of the vnode's sharing.
        assert "default_shared" in node.cached_vnode()
        assert node.record(job.id)["mom"] == node.pbs_home
        cluster.wait_for_session(job)
        node.run(f"export PBS_CONF_FILE={other}; cpusetctl doctor && cpusetctl reconcile")

        node.run(f"chown {USER} {other}")
        refusal = node.run(f"PBS_CONF_FILE={other} cpusetctl reconcile", check=False)
        assert f"{other} is not root's alone" in refusal.stderr
    finally:
        node.run(f"chown root {other}", check=False)
        cluster.drain()
        guest.write("/etc/pbs.conf", usual, host=SISTER)
        cluster.restart_mom(node)
