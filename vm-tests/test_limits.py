"""Memory limits under a mom."""

import re
from contextlib import closing

import pytest

from harness.guest import OTHER_USER, SISTER, wait_for
from harness.node import record_path
from harness.ssh import Sshd
from harness.testbed import BOTH_VERSIONS, HIERARCHIES, TORQUE_HAS_CGROUPS
from harness.work import OVERFILL
from marks import ALSO_UNDER_OPENPBS, OUR_LIMITS, REAL, SLOW, also_on_other_systems

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)


@pytest.fixture
def limited(cluster):
    for node in cluster.nodes:
        node.configure(limit_memory=True)
    return cluster


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
@also_on_other_systems
def test_a_job_over_its_limit_dies_alone_and_its_owner_is_told(limited, guest):
    neighbour = limited.start(*limited.asking_for("tg036:ppn=1", mem=100), user=OTHER_USER)
    job = limited.start(*limited.asking_for("tg036:ppn=1", mem=100))
    kept, mom = neighbour.use_memory(60), limited.first.mom_pid

    job.exit_after(f"echo filling; {OVERFILL}")
    limited.wait(job)

    [line] = wait_for("the line", lambda: job.notices())
    assert line.startswith(f"cpusetctl: job {job.id}: the kernel killed its process")
    told = "its own limit. Its limit there was 100mb, and its peak was 100mb."
    told += " Next time ask for more: -l "
    assert "on tg036" in line and told in line and line.removeprefix("cpusetctl") in guest.syslog()
    assert kept in guest.processes() and guest.read(f"/proc/{mom}/cmdline")
    neighbour.exit_after("echo fine")
    limited.wait(neighbour)
    assert neighbour.notices() == []

    flag = line.rpartition(": -l ")[2].split()[0]
    if guest.machine.openpbs:
        again = limited.start(flag.removeprefix("select="))
    else:
        again = limited.start("tg036:ppn=1", "-l", flag)
    assert limited.first.memory_limit(again.id) == 200 and again.run(OVERFILL).status == 0


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
@also_on_other_systems
def test_tasks_on_a_sister_and_logins_count_against_that_hosts_share(limited, guest):
    job = limited.start(*limited.asking_for("tg036:ppn=1+tg037:ppn=3", mem=100))
    assert [node.memory_limit(job.id) for node in limited.nodes] == [100, 100]

    def kills():
        return limited.sister.shown(job.id)["oom_kills"]

    job.pbsdsh(["/bin/sh", "-c", OVERFILL], SISTER, check=False)
    by_task = kills()
    with closing(Sshd(guest, SISTER)) as sshd:
        sshd.run(OVERFILL, check=False)

    assert 0 < by_task < kills() and limited.first.shown(job.id)["oom_kills"] == 0
    job.exit_after("echo over")
    limited.wait(job)
    told = "on tg037 for lack of memory: the job went over its own limit"
    wait_for("the sister's log", lambda: told in guest.syslog())
    if guest.machine.openpbs:
        wait_for("the sister's line", lambda: told in "".join(job.notices()))


@OUR_LIMITS
@pytest.mark.guests("v2")
def test_audit_does_not_call_the_default_a_request(cluster, guest):
    node = cluster.first
    node.configure(limit_memory=True, default_memory="100mb")
    job = cluster.start("tg036:ppn=1")

    guest.write(node.memory_limit_file(job.id), "300M")

    said = node.cpusetctl("audit", check=False).stdout
    assert "default_memory 100mb, kernel 300mb" in said and "request" not in said and "asked" not in said


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
@also_on_other_systems
def test_audit_finds_a_wrong_limit_and_reconcile_never_goes_below_what_is_used(limited, guest):
    node = limited.first
    job = limited.start(*limited.asking_for("tg036:ppn=1", mem=100))

    def raise_limit():
        if guest.kind.v1:
            guest.write(node.memory_limit_file(job.id).replace("memory.l", "memory.memsw.l"), "300M")
        guest.write(node.memory_limit_file(job.id), "300M")

    if guest.machine.openpbs:
        limited.wait_for_session(job)
    assert node.cpusetctl("audit --json").json()["checked"] == 1
    raise_limit()
    pids = [job.use_memory(60), job.use_memory(60)]

    assert "request 100mb, kernel 300mb" in node.cpusetctl("audit", user=job.user, check=False).stdout
    assert re.search(r"/p?m;end", node.cpusetctl("report").stdout)
    refused = node.cpusetctl("reconcile", check=False)
    assert refused.status == 1 and "already uses more than 100mb" in refused.stdout
    assert node.memory_limit(job.id) == 300 and set(pids) <= set(guest.processes())

    guest.run(f"kill {pids[0]}")
    wait_for("the memory to be free", lambda: node.shown(job.id)["memory_used"] < 70 << 20)
    node.cpusetctl("reconcile")
    assert node.memory_limit(job.id) == 100 and pids[1] in guest.processes()

    guest.remove(record_path(job.id))
    raise_limit()
    node.cpusetctl("reconcile")
    assert node.memory_limit(job.id) == 100
    if guest.kind.v1:
        guest.write("/sys/fs/cgroup/memory/cgroup.procs", str(pids[1]))
        assert f"attach: pids {pids[1]}" in node.cpusetctl("reconcile").stdout
        assert f":memory:/torque/{job.id}" in guest.read(f"/proc/{pids[1]}/cgroup")


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
def test_a_job_from_before_the_setting_runs_on_without_a_limit(cluster, guest):
    job = cluster.start(*cluster.asking_for("tg036:ppn=1", mem=100))
    cluster.first.configure(limit_memory=True, default_memory="share", reserved_memory="200mb")
    later = cluster.start("tg036:ppn=1")
    cluster.suspend(job)
    cluster.resume(job)

    assert cluster.first.cpusetctl("reconcile --move").stdout == "Nothing to repair.\n"
    assert job.task(f"{OVERFILL}; echo $?") == "0\n"
    assert [bool(cluster.first.shown(each.id)["memory_limit"]) for each in (job, later)] == [False, True]


