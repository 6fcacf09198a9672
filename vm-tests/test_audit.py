"""`audit`, `usage`, `metrics` and `reconcile` on a live cluster."""

import shlex
import shutil
import subprocess

import pytest

from harness.cluster import MOM_CONFIG
from harness.guest import OTHER_USER, USER, wait_for
from harness.node import record_path
from harness.testbed import ANY_KIND, HIERARCHIES
from marks import REAL, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)


def move_out(guest, pid):
    root = "/sys/fs/cgroup/init.scope" if "systemd" in guest.machine.kind else guest.kind.root
    guest.write(f"{root}/cgroup.procs", str(pid))


@pytest.mark.guests(*HIERARCHIES)
def test_reconcile_repairs_each_thing_that_audit_finds(cluster, guest):
    node = cluster.first
    node.configure(mode="align")
    drifted, escaped, erased, torn = jobs = [cluster.start("tg036:ppn=2") for _ in range(4)]
    assert node.findings(user=USER) == []

    guest.write(f"{node.parent_cpuset}/{drifted.id}/cpuset.cpus", "1-2")
    runaway = int(escaped.run("setsid sleep 1000 >/dev/null 2>&1 & echo $!").stdout)
    move_out(guest, runaway)
    cluster.client(f"qalter -W comment=overwritten {erased.id}")
    guest.write(record_path(torn.id), '{"version":1,"us')
    node.leave_orphan("9999.tg036", "15", OTHER_USER)
    leftover = guest.spawn("exec sleep 1000", user=OTHER_USER)
    node.cpusetctl(f"attach 9999 {leftover}")
    broken = [
        ("mismatch", drifted.id),
        # An overlap is reported on the job whose id sorts later as text. Of "9" and "10", that is "9".
        ("overlap", max(drifted.id, escaped.id)),
        ("unpublished", erased.id),
        ("orphan", "9999.tg036"),
        ("escaped", escaped.id),
    ]
    assert node.cpusetctl("reconcile --dry-run", check=False).status == 1
    assert node.findings() == broken

    done = node.cpusetctl("reconcile --json").json()

    assert sorted(action["action"] for action in done["actions"]) == [
        "attach",
        "publish",
        "reap",
        "rebuild",
        "restore",
    ]
    assert node.findings() == done["findings"] == []
    assert node.cpusets() == node.records() == sorted(job.id for job in jobs)
    assert [node.cpuset(drifted.id).cpus, node.placement(runaway).cpus, torn.task_placement().cpus] == [
        "0-1",
        "2-3",
        "6-7",
    ]
    assert cluster.qstat(erased)["comment"].strip() == "cpuset tg036:4-5 memset tg036:0-1 | overwritten"
    assert leftover not in guest.processes()


def test_nothing_is_reaped_without_the_servers_word(cluster, guest):
    node = cluster.sister
    suspended = cluster.start("tg037:ppn=1")
    cluster.suspend(suspended)
    assert node.cpusetctl("reconcile").stdout == "Nothing to repair.\n"
    cluster.permit("none")
    node.cpusetctl("reconcile")
    assert node.cpusets() == [suspended.id]
    cluster.resume(suspended)

    node.leave_orphan("9999.tg036", "5", USER)
    real = f"{cluster.prefix}/bin"
    guest.run(f"mkdir /vm/broken; ln -s {real}/pbsnodes /vm/broken")
    node.configure(pbs_bin="/vm/broken", client_timeout=2)
    for qstat in "true", "echo '<Data></Data>'", "echo '<Data><Job>'", "exit 111", "exec sleep 1000":
        guest.write("/vm/broken/qstat", f"#!/bin/sh\n{qstat}\n", mode=0o755)
        assert node.cpusetctl("reconcile", check=False).status == 3, qstat
        assert len(node.cpusets()) == 2
    node.run("rm -r /vm/broken; cpusetctl destroy 9999")


