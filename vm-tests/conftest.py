"""Gives each test a guest. Tests are sorted by machine, so that each machine boots once."""

import os
import re
from collections import Counter

import pytest

from harness.gpus import COUNT, nvidia_gpus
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


def machines(guests, prefix="", marks=()):
    """Yields a parameter for each machine that a `guests` mark names."""
    for kind in guests.args or KINDS:
        machine = Machine(kind, **guests.kwargs)
        selector = [pytest.mark.openpbs] if machine.openpbs else []
        yield pytest.param(machine, id=prefix + kind, marks=[*marks, *selector])


def pytest_generate_tests(metafunc):
    """Runs a test on the machines of its nearest `guests` mark, and on those of each `also` mark."""
    test = metafunc.definition
    usual = test.get_closest_marker("guests") or pytest.mark.guests
    parameters = [] if test.get_closest_marker("no_usual_guests") else list(machines(usual))
    for also in test.iter_markers("also"):
        name, guests, *marks = also.args
        parameters += machines(guests, f"{name}-", marks)
    metafunc.parametrize("machine", parameters)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def machine(item):
        return item.callspec.params["machine"]

    config.hook.pytest_deselected(items=[item for item in items if machine(item).kind not in CHOSEN])
    items[:] = [item for item in items if machine(item).kind in CHOSEN]
    for item in items:
        if item.get_closest_marker("real_daemons") and not (TORQUE_PREFIX or machine(item).openpbs):
            item.add_marker(pytest.mark.skip(reason="needs a real TORQUE_PREFIX"))
    counts = Counter(machine(item) for item in items if PBS_EXEC or not machine(item).openpbs)
    numbers = {each: number for number, each in enumerate(sorted({machine(item) for item in items}))}

    # With -n, all tests of a machine go to one worker, so that the machine boots once. A machine that has
    # over a third of the tests would keep that worker busy too long, so all workers share its tests, last.
    def is_shared(item):
        return counts[machine(item)] > counts.total() / 3

    # Tests without PBS come first. The daemons keep running after the test that started them, and a server
    # that doesn't know a job made by hand would get that job reported as an orphan.
    def stage(item):
        spoils_guest = bool(item.get_closest_marker("spoils_guest"))
        return spoils_guest, "cluster" in item.fixturenames, "bare_cluster" in item.fixturenames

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
    """The testbed of the guest that is running, keyed by its machine. There is never more than one."""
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
    if machine.kernel_package:
        release = testbed.guest.read("/proc/sys/kernel/osrelease")
        assert [int(number) for number in re.findall(r"\d+", release)[:2]] < [5, 11], "OLD_KERNEL is too new"
    if "cluster" not in request.fixturenames:
        testbed.unwire()
    yield testbed
    leftovers = None
    try:
        if not testbed.guest.lost:
            leftovers = testbed.clean()
    finally:
        if leftovers is None or not testbed.reusable:
            # The next test boots a new guest.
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


@pytest.fixture
def driver(guest):
    """The GPUs of `harness/gpus.py`, on both hosts."""
    with nvidia_gpus(guest) as gpus:
        yield gpus


@pytest.fixture
def gpu_cluster(cluster, guest, driver):
    """A cluster with `hide_gpus`, whose server counts the GPUs of `harness/gpus.py` on each node."""
    cluster.configure(hide_gpus=True)
    cluster.count_gpus(COUNT)
    yield cluster
    cluster.drain()
    if guest.machine.openpbs:
        cluster.count_gpus(0)


@pytest.fixture
def swap(guest):
    """Gives the guest 256 MB of swap."""
    guest.load_modules("swap")
    guest.run("echo 256M >/sys/block/zram0/disksize && mkswap /dev/zram0 && swapon /dev/zram0")
    yield
    guest.run("swapoff /dev/zram0; echo 1 >/sys/block/zram0/reset")
