"""A Torque mom whose unit restricts it, and what the mom's `report` may do as root."""

from contextlib import contextmanager

import pytest

from harness.gpus import nvidia_gpus
from harness.guest import USER
from harness.node import SETTINGS
from harness.testbed import ANY_KIND
from marks import SLOW

LIBEXEC = "/usr/libexec/cpusetctl"
NO_NEW_PRIVILEGES = "setpriv --no-new-privs"


def with_mount(options, path):
    return f"""unshare --mount sh -c 'mount -o bind,{options} {path} {path} && exec "$@"' sh"""


@contextmanager
def mom_under(cluster, wrapper):
    cluster.mom_wrapper = wrapper
    try:
        cluster.restart_mom(cluster.first)
        yield
    finally:
        cluster.mom_wrapper = ""
        cluster.restart_mom(cluster.first)


@pytest.mark.guests(*ANY_KIND)
@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        pytest.param(NO_NEW_PRIVILEGES, "NoNewPrivileges", id="no-new-privileges"),
        pytest.param(with_mount("nosuid", LIBEXEC), "nosuid", id="nosuid", marks=SLOW),
        pytest.param(with_mount("noexec", LIBEXEC), "can't run", id="noexec", marks=SLOW),
        pytest.param(with_mount("ro", "{cgroups}"), "read-only", id="read-only", marks=SLOW),
    ],
)
def test_setup_refuses_a_restricted_mom_and_doctor_names_it(bare_cluster, node, guest, wrapper, cause):
    cgroups = guest.kind.root if guest.kind.v1 else "/sys/fs/cgroup"
    with mom_under(bare_cluster, wrapper.format(cgroups=cgroups)):
        files = f"{node.mom_priv}/config", f"{node.mom_priv}/*logue*", f"{node.pbs_home}/*/cpusetctl*"
        before = guest.describe(*files)

        refusal = node.cpusetctl("setup", check=False)

        assert (refusal.status, cause in refusal.stderr) == (3, True), refusal
        assert guest.describe(*files) == before
        assert cause in node.cpusetctl("doctor", check=False).stdout


@SLOW
@pytest.mark.guests(*ANY_KIND)
def test_a_mom_that_is_restricted_after_setup_is_taken_out_unless_it_only_observes(cluster, node):
    node.configure(mode="observe")
    with mom_under(cluster, NO_NEW_PRIVILEGES):
        node.setup()
        job = cluster.start("tg036:ppn=1")
        assert job.task("echo ran") == "ran\n"
        cluster.finish(job)

        node.configure()
        health = node.cpusetctl("health", check=False).stdout
        assert health.startswith("ERROR cpusetctl: pbs_mom runs under a restriction")


@pytest.fixture
def job_with_a_gpu(node, guest):
    node.configure(hide_gpus=True, pbs_bin="/vm/none")
    with nvidia_gpus(guest):
        node.cpusetctl(f"create 1.s --exec-host tg036/1 --user {USER} --gpus 1")
        yield
        node.configure()
        node.cpusetctl("destroy 1")


@pytest.mark.guests("v1", "v2")
def test_report_drops_roots_powers_writes_nothing_and_shows_the_gpus(node, guest, job_with_a_gpu):
    assert "1:1/" in node.cpusetctl("report", user=USER).stdout
    calls = "trace=capset,openat,mkdir,mkdirat,rmdir"
    traced = node.run(f"strace -e {calls} cpusetctl report")

    assert "//1;end" in traced.stdout
    assert [word for word in ("mkdir", "rmdir", "O_WRONLY", "O_RDWR") if word in traced.stderr] == []
    # The first capset shrinks only the effective set, and the second the permitted set.
    changes = [line for line in traced.stderr.splitlines() if line.startswith("capset")]
    assert len(changes) > 1 and "CAP_SYS_MODULE" not in "".join(changes[1:])

    cgroup = f"{node.parent_in('devices')}/1.s"
    if guest.kind.v1:
        guest.run(f"rmdir {cgroup}")
    else:
        program = guest.run(f"bpftool cgroup show {cgroup}").stdout.splitlines()[1].split()[0]
        guest.run(f"bpftool cgroup detach {cgroup} device id {program}")
    assert "//0-2;end" in node.cpusetctl("report").stdout


@pytest.mark.guests("v2")
def test_roots_report_ignores_settings_that_others_can_change(node):
    node.configure(reserved="0-3")
    assert ";4-15;end;node:" in node.cpusetctl("report").stdout

    node.run(f"chown {USER} {SETTINGS}")

    assert ";0-15;end;invalid-settings;" in node.cpusetctl("report").stdout
    assert ";4-15;end;node:" in node.cpusetctl("report", user=USER).stdout