@pytest.mark.parametrize("mom_keeps_a_cpuset", [False, True])
def test_a_job_is_no_finding_while_the_sites_epilogue_runs(bare_cluster, guest, mom_keeps_a_cpuset):
    cluster, node = bare_cluster, bare_cluster.first
    wait = "#!/bin/sh\n: >/tmp/in-epilogue\nwhile [ -e /tmp/in-epilogue ]; do sleep 0.3; done\n"
    guest.write(f"{node.mom_priv}/epilogue", wait, mode=0o755)
    cluster.setup()
    job = cluster.start("tg036:ppn=2")
    job.tell_to_exit()
    wait_for("the site's epilogue", lambda: guest.glob("/tmp/in-epilogue"))
    if mom_keeps_a_cpuset:
        guest.run(f"mkdir -p {node.parent_cpuset}/{job.id}")

    audit, report = node.cpusetctl("audit --json", check=False), node.cpusetctl("report").stdout
    repairs = node.cpusetctl("reconcile --json", check=False).json()["actions"]
    if mom_keeps_a_cpuset and not cluster.makes_cpusets:
        guest.run(f"rmdir {node.parent_cpuset}/{job.id}")
    guest.remove("/tmp/in-epilogue")

    assert (audit.status, audit.json()["findings"], repairs) == (0, [], [])
    assert f";{job.id.partition('.')[0]}://n;end;" in report
    cluster.wait(job)
    wait_for("the report to drop it", lambda: "://" not in node.cpusetctl("report").stdout)


def test_the_head_node_sees_every_nodes_kernel_and_what_users_hold(cluster, guest):
    job = cluster.start("tg036:ppn=2+tg037:ppn=3")
    guest.write(f"{cluster.sister.parent_cpuset}/{job.id}/cpuset.cpus", "8-10")

    def audited():
        for node in cluster.nodes:
            cluster.refresh(node)
        result = cluster.first.cpusetctl("audit --cluster --json", user=USER, check=False).json()
        return result if result["checked"] == 1 and result["unchecked"] == 0 else None

    found = wait_for("both nodes' reports", audited)["findings"]
    assert [(one["kind"], one["host"], one["server"], one["kernel"]) for one in found] == [
        ("mismatch", "tg037", "0-2", "8-10")
    ]
    row = cluster.first.cpusetctl("usage --json", user=USER).json()["rows"][0]
    assert [row[key] for key in ("name", "jobs", "requested", "granted", "held")] == [USER, 1, 5, 5, 5]

    cluster.sister.run("umask 077; cpusetctl metrics --output /vm/node.prom")
    metrics = guest.run("cat /vm/node.prom", user="user1").stdout
    assert (
        'cpusetctl_findings{kind="mismatch"} 1\n' in metrics
        and 'cpusetctl_held_cpus{numa="1"} 3\n' in metrics
    )
    if not shutil.which("promtool"):
        pytest.skip("all passed, but there is no promtool to check the metrics with")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)


def test_a_user_elsewhere_gets_the_kernels_word_on_jobs_that_dont_fit_into_gres(bare_cluster, guest):
    cluster, node = bare_cluster, bare_cluster.first
    # The site's own resource leaves room for only one job, which saves starting fifty.
    guest.write(f"{node.mom_priv}/config", MOM_CONFIG + "licences !seq -s: 1000 1191\n")
    cluster.setup()
    jobs = [cluster.run(job) for job in cluster.submit_array("tg036:ppn=1", 3)]
    guest.write(f"{node.parent_cpuset}/{jobs[2].id}/cpuset.cpus", "9")

    def audited():
        cluster.refresh(node)
        result = cluster.sister.cpusetctl("audit --cluster --json", user=USER, check=False).json()
        return result if result["checked"] == 3 else None

    found = wait_for("the node's report", audited)["findings"]
    assert [(one["kind"], one["job"]) for one in found] == [("mismatch", jobs[2].id)]
    status = cluster.pbsnodes(node)["status"]
    assert ";end" not in status and ":1191+cpusets:v1;" in status
    named = shlex.join(job.id for job in jobs)
    shown = cluster.sister.cpusetctl(f"show --json {named}", user=USER).json()["jobs"]
    assert [(job["source"], job["cpus"]) for job in shown] == [("kernel", cpu) for cpu in "019"]

    guest.run(f"echo '$varattr 60 /bin/true' >>{node.mom_priv}/config")
    assert "hides the site's own" in node.cpusetctl("doctor", check=False).stdout


@REAL
@WITHOUT_TORQUES_CGROUPS
def test_a_job_that_is_granted_less_than_it_asked_for_is_told_so(cluster, guest):
    job_id = cluster.client("echo true | qsub -l ncpus=4 -j oe -o ~/out", user="user1").stdout.strip()
    cluster.client(f"qrun -H tg036 {job_id}")

    lines = wait_for("the job's output", lambda: guest.read("/vm/home/user1/out")).splitlines()
    assert len(lines) == 1 and "asked for 4 CPUs, but was granted 1" in lines[0]
    assert lines[0].endswith("-l nodes=1:ppn=4")
