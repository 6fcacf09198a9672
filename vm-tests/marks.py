"""Marks that several files of tests share."""

import pytest

from harness.testbed import FULL, TORQUE_HAS_CGROUPS, TORQUE_PREFIX

REAL = pytest.mark.skipif(not TORQUE_PREFIX, reason="needs a real TORQUE_PREFIX")
WITHOUT_TORQUES_CGROUPS = pytest.mark.skipif(
    TORQUE_HAS_CGROUPS, reason="a Torque with cgroups refuses this job by itself"
)
MOMS_APART = pytest.mark.skipif(
    TORQUE_HAS_CGROUPS, reason="two moms with cgroups, on one kernel, share a job's cgroups"
)
OUR_LIMITS = pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="a Torque with cgroups sets the limits itself")
SLOW = pytest.mark.skipif(not (FULL or TORQUE_PREFIX), reason="slow: needs FULL=1, or a real TORQUE_PREFIX")
STAND_IN = pytest.mark.skipif(bool(TORQUE_PREFIX), reason="needs the stand-in, which can play an old Torque")
