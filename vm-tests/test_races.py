"""Calls that race, are killed or are refused by the kernel. The next one always ends in the right state."""

import random
import re

import pytest

from harness.gpus import nvidia_gpus
from harness.guest import USER
from harness.node import STORE
from harness.strace import changing_calls
from harness.testbed import BOTH_VERSIONS

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)

JOB = "7.tg036"
CREATE = f"cpusetctl create {JOB} --exec-host tg036/6-9 --user {USER} --mem 64mb --gpus 1"
DESTROY = f"cpusetctl destroy {JOB}"


@pytest.fixture
def all_on(node, guest):
    node.configure(limit_memory=True, hide_gpus=True)
    with nvidia_gpus(guest):
        yield


def test_sixteen_starts_at_once_with_some_killed_hold_sixteen_cpus(node):
    seeded = random.Random(1)
    calls = []
    for slot in range(16):
        create = (
            f"cpusetctl create {slot}.tg036 --exec-host tg036/{slot} --user {USER} --mode align --no-publish"
        )
        killed = f"timeout -s KILL {seeded.uniform(0.01, 1):.2f} {create}; " if slot % 2 else ""
        calls.append(f"({killed}{create}) &")

    node.run(" ".join(calls) + " wait")

    assert sorted(int(node.cpuset(job).cpus) for job in node.cpusets()) == list(range(16))
    node.run("for slot in $(seq 0 15); do cpusetctl destroy $slot & done; wait")


def has_met_its_fault(guest):
    return bool(re.search("INJECTED|killed by SIGKILL", guest.read("/tmp/trace")))


def leftovers(node):
    return node.cpusets() + node.other_cgroups() + node.files_of_jobs()


@pytest.mark.parametrize("fault", ["signal=KILL", "error=EIO"])
def test_create_is_whole_or_nothing_at_every_system_call(node, guest, all_on, fault):
    def cool_down():
        guest.run(f"{DESTROY} && busybox rmdir {node.parent_cpuset}")
        guest.remove(STORE)

    guest.run(CREATE)
    cool_down()
    calls = changing_calls(guest, CREATE)
    assert len(calls) > 15
    for index, call in enumerate(calls):
        cool_down()
        # With --seccomp-bpf, strace doesn't stop at other calls and is faster, but it can't inject a signal.
        quickly = "-f --seccomp-bpf" if fault == "error=EIO" else ""
        result = guest.run(f"strace {quickly} -o /tmp/trace {call}:{fault} {CREATE}", check=False)
        assert has_met_its_fault(guest), (call, result)
        is_ready = bool(node.tickets())

        assert not is_ready or (node.cpuset(JOB), node.memory_limit(JOB)) == (("6-9", "0-1"), 64), call
        if fault == "signal=KILL":
            assert result.status != 0, call
        elif result.status != 0:
            # Only printing the result comes after the job is ready.
            assert result.status == 3 and (leftovers(node) == [] or index == len(calls) - 1), call
        if index % 2:
            guest.run(DESTROY)
            assert leftovers(node) == [], call
        guest.run(CREATE)
        assert (node.cpuset(JOB), node.records()) == (("6-9", "0-1"), [JOB]), call
    guest.run(DESTROY)


@pytest.mark.guests("v2")
def test_a_signal_that_interrupts_the_loading_of_the_gpu_rule_costs_no_start(node, guest, all_on):
    guest.run(f"strace -o /tmp/trace -e trace=bpf {CREATE} && {DESTROY}")
    number = re.findall(r"bpf\((\w+)", guest.read("/tmp/trace")).index("BPF_PROG_LOAD") + 1

    guest.run(f"strace -o /tmp/trace -e trace=bpf -e inject=bpf:error=EAGAIN:when={number} {CREATE}")

    assert has_met_its_fault(guest) and node.records() == [JOB]
    guest.run(DESTROY)


@pytest.mark.parametrize("fault", ["signal=KILL", "error=EIO"])
def test_destroy_can_be_run_again_after_any_system_call(node, guest, all_on, fault):
    def start():
        pid = guest.spawn("exec sleep 1000", user=USER)
        guest.run(f"{CREATE} && mkdir {node.parent_cpuset}/{JOB}/nested && cpusetctl attach {JOB} {pid}")

    start()
    calls = changing_calls(guest, DESTROY)
    reached = failures = 0
    for call in calls:
        guest.remove("/var/log/cpusetctl")
        start()
        result = guest.run(f"strace -o /tmp/trace {call}:{fault} {DESTROY}", check=False)
        reached += has_met_its_fault(guest)
        failures += result.status != 0
        assert result.status != 0 or leftovers(node) == [], call
        guest.run(DESTROY)
        assert (leftovers(node), guest.processes()) == ([], {}), call
        # A child process writes the history's line, so the line is there even if `destroy` was killed.
        assert len(node.history()) == 1, call
    # The number of rounds of killing varies, so a few of the calls may never come. Some faults also leave
    # `destroy` successful, such as a failure to mark the record as ending.
    assert reached > len(calls) / 2 and failures > reached / 2
