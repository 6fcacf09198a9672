"""Rootless Podman in a job, on Debian 13.

Podman asks the user's own systemd for the container's cgroup, if one runs. A login or lingering starts that.
"""

import pytest

from harness.guest import FIRST, USER, wait_for
from marks import ON_SYSTEM

pytestmark = [pytest.mark.no_usual_guests, pytest.mark.also("debian13", *ON_SYSTEM["debian13"])]

ROOT = "/vm/rootfs"
# The guest's root is an overlay, and Podman can't put another on top of it.
PODMAN = "podman --storage-driver=vfs"
COMMAND = "/bin/busybox sleep 1001"


@pytest.fixture
def job(cluster, guest):
    for ids in "subuid", "subgid":
        guest.write(f"/etc/{ids}", f"{USER}:100000:65536\n")
    guest.run(f"mkdir -p {ROOT}/bin; cp /bin/busybox {ROOT}/bin; chown -R {USER} {ROOT}")
    yield cluster.start(f"{FIRST}:ppn=2")
    cluster.drain()
    guest.run(f"loginctl disable-linger {USER}; systemctl stop 'user-*.slice'")
    guest.remove(ROOT, f"/vm/home/{USER}/.local", f"/vm/home/{USER}/.config", "/tmp/*-run-*")


@pytest.fixture
def session(guest, job):
    guest.run(f"loginctl enable-linger {USER}; systemctl start user@$(id -u {USER})")


def start_container(job, flags=""):
    """Returns the pids of the container's shell and of its child."""
    run = f"{PODMAN} run --rm --network=none {flags} --rootfs {ROOT} /bin/busybox sh -c '{COMMAND}; exit'"
    job.run(f"{run} >podman.log 2>&1 &")

    def pids():
        found = job.guest.run(f"pgrep -f '^(/bin/busybox sh -c )?{COMMAND}'", check=False).stdout.split()
        return len(found) == 2 and {int(pid) for pid in found}

    return wait_for("the container", pids)


def cpus(node, pids):
    return {node.placement(pid).cpus for pid in pids}


def escaped(node, user="root"):
    findings = node.cpusetctl("audit --json", user=user, check=False).json()["findings"]
    return {pid for finding in findings if finding["kind"] == "escaped" for pid in finding["pids"]}


def check_ends_with_the_job(cluster, job, pids):
    cluster.finish(job)
    wait_for("the container's end", lambda: not any(job.guest.read(f"/proc/{pid}/cmdline") for pid in pids))


def test_without_a_user_session_a_container_stays_in_the_job(cluster, guest, job):
    assert guest.run("podman --version").stdout.startswith("podman version 5.")

    pids = start_container(job)

    assert cpus(cluster.first, pids) == {"0-1"} and escaped(cluster.first) == set()
    check_ends_with_the_job(cluster, job, pids)


@pytest.mark.usefixtures("session")
def test_in_a_user_session_a_container_stays_in_the_job_if_it_gets_no_cgroup(cluster, job):
    pids = start_container(job, "--cgroups=disabled")

    assert cpus(cluster.first, pids) == {"0-1"} and not pids & escaped(cluster.first)
    check_ends_with_the_job(cluster, job, pids)


@pytest.mark.usefixtures("session")
@pytest.mark.parametrize("flags", ["", "--user=1000"], ids=["owners-uid", "subordinate-uid"])
def test_in_a_user_session_audit_finds_a_container_and_reconcile_brings_it_back(cluster, job, flags):
    node = cluster.first
    pids = start_container(job, flags)
    assert all("/user.slice/" in job.guest.read(f"/proc/{pid}/cgroup") for pid in pids)
    assert cpus(node, pids) == {"0-15"}

    assert pids <= escaped(node) and pids <= escaped(node, USER)
    node.cpusetctl("reconcile")

    assert cpus(node, pids) == {"0-1"} and escaped(node) == set()
    check_ends_with_the_job(cluster, job, pids)
