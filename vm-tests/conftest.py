"""Gives each test a guest. Tests are sorted by machine, so that each machine boots once."""

import os
from collections import Counter

import pytest

from harness.guest import USER
from harness.kernel import NoKernel
from harness.machine import KINDS, Machine
from harness.testbed import PBS_EXEC, TORQUE_HAS_CGROUPS, TORQUE_PREFIX, Testbed

CHOSEN = os.environ.get("GUESTS", "").replace(",", " ").split() or list(KINDS)


def pytest_configure():
    if unknown := set(CHOSEN) - set(KINDS):
        raise pytest.UsageError(f"GUESTS names {', '.join(unknown)}; the kinds are {', '.join(KINDS)}")


def pytest_report_header():
    torque = TORQUE_PREFIX or "the stand-in"
    return f"guests: {', '.join(CHOSEN)}; Torque: {torque}; OpenPBS: {PBS_EXEC or 'none'}"


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("guests") or pytest.mark.guests.mark
    machines = [Machine(kind, **marker.kwargs) for kind in marker.args or KINDS]
    metafunc.parametrize("machine", machines, ids=[machine.kind for machine in machines])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def machine(item):
        return item.callspec.params["machine"]

    config.hook.pytest_deselected(items=[item for item in items if machine(item).kind not in CHOSEN])
    items[:] = [item for item in items if machine(item).kind in CHOSEN]
    counts = Counter(machine(item) for item in items if PBS_EXEC or not machine(item).openpbs)
    numbers = {each: number for number, each in enumerate(sorted({machine(item) for item in items}))}

    # With -n, a machine that has few tests stays with one worker, and all workers share the others last.
    def is_shared(item):
        return counts[machine(item)] > counts.total() / 3

    # Daemons outlive their test, and a job made by hand is an orphan once a server disowns it.
    def stage(item):
        return "cluster" in item.fixturenames, "bare_cluster" in item.fixturenames

    items.sort(key=lambda item: (is_shared(item), machine(item), stage(item)))
    for item in items:
        if not is_shared(item):
            item.add_marker(pytest.mark.xdist_group(f"guest{numbers[machine(item)]}"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    testbed = getattr(item, "testbed", None)
    if report.failed and report.when != "teardown" and testbed and not testbed.guest.lost:
        report.sections.append(("the guest's logs", testbed.logs()))


@pytest.fixture(scope="session")
def booted():
    """The one guest that is running, by its machine."""
    testbeds = {}
    yield testbeds
    for testbed in testbeds.values():
        testbed.guest.close()


@pytest.fixture
def testbed(request, booted, machine):
    if machine.openpbs and not PBS_EXEC:
        pytest.skip("PBS_EXEC doesn't name an installed OpenPBS")
    if TORQUE_HAS_CGROUPS and machine.kind != "v1":
        pytest.skip("a Torque that is built with cgroups runs on v1 only")
    if machine not in booted or request.node.get_closest_marker("fresh_guest"):
        while booted:
            booted.popitem()[1].guest.close()
        try:
            booted[machine] = Testbed(machine)
        except NoKernel as reason:
            pytest.skip(str(reason))
    testbed = request.node.testbed = booted[machine]
    if "cluster" not in request.fixturenames:
        testbed.unwire()
    yield testbed
    leftovers = None
    try:
        if not testbed.guest.lost:
            leftovers = testbed.clean()
    finally:
        if leftovers is None or not testbed.reusable:
            # The next test boots a new one.
            booted.pop(machine).guest.close()
    assert not leftovers, "the test's jobs are over, but left something behind"


@pytest.fixture
def guest(testbed):
    return testbed.guest


@pytest.fixture
def node(testbed):
    """tg036, with no settings file."""
    return testbed.nodes[0]


@pytest.fixture
def bare_cluster(testbed):
    """A cluster on which `cpusetctl setup` hasn't run."""
    return testbed.cluster()


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.ensure_setup()
    return bare_cluster


@pytest.fixture
def create(node):
    """Makes job N.s on slot N by hand, with limits on unless the test says otherwise."""
    node.configure(limit_memory=True, pbs_bin="/vm/none")

    def create(number, flags="", *, slots=None, user=USER, check=True):
        job = f"{number}.s --exec-host tg036/{slots or number} --user {user}"
        return node.cpusetctl(f"create {job} {flags}", check=check)

    yield create
    node.configure(pbs_bin="/vm/none")
    node.run("; ".join(f"cpusetctl destroy {job}" for job in node.records()) or "true")
