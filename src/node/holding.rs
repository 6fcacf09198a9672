//! Works out which CPUs and memory a job keeps from new jobs, even if its record is lost. This file
//! does no I/O.

use std::collections::BTreeMap;

use cpusetctl_linux::sets::{Cpus, Slots};
use cpusetctl_place::{Holder, Layout};

use crate::{
    LocalJob, Part, Phase,
    cgroup::Limits,
    machine::SlotMap,
    store::{Placement, Record, Run, State},
};

/// What the job keeps from new jobs. `in_kernel` is the CPUs of the job's cgroup, or `None` if the
/// job has no cgroup.
///
/// The job also keeps any CPU that is in its record but not in its cgroup, because `reconcile`
/// would give that CPU back to it. A job whose cgroup has been removed keeps no CPUs.
pub fn holder(job: &LocalJob, in_kernel: Option<Cpus>) -> Holder {
    let (record, stuck) = (job.record.as_ref(), job.phase() == Phase::Stuck);
    let is_promised = in_kernel.is_some() || job.is_recorded_as_unconfined();
    let mut layout = record
        .filter(|_| is_promised)
        .map(|record| record.placement.layout.clone())
        .unwrap_or_default();
    layout.cpus = layout.cpus.union(&in_kernel.unwrap_or_default());
    // Where the server grants only a count, the numbers in `units` are our own. They must not be
    // mistaken for slots that the server can grant to a later job too.
    if record.is_some_and(|record| record.placement.slots.is_empty()) {
        layout.units.clear();
    }
    if record
        .is_some_and(|record| record.state.has_lent_its_cpus() || record.placement.holds_no_cpus)
        && !stuck
    {
        layout.cpus = Cpus::default();
    }
    Holder {
        name: job.id.to_string(),
        layout,
        exclusive: record.is_some_and(|record| record.placement.exclusive),
        stuck,
    }
}

/// The placement of a job that has no record. `part` is what the server shows for the job on this
/// node. `limits` are those of the job's cgroup, and are empty if the job has no cgroup.
///
/// The placement names no cgroup, because the caller decides whether the job's tasks are to be
/// confined.
fn rebuilt_placement(part: &Part, limits: Limits, map: &SlotMap, now: u64) -> Placement {
    let Limits { cpus, mems, .. } = limits;
    let cpus = if cpus.is_empty() {
        part.slots.as_cpus()
    } else {
        cpus
    };
    let memory = mems
        .first()
        .filter(|_| part.memory > 0)
        .map(|node| (node, part.memory));
    Placement {
        since: now,
        slots: if part.run_count.is_none() {
            part.slots.clone()
        } else {
            Slots::default()
        },
        run_count: part.run_count,
        exclusive: part.exclusive,
        holds_no_cpus: part.holds_no_cpus,
        layout: Layout {
            units: pair_up(&part.slots, &cpus, map),
            cpus,
            mems,
            memory: memory.into_iter().collect(),
        },
        ..Placement::default()
    }
}

/// A record with the placement from `rebuilt_placement`. The job's owner is left empty.
pub fn rebuilt_record(part: &Part, limits: Limits, map: &SlotMap, now: u64) -> Record {
    let run = Run {
        began: now,
        was_already_running: true,
        ..Run::default()
    };
    let mut record = Record::of(run, rebuilt_placement(part, limits, map, now));
    if part.has_lent_its_cpus {
        record.state = State::Suspended;
    }
    record
}

/// Assigns one unit of `cpus` to each slot, for a job whose record doesn't say which slot has
/// which. Any assignment will do, provided that every call arrives at the same one. The result is
/// empty if the numbers of units and slots differ.
pub(crate) fn pair_up(slots: &Slots, cpus: &Cpus, map: &SlotMap) -> BTreeMap<u32, Cpus> {
    let units: Vec<_> = map
        .units
        .iter()
        .filter(|unit| unit.intersects(cpus))
        .cloned()
        .collect();
    if units.len() == slots.len() {
        slots.iter().zip(units).collect()
    } else {
        BTreeMap::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_job_holds_what_the_kernel_gives_it_and_what_it_was_promised() {
        for (phase, in_kernel, held) in [
            (Phase::Running, Some("1-2"), "0-2"),
            (Phase::Running, None, ""),
            (Phase::Starting, Some(""), "0-1"),
            (Phase::Unconfined, None, "0-1"),
            (Phase::Unrecorded, Some("3"), "3"),
            (Phase::Suspended, Some("0-1"), ""),
            (Phase::Stuck, Some("0-1"), "0-1"),
        ] {
            let holder = holder(&job_in(phase, 1, "0-1"), in_kernel.map(set));
            assert_eq!(
                (holder.layout.cpus, holder.stuck),
                (set(held), phase == Phase::Stuck),
                "{phase:?}"
            );
        }
    }

    #[test]
    fn a_job_that_has_asked_for_no_cpu_holds_none_of_those_that_it_may_use() {
        let job = job_in(Phase::Running, 1, "0-7");
        let job = with(job, |record| record.placement.holds_no_cpus = true);
        assert_eq!(holder(&job, Some(set("0-7"))).layout.cpus, set(""));
    }
}
