"""What OpenPBS records of a job's use, with and without the setting `accounting`."""

import re
import time

import pytest

from harness.by_hand import touch
from harness.disk import ext4
from harness.guest import wait_for
from harness.work import MEGABYTES, OVERFILL, SECONDS, run_known_work
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def set_accounting(cluster, is_on, **settings):
    for node in cluster.nodes:
        node.configure(accounting=is_on, **settings)
    cluster.first.cpusetctl("setup")
    cluster.wait_for_hook("cpusetctl")
    has_event = "epilogue" in cluster.client("qmgr -c 'list hook cpusetctl'").stdout
    assert has_event == (is_on or settings.get("history", True))


@pytest.fixture
def accounted(cluster):
    yield cluster
    cluster.drain()
    cluster.guest.remove(f"{cluster.first.mom_priv}/epilogue")
    set_accounting(cluster, False)


def test_known_work_on_two_hosts_is_in_qstat_the_accounting_log_and_the_history(accounted):
    set_accounting(accounted, True)
    job = run_known_work(accounted)

    used = accounted.qstat(job)
    log = f"--job {job.id} /var/spool/pbs/server_priv/accounting/*"
    [logged] = accounted.first.cpusetctl(f"history --json {log}").json()["jobs"]
    runs = [node.history()[0] for node in accounted.nodes]

    print(used, logged, runs)
    _, minutes, seconds = map(int, used["resources_used.cput"].split(":"))
    seconds += 60 * minutes
    mem, vmem = (int(used[f"resources_used.{name}"].removesuffix("kb")) for name in ("mem", "vmem"))
    assert (logged["cpu_seconds"], logged["memory_peak"], logged["cpu_count"]) == (seconds, mem << 10, 4)
    for figure in seconds, sum(run["cpu_seconds"] for run in runs):
        assert figure == pytest.approx(SECONDS, rel=0.05)
    for figure in mem >> 10, vmem >> 10, sum(run["memory_peak"] for run in runs) >> 20:
        assert MEGABYTES <= figure < MEGABYTES + 40


def test_qstat_has_no_less_than_the_job_held_and_its_file_cache_does_not_get_it_killed(accounted, guest):
    def megabytes():
        return int(accounted.qstat(job).get("resources_used.mem", "0kb").removesuffix("kb")) >> 10

    polls = "$enforce mem\n$min_check_poll 1\n$max_check_poll 2\n"
    with accounted.mom_config(polls), ext4(guest, "/vm/disk") as disk:
        set_accounting(accounted, True)
        guest.run(f"truncate -s 400M {disk}/input")
        job = accounted.start("tg036:ppn=1:mem=250mb")
        job.run(f"({touch(150)}); dd if={disk}/input of=/dev/null bs=1M")

        accounted.run_periodic_hook()
        wait_for("the hook's figure", lambda: megabytes() == 250)
        time.sleep(5)
        accounted.finish(job)

    assert megabytes() >= 400 and accounted.qstat(job)["Exit_status"] == "0"


def test_the_sites_epilogue_runs_once_with_the_same_arguments_and_a_rerun_survives(accounted, guest):
    script = '#!/bin/sh\nfor each; do echo "<$each>"; done; echo "<$(id -u) $PWD>"\n'
    guest.write(f"{accounted.first.mom_priv}/epilogue", script, mode=0o755)
    seen = []
    for is_on in False, True:
        set_accounting(accounted, is_on)
        job = accounted.start("tg036:ppn=1+tg037:ppn=1", "-A", "a b")
        accounted.finish(job, 7)
        words = re.findall("<(.*)>", wait_for("the output", job.output).replace(job.id, "ID"))
        assert words[4].isdigit() and "ncpus=2" in words[5] and "cput=" in words[6], words
        seen.append(words[:4] + words[7:])

    assert seen[0] == seen[1] and len(seen[0]) == 8
    job = accounted.start("tg036:ppn=1")
    accounted.requeue(job)
    accounted.finish(accounted.run(job))


def test_a_job_is_no_finding_and_holds_no_cpus_while_the_sites_epilogue_runs(accounted, guest):
    node = accounted.first
    wait = "#!/bin/sh\n: >/tmp/in-epilogue\nwhile [ -e /tmp/in-epilogue ]; do sleep 0.3; done\n"
    guest.write(f"{node.mom_priv}/epilogue", wait, mode=0o755)
    job = accounted.start("tg036:ppn=2")
    accounted.wait_until_shown(job, {node.name: ("0-1", "0-1")})
    job.tell_to_exit()
    wait_for("the site's epilogue", lambda: guest.glob("/tmp/in-epilogue"))

    try:
        audit, shown = (node.cpusetctl(f"{it} --json", check=False).json() for it in ("audit", "show"))
        repairs = node.cpusetctl("reconcile --move --json", check=False).json()["actions"]
        report = node.cpusetctl(f"hook periodic --node={node.name} {job.id}").stdout
        state = accounted.state(job)
    finally:
        guest.remove("/tmp/in-epilogue")

    assert (state, audit["findings"], repairs) == ("R", [], [])
    assert (shown["jobs"], shown["free_cpus"]) == ([], "0-3")
    assert f";{job.id.partition('.')[0]}://n;" in report
    accounted.wait(job)


def test_with_accounting_the_summary_and_a_kill_reach_the_owner_once(accounted):
    set_accounting(accounted, True, job_summary=True, limit_memory=True)
    job = accounted.start("tg036:ppn=1:mem=100mb")

    job.exit_after(f"echo filling; {OVERFILL}")
    accounted.wait(job)

    lines = [line for line in job.notices() if "waited:" not in line]
    assert len(lines) == 5 and "a limit of 100mb" in lines[2] and "its own limit" in lines[4]


def test_without_accounting_qstat_keeps_the_sum_that_the_accounting_log_has(cluster):
    job = cluster.start("tg036:ppn=1+tg037:ppn=1")
    job.pbsdsh(["/bin/true"], "tg037")
    job.exit_after("/vm/work 60 12")
    cluster.wait(job)

    log = f"--job {job.id} /var/spool/pbs/server_priv/accounting/*"
    [logged] = cluster.first.cpusetctl(f"history --json {log}").json()["jobs"]
    assert cluster.qstat(job)["resources_used.cput"] == f"00:00:{logged['cpu_seconds']:02.0f}" != "00:00:00"
    assert cluster.qstat(job)["resources_used.walltime"] != "00:00:00"
