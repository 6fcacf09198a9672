"""A storm of events of every kind, and that its checks can fail."""

import os
from contextlib import closing

import pytest

from harness.gpus import nvidia_gpus
from harness.node import record_path
from harness.paths import CHECKOUT
from harness.storm import Storm
from harness.storm_server import HOME, StormJob
from harness.testbed import BOTH_VERSIONS

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)

FIRST_RELEASE = CHECKOUT / "target/first-release/target/package"
EVENTS = "start task rerun suspend resume end step_clock outgrow_limit lose_state break_clients replug_cpu"
EVENTS += " check_health observe bind_rank fork_too_much"


@pytest.fixture
def storm(node, guest):
    with nvidia_gpus(guest), closing(Storm(node, seed=int(os.environ.get("STORM_SEED", "1")))) as storm:
        yield storm


def test_a_storm_keeps_the_promises_after_every_step_and_leaks_nothing(storm, guest):
    steps = int(os.environ.get("STORM_STEPS", "50"))
    can_upgrade = bool(guest.glob(f"{FIRST_RELEASE}/usr/bin/cpusetctl"))
    if can_upgrade:
        storm.run_earlier_release(FIRST_RELEASE, steps // 10)
        steps -= steps // 10

    storm.run(steps)
    storm.finish()

    print(dict(storm.counts))
    assert [event for event in EVENTS.split() if not storm.counts[event]] == []
    if not can_upgrade:
        pytest.skip("the rest passed, but the upgrade needs `make first-release` where guests can see it")


def test_the_storm_finds_each_promise_that_is_broken_on_purpose(storm, node, guest):
    one, other = StormJob("1.tg036", {0, 1}, 40), StormJob("2.tg036", {2}, 40)
    storm.place(one)
    storm.task()
    storm.place(other)
    [task], cpuset = one.tasks, f"{node.parent_cpuset}/{one.id}"
    comment, record = f"{HOME}/comments/{one.id}", record_path(one.id)
    move = f"echo {task} >{node.parent_cpuset}"

    for promise, (harm, cure) in enumerate(
        [
            (f"cp {comment} /tmp/kept; echo cpuset tg036:9 >{comment}", f"cp /tmp/kept {comment}"),
            (f"echo 0-15 >{cpuset}/cpuset.cpus", "cpusetctl reconcile"),
            (f"{move}/{other.id}/cgroup.procs", f"cpusetctl attach {one.id} {task}"),
            (f'cp {record} /tmp/kept; sed -i \'s/"mems":"/&9,/\' {record}', f"cp /tmp/kept {record}"),
            (f"mkdir {node.parent_cpuset}/3.tg036", f"rmdir {node.parent_cpuset}/3.tg036"),
            (f"kill -KILL {task}; sleep 0.5", "true"),
        ],
        1,
    ):
        assert storm.promises.broken() == []
        guest.run(harm)
        assert any(each.startswith(f"promise {promise}:") for each in storm.promises.broken()), harm
        guest.run(cure)
    storm.finish()
