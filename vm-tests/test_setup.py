"""`cpusetctl setup` on a mom that is in use."""

import pytest

from harness.cluster import MOM_CONFIG
from harness.guest import SISTER, wait_for

pytestmark = pytest.mark.guests("v2")

HOOKS = ["prologue", "prologue.parallel", "epilogue", "epilogue.parallel"]
CALLS = "/vm/home/user1/calls"
STARTER = "/vm/site-starter"
EVERYTHING = ("0-15", "0-1")


@pytest.fixture
def site(bare_cluster, guest):
    """A cluster with hooks and a starter of its own."""
    guest.write(STARTER, '#!/bin/sh\nexport SITE_STARTER=ran\nexec "$@"\n', mode=0o755)
    for node in bare_cluster.nodes:
        for hook in HOOKS:
            script = f'#!/bin/sh\necho "{node.name} {hook} $# $1" >>{CALLS}\n'
            guest.write(f"{node.mom_priv}/{hook}", script, mode=0o500)
        guest.write(f"{node.mom_priv}/config", f"{MOM_CONFIG}$job_starter {STARTER}\n# The end.\n")
        bare_cluster.reload_mom(node)
    return bare_cluster


def test_the_sites_hooks_and_starter_keep_running_once_each(site, guest):
    site.setup()
    site.setup()
    job = site.start("tg036:ppn=2+tg037:ppn=3")

    assert job.placement().cpus == job.task_placement().cpus == "0-1"
    assert job.task_placement(SISTER).cpus == "0-2"
    assert job.run("echo $SITE_STARTER").stdout == job.task("echo $SITE_STARTER", SISTER) == "ran\n"
    site.finish(job)
    wait_for("the sister's epilogue", lambda: "epilogue.parallel" in guest.read(CALLS))
    assert sorted(guest.read(CALLS).splitlines()) == [
        f"tg036 epilogue 11 {job.id}",
        f"tg036 prologue 8 {job.id}",
        f"tg037 epilogue.parallel 11 {job.id}",
        f"tg037 prologue.parallel 8 {job.id}",
    ]


@pytest.mark.parametrize("status, state", [(1, "C"), (2, "Q")])
def test_the_sites_prologue_can_still_abort_or_requeue_a_job(bare_cluster, guest, status, state):
    guest.write(f"{bare_cluster.first.mom_priv}/prologue", f"#!/bin/sh\nexit {status}\n", mode=0o500)
    bare_cluster.first.setup()
    job = bare_cluster.submit("tg036:ppn=2")

    assert not bare_cluster.try_run(job)
    assert bare_cluster.state(job) == state


@pytest.mark.parametrize("fixture", ["bare_cluster", "site"])
def test_a_dry_run_and_a_repeat_change_nothing_and_undo_restores_the_files(request, testbed, fixture):
    node = request.getfixturevalue(fixture).first
    original = node.mom_files()

    shown = node.setup("--dry-run").stdout
    assert [word for word in [*HOOKS, "$job_starter"] if word not in shown] == []
    assert node.mom_files() == original

    node.setup()
    wired = node.mom_files()
    assert wired != original
    node.setup()
    assert node.mom_files() == wired
    node.setup("--undo --dry-run")
    assert node.mom_files() == wired

    node.setup("--undo")
    assert node.mom_files() == original


def test_after_undo_jobs_run_as_before(site):
    site.first.setup()
    site.first.setup("--undo")
    job = site.start("tg036:ppn=2")

    assert job.placement() == job.task_placement() == EVERYTHING
    assert job.task("echo $SITE_STARTER") == "ran\n"


def test_a_job_that_ran_before_setup_keeps_starting_tasks(bare_cluster):
    old = bare_cluster.start("tg036:ppn=2+tg037:ppn=2")
    bare_cluster.setup()
    new = bare_cluster.start("tg036:ppn=2+tg037:ppn=2")

    assert new.task_placement().cpus == new.task_placement(SISTER).cpus == "2-3"
    assert old.task_placement() == old.task_placement(SISTER) == EVERYTHING
    bare_cluster.finish(old)
    assert bare_cluster.qstat(old)["exit_status"] == "0"


def test_a_prologue_that_is_put_back_makes_the_node_unhealthy_and_an_edit_of_ours_is_kept(cluster, guest):
    node = cluster.first
    # An upgrade from 0.2.0 in this guest has left a copy of that release's epilogue.
    guest.remove(f"{node.pbs_home}/*.edited*")
    guest.run(f"echo 'echo mine' >>{node.mom_priv}/epilogue")
    guest.write(f"{node.mom_priv}/prologue", "#!/bin/sh\n", mode=0o755)
    assert node.run(f"{node.mom_priv}/cpusetctl-health").stdout.startswith("ERROR")

    assert "edited" in node.setup().stdout

    assert node.cpusetctl("health").stdout == "OK\n"
    assert (
        node.run(f"tail -n 1 {node.pbs_home}/epilogue.edited*; rm {node.pbs_home}/*.edited*").stdout
        == "echo mine\n"
    )
