"""Users don't read of each other what the server hides."""

import gzip
import json
from functools import partial
from pathlib import Path

import pytest

from harness.guest import OTHER_USER, USER, wait_for
from harness.node import HISTORY, STORE, record_path
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS

pytestmark = pytest.mark.guests(*ANY_KIND)

FORMATS = Path(__file__).resolve().parent.parent / "tests/formats"
FILES = f"{STORE} /var/log/cpusetctl"


def readable(node, user):
    """All that the user can read in our files, even by a name that no listing shows."""
    paths = node.run(f"find {FILES} -type f").stdout.replace("\n", " ")
    return node.run(f"for path in {paths}; do zcat -f $path; done 2>/dev/null", user=user, check=False).stdout


@ALSO_UNDER_OPENPBS
def test_only_root_and_its_owner_learn_a_jobs_name_request_use_and_history(cluster):
    node = cluster.first
    ended, job = (cluster.start(*cluster.asking_for("tg036:ppn=1", mem=77), "-N", "secret") for _ in range(2))
    cluster.finish(ended)
    cpus = job.placement().cpus

    for user in USER, "root":
        row = node.shown(job.id, user)
        assert (row["user"], row["memory_used"] is None) == (USER, False)
        assert [(run["id"], run["name"]) for run in node.history(user=user)] == [(ended.id, "secret")]
        assert f'job_memory_bytes{{jobid="{job.id}"}}' in node.cpusetctl("metrics", user=user).stdout
    assert node.run(f"find {FILES} -writable -type f", user=USER, check=False).stdout == ""

    files = readable(node, OTHER_USER)
    assert [word for word in ("secret", USER, "77mb", str(77 << 20), "batch", "workq") if word in files] == []
    row = node.shown(job.id, OTHER_USER)
    assert (row["cpus"], row["mems"], row["memory_used"], row["cpu_seconds"]) == (cpus, "0-1", None, None)
    # OpenPBS's server shows everyone's jobs by default.
    assert row["user"] == (USER if node.guest.machine.openpbs else None) and "members" not in row
    assert node.history(user=OTHER_USER) == []
    metrics = node.cpusetctl("metrics", user=OTHER_USER).stdout
    about_it = [line.split("{")[0] for line in metrics.splitlines() if job.id in line]
    assert about_it == ["cpusetctl_job_cpus", "cpusetctl_job_info"]
    assert node.cpusetctl("audit --json", user=OTHER_USER, check=False).json()["findings"] == []


def test_show_other_users_opens_and_closes_what_is_there(node, create):
    def others_view():
        return node.shown("1", OTHER_USER)["user"], [run["id"] for run in node.history(user=OTHER_USER)]

    create(1)
    create(2)
    node.cpusetctl("destroy 2")

    node.configure(show_other_users=True, pbs_bin="/vm/none")
    create(3)
    node.cpusetctl("destroy 3")
    assert others_view() == (USER, ["2.s", "3.s"])

    node.configure(pbs_bin="/vm/none")
    node.cpusetctl("health")
    assert others_view() == (None, [])
    assert [run["id"] for run in node.history()] == ["2.s", "3.s"]


def test_setup_says_that_it_opens_or_closes_the_history(cluster):
    node = cluster.first
    cluster.finish(cluster.start("tg036:ppn=1"))

    def changes_after_switching(is_shown):
        node.configure(show_other_users=not is_shown)
        node.cpusetctl("health")
        node.configure(show_other_users=is_shown)
        status = node.cpusetctl("setup --check", check=False).status
        return status == 1 and node.cpusetctl("setup --json").json()["changes"]

    for is_shown, action in (True, "open"), (False, "close"):
        # The mom's own health check follows the setting too, and can come first.
        changes = wait_for("setup to come first", partial(changes_after_switching, is_shown))
        assert changes == [{"action": action, "path": "/var/log/cpusetctl"}]
        assert bool(node.history(user=OTHER_USER)) == is_shown
        assert node.cpusetctl("setup --check").stdout.startswith("Nothing to change.")


def test_what_an_earlier_release_left_readable_is_closed_and_owners_keep_their_runs(node, guest, create):
    run = json.loads((FORMATS / "history-1.jsonl").read_text())

    def line(number, user):
        return json.dumps(run | {"id": f"{number}.s", "user": user, "name": f"of-{user}"}) + "\n"

    create(1)
    record, ours = json.loads((FORMATS / "record-1.json").read_text()), node.record("1.s")
    record |= {field: ours[field] for field in ("slots", "layout", "cgroup", "published", "leader")}
    record |= {"oom_score_adj": 999, "memory_nodes": "auto", "description": {"name": f"of-{USER}"}}
    # That release kept no public copy of a record, and no note of what it had closed.
    guest.remove(record_path("1.s"), f"{STORE}/public")
    node.lose_notes_on_node()
    guest.write(record_path("1.s"), json.dumps(record))
    guest.run("mkdir -p /var/log/cpusetctl")
    guest.write(HISTORY, line(5, USER) + "torn\n" + line(6, OTHER_USER) + line(7, "gone"))
    guest.write("/tmp/old.hex", gzip.compress(line(4, USER).encode()).hex())
    guest.run(f"busybox xxd -r -p /tmp/old.hex >{HISTORY}.2.gz")
    assert readable(node, OTHER_USER).count(f"of-{USER}") == 3

    node.cpusetctl("health")

    assert f"of-{USER}" not in readable(node, OTHER_USER) and node.shown("1", USER)["user"] == USER
    assert [run["id"] for run in node.history()] == ["4.s", "5.s"]
    assert [run["id"] for run in node.history(user=OTHER_USER)] == ["6.s"]
    assert len(node.cpusetctl("history --json", check=False).json()["jobs"]) == 4
