"""GPUs under OpenPBS, where cpusetctl picks them, and taking over from the stock hook."""

import json

import pytest

from harness.gpus import OPENABLE
from harness.guest import USER, wait_for
from harness.openpbs import STOCK
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def test_a_suspended_job_keeps_its_gpus_and_a_sisters_are_shown_without_any_on_the_first(gpu_cluster, guest):
    gpu_cluster.first.configure()
    job = gpu_cluster.start("tg036:ppn=1+tg037:ppn=1:ngpus=2")
    wait_for("qstat", lambda: "0-1" in gpu_cluster.qstat(job).get("resources_used.gpuset", ""))
    gpu_cluster.suspend(job)

    assert not gpu_cluster.try_run(gpu_cluster.submit("tg037:ppn=1:ngpus=2"))
    assert "since suspended jobs keep theirs" in guest.syslog()
    assert gpu_cluster.start("tg037:ppn=1:ngpus=1").run(OPENABLE).stdout.split() == ["2", "255"]
    gpu_cluster.resume(job)
    assert job.task(OPENABLE, "tg037").split() == ["0", "1", "255"]


def test_doctor_gives_the_lines_that_make_the_servers_figures_fit(gpu_cluster):
    node = gpu_cluster.sister
    node.configure(hide_gpus=True, reserved_memory="500mb")
    listed = gpu_cluster.client("qmgr -c 'list node tg037 resources_available.mem'").stdout
    memory = f"set node tg037 resources_available.mem={listed.partition('.mem = ')[2].split()[0]}"
    gpu_cluster.change("set node tg037 resources_available.ngpus=8", undo=memory)
    found = node.checks()
    assert [found[name]["status"] for name in ("mem", "GPUs")] == ["fault"] * 2

    for name in "mem", "GPUs":
        gpu_cluster.client(found[name]["cure"].removeprefix("load the GPUs' driver, or "))

    assert [node.checks()[name]["status"] for name in ("mem", "GPUs")] == ["ok"] * 2


@pytest.mark.guests("v1", cores=1, openpbs=True)
def test_setup_makes_an_ngpus_that_jobs_use_up_and_doctor_finds_one_that_they_dont(cluster, driver):
    node = cluster.first
    cluster.configure(hide_gpus=True)
    assert "create resource ngpus" in node.faults()["GPUs"]
    assert "create resource ngpus type=long,flag=nh" in node.cpusetctl("setup").stdout
    cluster.qmgr("set resource ngpus flag=hm")

    cluster.client(node.faults()["GPUs"])

    assert "GPUs" not in node.faults()


@pytest.mark.guests("v1", cores=2, openpbs=True)
def test_the_stock_hooks_jobs_run_on_after_a_takeover_and_undo_brings_it_back(cluster, guest):
    def stock_cgroups(job):
        return guest.glob(f"/sys/fs/cgroup/*/pbs_jobs.service/jobid/{job.id}")

    node = cluster.first
    cluster.reusable = False
    cluster.qmgr("delete hook cpusetctl")
    cluster.configure_stock_hook(cpuset=True)
    cluster.qmgr(f"set hook {STOCK} enabled=true")
    cluster.wait_for_hook(STOCK)
    old, brief = cluster.start("tg036:ppn=2:mem=200mb"), cluster.start("tg036:ppn=1:mem=100mb")
    assert len(stock_cgroups(old)) >= 3
    cluster.wait_for_session(brief)
    audit, shown = node.cpusetctl("audit --json", check=False).json(), node.shown(old.id)
    assert (audit["findings"], audit["unchecked"], node.picture().count(".")) == ([], 2, 1)
    assert (shown["cpus"], shown["memory_limit"]) == (old.placement().cpus, 200 << 20)

    # With another parent than the printed one, the old jobs stay where they are and new ones go there.
    settings = node.cpusetctl("setup").stdout.replace('"pbs_jobs.service/jobid"', '"torque"')
    guest.write("/etc/cpusetctl.toml", settings)
    assert f"set hook {STOCK} enabled = false" in node.cpusetctl("setup --take-over").stdout
    for hook in STOCK, "cpusetctl":
        cluster.wait_for_hook(hook)

    new = cluster.start("tg036:ppn=1")
    held = [job.placement().cpus for job in (old, brief, new)]
    assert sorted(held) in (["0-1", "2", "3"], ["0", "1", "2-3"]) and node.memory_limit(new.id) == 256, held
    assert "pbs_jobs.service" in old.task("grep :memory: /proc/self/cgroup")
    assert old.task_placement() == old.placement()
    wait_for("qstat", lambda: json.dumps(held[0]) in cluster.qstat(old).get("resources_used.cpuset", ""))
    findings = node.cpusetctl("audit --json", check=False).json()["findings"]
    assert {finding["kind"] for finding in findings} <= {"unpublished"}
    assert node.shown(old.id)["memory_limit"] == 200 << 20
    for job in old, brief, new:
        cluster.finish(job)
    wait_for("the cgroups to go", lambda: not stock_cgroups(old) + stock_cgroups(brief))
    assert node.history(f"--job {old.id}")[0]["memory_limit"] == 200 << 20
    logged = node.total(old.id, f"{node.pbs_home}/server_priv/accounting/*")
    assert node.total(old.id)["walltime"] == pytest.approx(logged["walltime"], abs=1)

    node.cpusetctl("setup --undo", check=False)
    cluster.wait_for_hook(STOCK)
    again = cluster.start("tg036:ppn=1:mem=100mb")
    assert stock_cgroups(again) and node.records() == []


@pytest.mark.parametrize("interactive", [False, True], ids=["batch", "interactive"])
def test_tasks_get_their_variables_and_the_moms_log_gets_nothing_of_the_users(
    gpu_cluster, guest, interactive
):
    guest.write(f"/vm/home/{USER}/.profile", "export LOGIN_SHELL=$0\n")
    chunks = "tg036:ppn=1:ngpus=2+tg037:ppn=1:ngpus=2"
    job = gpu_cluster.start(chunks, "-v", "TOKEN=hunter2", interactive=interactive)

    tell = "echo $CUDA_VISIBLE_DEVICES $TOKEN"
    assert job.run(f"{tell} $LOGIN_SHELL").stdout == "0,1 hunter2 -bash\n"
    for node in gpu_cluster.nodes:
        assert job.task(f"{tell} argument7", node.name) == "0,1 hunter2 argument7\n"
        assert node.run(f"grep -rlE 'hunter2|argument7' {node.pbs_home}/mom_logs", check=False).stdout == ""
    gpu_cluster.finish(job)
