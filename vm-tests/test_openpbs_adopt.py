"""The logins of test_adopt.py, under OpenPBS."""

import pytest

from test_adopt import (  # noqa: F401
    sshd,
    test_a_login_lands_in_the_job_that_it_comes_from_or_in_the_one_that_it_names,
    test_a_login_lands_in_the_users_newest_job_and_ends_with_it,
    test_a_login_stays_off_the_cpus_that_a_suspended_job_has_lent,
    test_a_site_can_refuse_users_without_a_job_and_no_fault_locks_root_out,
    test_the_owner_of_a_job_that_is_only_observed_is_let_in_unconfined,
)

pytestmark = pytest.mark.guests("v1", "v2-systemd", cores=2, openpbs=True)
