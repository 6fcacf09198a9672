//! Made-up jobs and a made-up machine, for the tests of this crate and of the crates that use it.
//! Nothing here touches the system.

use std::{path::PathBuf, sync::LazyLock};

use cpusetctl_linux::{
    sets::{Cpus, Set},
    ticket::Ticket,
};
use cpusetctl_place::{Layout, MemoryNodes, Mode, Policy};

use crate::{
    JobId, LocalJob, MomBehaviour, Phase,
    cgroup::{Hierarchy, JobCgroup, Limits, Version},
    machine::{self, Machine, SlotKind, SlotMap},
    store::{Record, State},
};

pub const HOST: &str = "n1";
pub const UID: u32 = 1000;
pub const PHASES: [Phase; 7] = [
    Phase::Starting,
    Phase::Running,
    Phase::Suspended,
    Phase::Ending,
    Phase::Stuck,
    Phase::Unconfined,
    Phase::Unrecorded,
];
pub const EXACT: Policy = Policy {
    mode: Mode::Exact,
    may_deviate: false,
    mems: MemoryNodes::Local,
    threads: cpusetctl_place::ThreadsPerCore::All,
};
pub const ALIGN: Policy = Policy {
    mode: Mode::Align,
    may_deviate: true,
    ..EXACT
};
pub const SLOTS: MomBehaviour = MomBehaviour {
    grants_slots: true,
    reports_suspension: false,
    may_make_cgroups: true,
    republishes: false,
};
pub const COUNTS: MomBehaviour = MomBehaviour {
    grants_slots: false,
    reports_suspension: true,
    may_make_cgroups: false,
    republishes: true,
};

/// Two NUMA nodes of four CPUs and 8 GiB.
pub static MACHINE: LazyLock<Machine> =
    LazyLock::new(|| machine::from_description("pack:2 [numa(memory=8GiB)] core:4 pu:1").unwrap());

pub fn slot_map() -> SlotMap {
    SlotMap::new(&MACHINE, SlotKind::Os, &Cpus::default())
}

pub fn set<K>(list: &str) -> Set<K> {
    list.parse().unwrap()
}

pub fn id(number: u32) -> JobId {
    format!("{number}.srv").parse().unwrap()
}

pub fn limits(cpus: &str) -> Limits {
    Limits {
        cpus: set(cpus),
        mems: set("0"),
        memory: None,
    }
}

pub fn cgroup_path(id: &JobId) -> PathBuf {
    format!("/jobs/{id}").into()
}

pub fn cgroup(id: &JobId) -> JobCgroup {
    JobCgroup::at(&Hierarchy::new(Version::V2, "/nowhere"), cgroup_path(id))
}

/// A job in that phase, on the slots and CPUs in `list`, such as `0-3`. A job with a higher
/// `number` has started later.
pub fn job_in(phase: Phase, number: u32, list: &str) -> LocalJob {
    let (id, cpus) = (id(number), set(list));
    let units = Cpus::iter(&cpus)
        .map(|cpu| (cpu, set(&cpu.to_string())))
        .collect();
    let has_cgroup = phase != Phase::Unconfined;
    let mut record = Record::new("user", Some(UID), HOST, u64::from(number) * 1_000_000_000);
    record.placement.slots = set(list);
    record.placement.layout = Layout {
        cpus,
        mems: set("0"),
        units,
        ..Layout::default()
    };
    record.placement.cgroup = has_cgroup.then(|| cgroup_path(&id));
    record.placement.mom_had_it = true;
    record.state = match phase {
        Phase::Suspended => State::Suspended,
        Phase::Ending => State::Active.ending(None),
        Phase::Stuck => State::Stuck {
            cache_reclaimer: None,
        },
        _ => State::Active,
    };
    let ticket = phase.is_settled().then_some(Ticket {
        uid: Some(UID),
        ..Ticket::default()
    });
    let cgroup = has_cgroup.then(|| (cgroup(&id), u64::from(number)));
    LocalJob::new(
        id,
        Some(record).filter(|_| phase != Phase::Unrecorded),
        ticket,
        cgroup,
    )
}

pub fn with(mut job: LocalJob, change: impl FnOnce(&mut Record)) -> LocalJob {
    change(job.record.as_mut().unwrap());
    job
}
