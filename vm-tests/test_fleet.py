"""One settings file for all nodes and queues, a broken one, and a `setup` that converges."""

import re
import shutil

import pytest

from harness.guest import OTHER_USER, SISTER, wait_for
from harness.node import SETTINGS, STORE
from harness.paths import CHECKOUT
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, OUR_LIMITS, REAL, SLOW

pytestmark = pytest.mark.guests(*ANY_KIND)

BOTH = "tg036:ppn=1+tg037:ppn=1"


def push(cluster, text):
    """The same lines to both hosts, after those that keep the two apart in one guest."""
    for node in cluster.nodes:
        node.configure()
        cluster.guest.write(SETTINGS, cluster.guest.read(SETTINGS, host=node.name) + text, host=node.name)


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
def test_a_job_keeps_the_settings_of_its_queue_and_node_when_the_file_changes(cluster):
    queue = "workq" if cluster.guest.machine.openpbs else "batch"
    push(
        cluster,
        'limit_memory = true\ndefault_memory = "50mb"\n'
        '[node."*7"]\nreserved_cores = 1\nlimit_memory = false\n'
        f'[queue.{queue}]\ndefault_memory = "70mb"\njob_summary = true\n[queue.other]\nmems = "local"\n',
    )
    job = cluster.start(BOTH)
    push(cluster, "")

    assert (job.placement(), job.task_placement(SISTER)) == (("0", "0-1"), ("1", "0-1"))
    assert (cluster.first.memory_limit(job.id), cluster.sister.memory_limit(job.id)) == (70, None)
    cluster.finish(job)
    assert "a limit of 70mb" in wait_for("the output", job.output)


def test_config_tells_what_a_file_would_do_to_running_jobs(cluster):
    node = cluster.first
    node.configure(reserved_cores=2)
    cluster.qmgr("set node tg036 np=13")
    job = cluster.start("tg036:ppn=2")

    def remarks(text):
        cluster.guest.write("/tmp/new.toml", f'pbs_bin = "{cluster.prefix}/bin"\n{text}')
        found = node.cpusetctl("config --json --config /tmp/new.toml", user=OTHER_USER).json()
        assert found["running_jobs"] == 1
        return [remark["detail"] for remark in found["remarks"]]

    assert remarks("reserved_cores = 2") == []
    assert remarks("reserved_cores = 3") == [f"job {job.id} stays on the reserved CPUs 2"]
    assert "np=13, but tg036 has 12" in remarks("reserved_cores = 4")[0]
    assert "holds CPUs 2-3 under other slots" in remarks("")[0]
    node.configure(reserved_cores=3)
    shown = node.cpusetctl("show --json", user=OTHER_USER).json()
    assert (shown["reserved_cpus"], shown["free_cpus"], shown["mode"]) == ("0-2", "4-15", "exact")
    assert shown["jobs"][0]["on_reserved"] == "2"
    assert "stays on the reserved CPUs 2" in node.cpusetctl("doctor", check=False).stdout
    node.run(f"chmod 666 {SETTINGS}")
    assert "is not root's alone" in node.cpusetctl("config").stdout
    node.run(f"chmod 644 {SETTINGS}")


def test_a_report_under_a_strict_umask_leaves_the_store_open_to_users(node):
    node.configure(reserved_cores=1)

    assert ";1-15;" in node.run("umask 077; cpusetctl report").stdout
    assert node.run(f"stat -c %a {STORE}").stdout == "755\n"


def test_with_a_typo_in_the_settings_commands_that_look_still_tell_what_the_kernel_holds(cluster):
    node = cluster.sister
    job = cluster.start("tg037:ppn=2")
    node.configure(mdoe="align")

    show, audit, report, metrics = results = [
        node.cpusetctl(command, check=False)
        for command in ("show --json", "audit --json", "report", "metrics")
    ]

    assert all("mdoe" in result.stderr for result in results)
    assert [result.status for result in results] == [0, 2, 0, 0]
    assert show.json()["jobs"][0]["cpus"] == "0-1" and "mdoe" in show.json()["settings_fault"]
    assert (audit.json()["checked"], audit.json()["error"]["kind"]) == (1, "settings")
    assert ":0-1/0-1/;end;invalid-settings;" in report.stdout
    assert "cpusetctl_settings_valid 0\n" in metrics.stdout and f'jobid="{job.id}"' in metrics.stdout
    node.configure()
    assert "cpusetctl_settings_valid 1\n" in node.cpusetctl("metrics").stdout


def test_a_second_setup_touches_no_file_and_no_daemon(bare_cluster):
    node, home = bare_cluster.first, bare_cluster.first.pbs_home
    assert node.cpusetctl("setup --check", check=False).status == 1
    assert not bare_cluster.guest.glob(f"{node.mom_priv}/prologue")
    assert node.setup("--json").json()["changed"]

    again = node.run(f"strace -o /tmp/calls -y cpusetctl setup --json --pbs-home {home}")

    assert not again.json()["changed"]
    changes = r"kill|rename|unlink|link|mkdir|symlink|f?chmod|f?chown|openat\(.*O_(WRONLY|RDWR|CREAT)"
    calls = [line for line in bare_cluster.guest.read("/tmp/calls").splitlines() if re.match(changes, line)]
    assert [call for call in calls if "ENOENT" not in call and "/dev/null" not in call] == []
    assert node.cpusetctl("setup --check").stdout.startswith("Nothing to change.")


