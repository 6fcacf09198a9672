"""PBS without cpusetctl. Passing under both keeps the stand-in true to Torque."""

import pytest

from harness.cluster import MOM_CONFIG
from harness.guest import OTHER_USER, SISTER, USER, wait_for

pytestmark = pytest.mark.guests("v2")

RECORDER = """#!/bin/sh
read -r _ _ _ grandparent _ </proc/$PPID/stat
test -e "${%d%%.SC}.JB" && file=yes || file=no
echo "$# $1 $PPID $grandparent $file" >/vm/home/user1/${0##*/}
"""


@pytest.mark.guests("v1", "v2")
def test_hooks_have_the_parents_and_arguments_that_cpusetctl_relies_on(bare_cluster, guest):
    first, sister = bare_cluster.nodes
    for node, suffix in (first, ""), (sister, ".parallel"):
        guest.write(f"{node.mom_priv}/prologue{suffix}", RECORDER % 8, mode=0o755)
        guest.write(f"{node.mom_priv}/epilogue{suffix}", RECORDER % 11, mode=0o755)
    job = bare_cluster.start("tg036:ppn=2+tg037:ppn=2")
    shell = job.run("echo $PPID").stdout.strip()
    bare_cluster.finish(job)

    def seen(hook):
        return wait_for(hook, lambda: guest.read(f"/vm/home/user1/{hook}")).split()

    assert seen("prologue") == ["8", job.id, shell, str(first.mom_pid), "yes"]
    assert seen("prologue.parallel") == ["8", job.id, str(sister.mom_pid), "1", "no"]
    assert seen("epilogue.parallel") == ["11", job.id, str(sister.mom_pid), "1", "yes"]
    assert seen("epilogue")[3:] == [str(first.mom_pid), "yes"]


@pytest.mark.parametrize("ending, state", [("exit 1", "C"), ("exit 2", "Q"), ("kill -KILL $$", "R")])
def test_the_end_of_the_prologue_decides_the_fate_of_the_job(bare_cluster, guest, ending, state):
    guest.write(f"{bare_cluster.first.mom_priv}/prologue", f"#!/bin/sh\n{ending}\n", mode=0o755)
    job = bare_cluster.submit("tg036:ppn=1")
    assert bare_cluster.try_run(job) == (state == "R")
    assert bare_cluster.state(job) == state


def test_clients_answer_by_permission_and_fail_with_their_own_statuses(bare_cluster):
    job = bare_cluster.start("tg037:ppn=2")

    def status(command, user="root"):
        return bare_cluster.client(command, user=user, host=SISTER, check=False).status

    qstat, qalter = f"qstat -x {job.id}", f"qalter -W comment=text {job.id}"
    for permission, expected in ("none", [159, 159]), ("query", [0, 159]), ("operator", [0, 0]):
        bare_cluster.permit(permission)
        assert [status(qstat), status(qalter), status("pbsnodes -x tg037")] == [*expected, 0], permission
    assert bare_cluster.qstat(job)["comment"] == "text"
    assert bare_cluster.pbsnodes(bare_cluster.sister)["jobs"] == f"0-1/{job.id}"
    assert status(qstat, OTHER_USER) == 159
    assert bare_cluster.client(qalter, user=USER, check=False).status == 155
    assert status("qstat -x 99999.tg036") == 153
    assert status("pbsnodes -x nosuch") == 1
    bare_cluster.stop_server()
    assert status(qstat) == 111


def test_a_command_in_the_moms_config_answers_momctl_and_shows_in_pbsnodes(bare_cluster, guest):
    sister = bare_cluster.sister
    guest.write(f"{sister.mom_priv}/config", MOM_CONFIG + "cpusets !echo a:0-1/0\n")
    bare_cluster.reload_mom(sister)
    answer = bare_cluster.client("momctl -h tg037 -p 30003 -q cpusets")
    assert answer.stdout == "       tg037:      cpusets = 'cpusets=a:0-1/0'\n"
    bare_cluster.refresh(sister)
    wait_for(
        "the line in pbsnodes", lambda: "gres=cpusets:a:0-1/0," in bare_cluster.pbsnodes(sister)["status"]
    )


def test_a_plain_sighup_empties_the_copy_command_and_the_job_file_has_no_comment(bare_cluster, guest):
    node = bare_cluster.first
    job = bare_cluster.submit("tg036:ppn=1+tg037:ppn=1")
    bare_cluster.client(f"qalter -W comment=remark {job.id}")
    bare_cluster.run(job)
    assert "remark" not in guest.run(f"cat {node.mom_priv}/jobs/*.JB").stdout
    bare_cluster.finish(job)

    assert bare_cluster.momctl(node, "rcpcmd") == "rcpcmd=/usr/bin/scp -rpB"
    guest.run(f"kill -HUP {node.mom_pid}")
    wait_for("the reset", lambda: bare_cluster.momctl(node, "rcpcmd").strip() == "rcpcmd=")