@OUR_LIMITS
@pytest.mark.guests("v2")
def test_a_sister_that_may_not_read_the_job_works_out_its_share_or_says_why_not(limited, guest):
    limited.permit("none")
    job = limited.start("tg036:ppn=1+tg037:ppn=3", "-l", "mem=200mb")
    assert [node.memory_limit(job.id) for node in limited.nodes] == [100, 100]
    assert "query_other_jobs" in limited.sister.checks()["permission"]["cure"]

    # The sister's three slots could be one of these three chunks, or two, so its share is unknown.
    hidden = f"{limited.sister.mom_priv}/prologue.parallel {job.id} user1 user1 name"
    refusal = limited.sister.run(f"{hidden} nodes=1:ppn=1+1:ppn=2+1:ppn=3,mem=300mb", check=False)
    assert refusal.status == 2 and "query_other_jobs = true" in refusal.stderr
    assert limited.sister.cpusets() == limited.sister.records() == []


@pytest.mark.guests(*HIERARCHIES)
def test_doctor_names_the_moms_own_limits(limited, guest):
    node = limited.first
    assert "without $ignmem and $ignvmem" in node.checks()["mom's limits"]["detail"]
    guest.run(f"sed -i '1i $ignmem true\\n$ignvmem true' {node.mom_priv}/config")
    assert node.checks()["mom's limits"]["status"] == "skipped"
    limited.restart_mom(node)
    assert node.checks()["mom's limits"]["status"] == "ok"


@SLOW
@OUR_LIMITS
@ALSO_UNDER_OPENPBS
def test_a_full_host_is_told_with_limits_off(cluster, guest):
    job = cluster.start("tg036:ppn=1")

    job.exit_after(f"echo filling; {OVERFILL.replace('60M', '1100M')}")
    wait_for("the kill", lambda: cluster.state(job) == "C", limit=300)

    assert "the host was full. It asked for no memory" in wait_for("the line", lambda: job.notices())[0]


@REAL
@OUR_LIMITS
def test_each_of_torques_spellings_gives_its_limit(limited, guest):
    node = limited.first
    for request, expected in [("pmem=100mb", 200), ("pvmem=150mb", 300), ("mem=120mb,vmem=400mb", 120)]:
        assert node.memory_limit(limited.start("tg036:ppn=2", "-l", request).id) == expected, request
    qsub = "echo sleep 1000 | qsub -L tasks=2:lprocs=1:memory=70mb -j oe -o /dev/null"
    job_id = limited.client(qsub, user="user1").stdout.strip()
    limited.client(f"qrun -H tg036:ppn=2 {job_id}")
    wait_for("the job", lambda: job_id in node.tickets())
    limit = node.memory_limit(job_id)
    limited.client(f"qdel {job_id}")
    assert limit == 140


@REAL
@OUR_LIMITS
def test_a_limit_follows_a_request_that_an_operator_has_raised(limited):
    node, job = limited.first, limited.start("tg036:ppn=1", "-l", "mem=100mb")
    # pbs_server makes the change, and never answers, with cpusetctl or without.
    limited.client(f"timeout 5 qalter -l mem=1300mb {job.id}", check=False)
    wait_for("the change", lambda: "mem = 1300mb" in limited.client(f"qstat -f {job.id}").stdout)

    assert "limit: memory 1300mb" in node.cpusetctl("reconcile").stdout
    assert (node.memory_limit(job.id), node.cpuset(job.id).mems) == (1300, "0-1")


@pytest.mark.guests("v1")
@pytest.mark.skipif(not TORQUE_HAS_CGROUPS, reason="needs a TORQUE_PREFIX that is built with cgroups")
def test_torques_own_limits_are_left_to_it_and_its_kills_are_told(cluster, guest):
    node = cluster.first
    node.configure(limit_memory=True, default_memory="50mb")
    unlimited, job = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=1", "-l", "mem=100mb")

    assert [node.memory_limit(each.id) for each in (unlimited, job)] == [None, 100]
    assert "left to Torque's own cgroups" in node.checks()["memory limits"]["detail"]
    assert "left to Torque's own cgroups" in guest.syslog()
    job.exit_after(f"echo filling; {OVERFILL}")
    cluster.wait(job)
    assert "its own limit" in job.notices()[0]
