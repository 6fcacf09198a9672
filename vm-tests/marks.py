"""Marks that several files of tests share."""

import pytest

from harness.testbed import TORQUE_HAS_CGROUPS, TORQUE_PREFIX

REAL = pytest.mark.skipif(not TORQUE_PREFIX, reason="needs a real TORQUE_PREFIX")
WITHOUT_TORQUES_CGROUPS = pytest.mark.skipif(
    TORQUE_HAS_CGROUPS, reason="a Torque with cgroups refuses this job by itself"
)