def test_a_hook_that_is_put_back_again_and_again_leaves_one_copy_of_each_version(bare_cluster):
    node, site = bare_cluster.first, f"{bare_cluster.first.pbs_home}/cpusetctl-site"
    for _ in range(3):
        bare_cluster.guest.write(f"{node.mom_priv}/prologue", "#!/bin/sh\n", mode=0o755)
        assert node.cpusetctl("setup --check", check=False).status == 1
        node.setup()
        bare_cluster.guest.write(f"{site}/prologue", "#!/bin/sh\n# edited\n", mode=0o755)

    assert bare_cluster.guest.glob(f"{site}/prologue*") == [f"{site}/prologue", f"{site}/prologue.~1~"]


@REAL
@pytest.mark.skipif(
    not shutil.which("ansible-playbook", path="/usr/bin"), reason="needs Debian's ansible-core"
)
@pytest.mark.guests("v1", cores=2)
def test_the_manuals_play_converges_and_the_sites_prologue_keeps_running(bare_cluster):
    cluster, guest = bare_cluster, bare_cluster.guest
    own = "#!/bin/sh\necho the site has run\n"
    guest.write(f"{cluster.first.mom_priv}/prologue", own, mode=0o755)
    guest.run("mkdir -p /vm/play")
    play = re.search(r"```yaml\n(.*?)```", (CHECKOUT / "docs/install.md").read_text(), re.DOTALL)[1]
    inventory = "[nodes]\ntg036 ansible_connection=local ansible_python_interpreter=/usr/bin/python3\n"
    for name, text in {"play.yml": play, "hosts": inventory, "prologue": own}.items():
        guest.write(f"/vm/play/{name}", text)
    guest.write("/vm/play/cpusetctl.toml", guest.read(SETTINGS) + '[node."tg*"]\nmode = "align"\n')

    def changes():
        command = "cd /vm/play; LC_ALL=C.UTF-8 ANSIBLE_PIPELINING=1 ansible-playbook -i hosts play.yml | cat"
        return re.search(r"changed=(\d+).*failed=(\d+)", guest.run(command, limit=1200).stdout).groups()

    assert (changes(), changes()) == (("2", "0"), ("0", "0"))
    assert cluster.first.cpusetctl("health").stdout == "OK\n"
    job = cluster.start("tg036:ppn=1")
    assert cluster.comment(job).startswith("cpuset tg036:")
    cluster.finish(job)
    assert "the site has run" in wait_for("the output", job.output)


@pytest.mark.parametrize("host", [pytest.param("tg036", marks=SLOW), SISTER])
def test_a_refused_start_is_in_the_log_and_on_the_job_until_it_starts(cluster, host):
    [node] = [node for node in cluster.nodes if node.name == host]
    node.configure(reserved="1-15")
    job = cluster.submit("tg036:ppn=2+tg037:ppn=2")

    assert not cluster.try_run(job)

    assert f"start-refused: user user1: job {job.id}: slots 1 have no CPU" in cluster.guest.syslog()
    assert cluster.comment(job).startswith(f"cpusetctl: refused on {host}: slots 1 have no CPU")
    # The host that didn't refuse can have made its cpuset.
    for each in cluster.nodes:
        shown = each.cpusetctl(f"show --json {job.id}", user=job.user).json()
        rows = shown["jobs"] + shown["other_hosts"]
        assert {row["status"] for row in rows} == {"refused"} and rows[-1]["refusal"].startswith(f"{host}: ")
    node.configure()
    for each in cluster.nodes:
        cluster.refresh(each)
    cluster.run(job)
    assert cluster.comment(job) == ""


@SLOW
def test_one_node_leaves_a_cluster_that_aligns_and_comes_back(cluster):
    push(cluster, 'mode = "align"\n[node.tg037]\nmode = "observe"\n')
    jobs = [cluster.start(BOTH), cluster.start("tg037:ppn=1+tg036:ppn=1")]
    assert [cluster.comment(job).split()[1] for job in jobs] == ["tg036:0", "tg036:1"]

    push(cluster, 'mode = "align"\n')
    cluster.sister.cpusetctl("reconcile --move")

    assert [job.task_placement(SISTER).cpus for job in jobs] == ["0", "1"]
    assert "tg037:0" in cluster.comment(jobs[0]) and "tg037:1" in cluster.comment(jobs[1])
    cluster.sister.setup("--undo")
    assert cluster.comment(cluster.start(BOTH)).split()[1] == "tg036:2"
    cluster.sister.setup()


@SLOW
def test_jobs_that_were_given_the_same_slots_are_not_said_to_have_been_moved(cluster):
    cluster.first.configure(mems="local")
    lender = cluster.start("tg036:ppn=2")
    cluster.suspend(lender)
    borrower = cluster.start("tg036:ppn=2")
    cluster.resume(lender)

    moved = cluster.first.cpusetctl("reconcile --move --json", check=False)

    assert lender.task_placement().cpus == borrower.task_placement().cpus == "0-1"
    assert (moved.status, moved.json()["actions"]) == (1, [])
    [finding] = moved.json()["findings"]
    assert finding["kind"] == "overlap" and "suspend or requeue one" in finding["cure"]
    assert {cluster.first.cpuset(job.id).mems for job in (lender, borrower)} == {"0"}
