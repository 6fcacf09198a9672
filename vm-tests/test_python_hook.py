"""OpenPBS's real hook against the real program, on a node without OpenPBS. Only the `pbs` module is fake.

A server keeps the hook that `setup` gave it, so the hooks of earlier releases are run too.
"""

import json
import shlex
import subprocess

import pytest

from harness.gpus import nvidia_gpus
from harness.guest import FIRST, OTHER_USER, USER
from harness.node import Placement, ticket_path
from harness.paths import CHECKOUT
from harness.testbed import ANY_KIND

pytestmark = pytest.mark.guests(*ANY_KIND)

SOURCE = "hooks/openpbs/hook.py"
COMMITS = {"1.0.1": "0c135c5", "1.1.0": "ea22b10"}
HOME = "/tmp/pbs-home"
HOOK = f"{HOME}/mom_priv/hooks/cpusetctl"
OUTPUT = f"/vm/home/{USER}/output"


def source_of(release):
    if release == "current":
        return (CHECKOUT / SOURCE).read_text()
    command = ["git", "-C", str(CHECKOUT), "show", f"{COMMITS[release]}:{SOURCE}"]
    shown = subprocess.run(command, capture_output=True, text=True, check=False)
    if shown.returncode != 0:
        pytest.skip(f"this checkout lacks commit {COMMITS[release]}, which has the hook of {release}")
    return shown.stdout


def configure(node, **settings):
    node.configure(pbs_bin="/vm/none", pbs_home=HOME, accounting=True, **settings)


@pytest.fixture(params=["current", *COMMITS])
def hook(request, node, guest):
    """Stores that release's hook as a mom does."""
    source = source_of(request.param).replace("@CPUSETCTL@", "/usr/bin/cpusetctl")
    guest.run(f"mkdir -p {HOME}/mom_priv/hooks")
    guest.write(f"{HOOK}.PY", source)
    guest.write(f"{HOOK}.HK", "event=execjob_begin,execjob_epilogue\n")
    guest.run(f": >{OUTPUT}", user=USER)
    configure(node)
    yield
    guest.remove(HOME)


def command_for(event, *jobs, chunk="ncpus=8", pid=0):
    facts = dict(node=FIRST, user=USER, home=HOME, output=OUTPUT, jobs=jobs, chunk=chunk, pid=pid)
    return shlex.join(["python3", "-IS", "/vm/fire_hook.pyc", f"{HOOK}.PY", event, json.dumps(facts)])


def fire(node, event, *jobs, **facts):
    """Returns what the hook has set, and fails if the hook rejects the event."""
    outcome = node.run(command_for(event, *jobs, **facts)).json()
    assert outcome["rejection"] is None
    return outcome


def layout(cpus):
    return {"cpuset": f'{{"{FIRST}":"{cpus}"}}', "memset": f'{{"{FIRST}":"0-1"}}'}


def test_a_jobs_whole_life(node, guest, hook):
    configure(node, limit_memory=True, job_summary=True)
    chunk = "ncpus=8:mem=100mb"
    assert fire(node, "EXECJOB_BEGIN", "1.s", chunk=chunk)["used"] == {"1.s": layout("0-7")}
    assert (node.cpuset("1.s"), node.memory_limit("1.s")) == (("0-7", "0-1"), 100)

    # The hook's parent becomes the task. Here that is the shell.
    launch = command_for("EXECJOB_LAUNCH", "1.s", chunk=chunk)
    assert Placement.of_status(node.run(f"{launch}; cat /proc/$$/status").stdout).cpus == "0-7"
    task = guest.spawn("exec sleep 1000", user=USER)
    fire(node, "EXECJOB_ATTACH", "1.s", chunk=chunk, pid=task)
    assert node.placement(task).cpus == "0-7"

    fire(node, "EXECJOB_POSTSUSPEND", "1.s", chunk=chunk)
    assert fire(node, "EXECJOB_BEGIN", "2.s")["used"] == {"2.s": layout("0-7")}
    assert fire(node, "EXECJOB_PRERESUME", "1.s", chunk=chunk)["used"] == {"1.s": layout("8-15")}
    assert node.placement(task).cpus == "8-15"

    used = fire(node, "EXECHOST_PERIODIC", "1.s", "2.s")["used"]
    assert used["1.s"].items() > layout("8-15").items() and used["2.s"].items() > layout("0-7").items()

    guest.write(f"{HOME}/mom_priv/epilogue", '#!/bin/sh\necho "site: $1 $2"\n', mode=0o755)
    outcome = fire(node, "EXECJOB_EPILOGUE", "1.s", chunk=chunk)
    assert (outcome["used"]["1.s"].keys() - {"host_usage"}, outcome["log"]) == ({"cput", "mem", "vmem"}, [])
    assert guest.processes() == {}
    fire(node, "EXECJOB_END", "1.s", chunk=chunk)
    *summary, last = guest.read(OUTPUT).splitlines()
    assert last == f"site: 1.s {USER}"
    assert summary[0].startswith("cpusetctl: job 1.s ran for") and last not in summary

    fire(node, "EXECJOB_END", "2.s")
    assert (node.cpusets(), node.records()) == ([], [])


def test_a_task_gets_its_gpus_and_refusals_reach_the_mom(node, guest, hook):
    configure(node, hide_gpus=True)
    chunk = "ncpus=16:ngpus=2"
    with nvidia_gpus(guest):
        fire(node, "EXECJOB_BEGIN", "1.s", chunk=chunk)
        variables = fire(node, "EXECJOB_LAUNCH", "1.s", chunk=chunk)["variables"]
        assert variables == {"CUDA_VISIBLE_DEVICES": "0\\,1"}

        refused = node.run(command_for("EXECJOB_BEGIN", "2.s")).json()
        assert f"only 0 of {FIRST}'s 16 are free" in refused["rejection"]
        assert (refused["used"], node.cpusets()) == ({"2.s": {}}, ["1.s"])

        guest.remove(ticket_path("1.s"))
        refused = node.run(command_for("EXECJOB_LAUNCH", "1.s", chunk=chunk)).json()
        assert "its start didn't finish" in refused["rejection"] and refused["is_requeued"]
        fire(node, "EXECJOB_ABORT", "1.s", chunk=chunk)


@pytest.mark.parametrize("hook", ["current"], indirect=True)
def test_the_sites_epilogue_runs_only_where_the_mom_would_have_run_it(node, guest, hook):
    script, other_hook = f"{HOME}/mom_priv/epilogue", f"{HOME}/mom_priv/hooks/other.HK"
    guest.write(script, "#!/bin/sh\necho ran\nexec sleep 50\n", mode=0o755)
    guest.write(f"{HOME}/mom_priv/config", "$prologalarm 2\n")

    def epilogue():
        return fire(node, "EXECJOB_EPILOGUE", "1.s")["log"], guest.read(OUTPUT)

    guest.write(other_hook, "event=execjob_epilogue\n")
    assert epilogue() == ([], "")

    guest.write(other_hook, "event=execjob_epilogue\nenabled=false\n")
    for spoil in f"chown {OTHER_USER}", "chmod g+w":
        guest.run(f"{spoil} {script}")
        assert epilogue() == ([f"cpusetctl: {script} is not run, since it has the wrong owner or mode"], "")
        guest.run(f"chown root {script}; chmod 755 {script}")

    assert epilogue() == ([f"cpusetctl: gave up on {script} for job 1.s after 2 s"], "ran\n")
