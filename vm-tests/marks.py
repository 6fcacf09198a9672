"""Marks that several files of tests share."""

import os

import pytest

from harness import systems
from harness.initramfs import missing
from harness.machine import ARM, V1_UNDER_SYSTEMD
from harness.schedulers import MAUI_PREFIX
from harness.testbed import FULL, TORQUE_HAS_CGROUPS, TORQUE_PREFIX

REAL = pytest.mark.real_daemons
WITHOUT_TORQUES_CGROUPS = pytest.mark.skipif(
    TORQUE_HAS_CGROUPS, reason="a Torque with cgroups refuses this job by itself"
)
MOMS_APART = pytest.mark.skipif(
    TORQUE_HAS_CGROUPS, reason="two moms with cgroups, on one kernel, share a job's cgroups"
)
OUR_LIMITS = pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="a Torque with cgroups sets the limits itself")
SLOW = pytest.mark.skipif(not (FULL or TORQUE_PREFIX), reason="slow: needs FULL=1, or a real TORQUE_PREFIX")
STAND_IN = pytest.mark.skipif(bool(TORQUE_PREFIX), reason="needs the stand-in, which can play an old Torque")
MAUI = pytest.mark.skipif(not MAUI_PREFIX, reason="MAUI_PREFIX doesn't name an installed Maui")

# Each of these can be a file's `pytestmark`, so that the file's tests run only there.
UNDER_OPENPBS = [pytest.mark.guests("v1", "v2-systemd", cores=2, openpbs=True)]
ON_ARM = [
    pytest.mark.guests("v2", architecture=ARM, cores=4),
    pytest.mark.skipif(bool(missing(ARM)), reason=missing(ARM)),
    pytest.mark.skipif(bool(TORQUE_PREFIX), reason="an ARM guest can't run this machine's Torque"),
]
OLD_KERNEL = os.environ.get("OLD_KERNEL", "")
ON_AN_OLD_KERNEL = [
    pytest.mark.guests("v1", "v2", kernel_package=OLD_KERNEL),
    pytest.mark.skipif(
        not OLD_KERNEL, reason="OLD_KERNEL doesn't name a kernel package, such as Debian 11's"
    ),
]


def on_system(name, kind, **machine):
    """The marks for a guest that boots one of `harness/systems.py`, and installs the package there."""
    return [
        pytest.mark.guests(kind, system=name, **machine),
        pytest.mark.skipif(bool(systems.missing(name)), reason=systems.missing(name)),
        pytest.mark.skipif(bool(TORQUE_PREFIX), reason="this guest can't run this machine's Torque"),
    ]


ON_SYSTEM = {
    "debian11": on_system("debian11", "v1", kernel_args=V1_UNDER_SYSTEMD),
    "debian13": on_system("debian13", "v2-systemd"),
    "debian13-backports": on_system("debian13-backports", "v2-systemd"),
}

# Each of these runs a test there as well as on its usual guests.
ALSO_UNDER_OPENPBS = pytest.mark.also("openpbs", *UNDER_OPENPBS)
ALSO_ON_ARM = pytest.mark.also("arm", *ON_ARM)
ALSO_ON_AN_OLD_KERNEL = pytest.mark.also("old-kernel", *ON_AN_OLD_KERNEL)


def also_on_other_systems(test):
    for name, marks in ON_SYSTEM.items():
        test = pytest.mark.also(name, *marks)(test)
    return test
