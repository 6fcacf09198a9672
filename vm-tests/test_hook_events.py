"""OpenPBS's events, sent as its hook sends them, on a node without OpenPBS."""

import pytest

from harness.guest import FIRST, OTHER_USER, USER
from harness.testbed import ANY_KIND
from test_by_hand import sleeper

pytestmark = pytest.mark.guests(*ANY_KIND)


def event(node, name, job, *flags, ncpus=8, run=1, check=True):
    facts = f"--node={FIRST} --user={USER} --exec-vnode='({FIRST}:ncpus={ncpus})' --run={run}"
    return node.cpusetctl(f"hook {name} {facts} {' '.join(flags)} {job}", check=check)


def test_a_job_is_placed_suspended_resumed_and_ended(node, guest):
    node.configure(pbs_bin="/vm/none")
    answer = event(node, "begin", "1.s", run=2).stdout
    assert answer == '1.s cpuset {"tg036":"0-7"}\n1.s memset {"tg036":"0"}\n'
    task, others = sleeper(guest), guest.spawn("exec sleep 1000", user=OTHER_USER)
    event(node, "launch", "1.s", f"--pid={task}")
    assert "not its user's" in event(node, "attach", "1.s", f"--pid={others}", check=False).stderr
    guest.run(f"kill {others}")
    assert node.placement(task) == ("0-7", "0")

    event(node, "suspend", "1.s")
    assert '"0-7"' in event(node, "begin", "2.s").stdout
    assert '"8-15"' in event(node, "resume", "1.s", run=2).stdout
    assert node.placement(task).cpus == "8-15"
    assert "only 0 of tg036's 16 are free" in event(node, "begin", "3.s", ncpus=1, check=False).stderr
    assert '1.s cpuset {"tg036":"8-15"}' in node.cpusetctl(f"hook periodic --node={FIRST} 1.s 2.s").stdout

    event(node, "end", "1.s", run=1)
    assert task in guest.processes()
    event(node, "end", "1.s", run=2)
    event(node, "abort", "2.s")
    assert (node.cpusets(), guest.processes()) == ([], {})
