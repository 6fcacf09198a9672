"""`cpusetctl hook`, called directly on a node without OpenPBS. test_python_hook.py adds the real hook."""

import pytest

from harness.by_hand import sleeper
from harness.guest import FIRST, OTHER_USER, USER
from harness.testbed import ANY_KIND

pytestmark = pytest.mark.guests(*ANY_KIND)


def event(node, name, job, *flags, ncpus=8, run=1, check=True):
    facts = f"--node={FIRST} --user={USER} --exec-vnode='({FIRST}:ncpus={ncpus})' --run={run}"
    return node.cpusetctl(f"hook {name} {facts} {' '.join(flags)} {job}", check=check)


def test_a_job_is_placed_suspended_resumed_and_ended(node, guest):
    node.configure(pbs_bin="/vm/none")
    answer = event(node, "begin", "1.s", run=2).stdout
    assert answer == '1.s cpuset {"tg036":"0-7"}\n1.s memset {"tg036":"0-1"}\n'
    task, others = sleeper(guest), guest.spawn("exec sleep 1000", user=OTHER_USER)
    event(node, "launch", "1.s", f"--pid={task}")
    assert "not its user's" in event(node, "attach", "1.s", f"--pid={others}", check=False).stderr
    guest.run(f"kill {others}")
    assert node.placement(task) == ("0-7", "0-1")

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


def test_a_job_of_100000_chunks_starts(node, guest):
    node.configure(pbs_bin="/vm/none", limit_memory=True)
    exec_vnode = "+".join([f"({FIRST}:ncpus=2:mem=100mb)", *[f"({FIRST}:ncpus=0:mem=4kb)"] * 100_000])
    select = "+".join(["1:ncpus=2:mem=100mb", *["1:ncpus=0:mem=4kb"] * 100_000])
    guest.write("/tmp/chunks", "\0".join([exec_vnode, select, "+".join([FIRST] * 100_001)]))
    hook = f"CPUSETCTL_CHUNKS_ON_STDIN=1 cpusetctl hook {{}} --node={FIRST} --user={USER} 1.s </tmp/chunks"

    node.run(hook.format("begin"))

    assert (node.cpuset("1.s").cpus, node.memory_limit("1.s")) == ("0-1", 490)
    event(node, "end", "1.s")


def test_the_settings_that_are_kept_are_those_that_were_checked(node, guest):
    # Each reader of this pipe gets the next text, as if an admin were editing the file.
    guest.run("mkfifo /run/edited.toml")
    valid = 'pbs_bin = "/vm/none"\n'
    editor = guest.spawn(f"printf '{valid}' >/run/edited.toml; sleep 1; echo 'mode =' >/run/edited.toml")

    event(node, "begin", "1.s", "--config /run/edited.toml")

    guest.run(f"kill {editor}; rm /run/edited.toml", check=False)
    assert guest.read("/run/cpusetctl/settings.toml") == valid
    event(node, "end", "1.s")


def test_the_hook_of_1_0_1_gets_no_socket_variables_since_the_mom_would_log_the_environment(node, guest):
    node.configure(pbs_bin="/vm/none")
    for job in "1.s", "2.s":
        event(node, "begin", job)
    launch = f"cpusetctl hook launch --node={FIRST} --pid={sleeper(guest)} 2.s"

    assert "env " not in node.run(launch).stdout
    assert "env TMUX_TMPDIR" in node.run(f"CPUSETCTL_HOOK_HIDES_ENVIRONMENT=1 {launch}").stdout
    for job in "1.s", "2.s":
        event(node, "end", job)
