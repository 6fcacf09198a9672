//! What a job holds, also where its record doesn't say. Pure.

use std::collections::BTreeMap;

use super::{Habits, LocalJob, Phase};
use crate::{
    cgroup::Limits,
    machine::SlotMap,
    pbs::{Answer, Host, Job, ServerNode, Shown},
    placement::{Holder, Layout},
    sets::{Cpus, Slots},
    store::{Description, Record},
};

/// What the job keeps from others: the CPUs of its cgroup, which are `in_kernel` if it has one, and
/// any that its record promises besides, which `reconcile` would give back.
pub fn holder(job: &LocalJob, in_kernel: Option<Cpus>) -> Holder {
    let (record, stuck) = (job.record.as_ref(), job.phase() == Phase::Stuck);
    let is_promised = in_kernel.is_some() || job.is_recorded_as_unconfined();
    let mut layout = record
        .filter(|_| is_promised)
        .map(|record| record.placement.layout.clone())
        .unwrap_or_default();
    layout.cpus = layout.cpus.union(&in_kernel.unwrap_or_default());
    // Units that are only numbered are no slots that a later job could be given too.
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

/// A record for a job that has none, from the server's description and the limits of its cgroup,
/// which are empty without one. It names no cgroup: whether the job's tasks are to be confined is
/// the caller's to say.
pub fn rebuilt_record(job: &Job, host: &Host, limits: Limits, map: &SlotMap, now: u64) -> Record {
    let Limits { cpus, mems, .. } = limits;
    let cpus = if cpus.is_empty() {
        host.slots.literally()
    } else {
        cpus
    };
    let mut record = Record::new(&job.user, job.uid, &host.name, now);
    record.placement.exclusive = job.exclusive;
    record.placement.gpus = job.gpus_on(host);
    record.placement.published = matches!(job.shown_on(host), Shown::Published { .. });
    match &job.vnodes {
        None => record.placement.slots = host.slots.clone(),
        Some(vnodes) => {
            record.placement.run_count = Some(vnodes.run_count);
            if job.state == "S" {
                record.state = record.state.suspended();
            }
            // A job with no CPUs on this host may use all of them.
            record.placement.holds_no_cpus = host.count == 0 && !job.exclusive;
            record.placement.exclusive |= host.count == 0;
        }
    }
    let bytes = job.memory_on(host);
    let request = job.vnodes.as_ref().map(|vnodes| vnodes.request());
    let share = job.share_on(host).unwrap_or_default().resident();
    record.run.description = Description::new("", &job.queue, &request.unwrap_or_default(), share)
        .on_hosts(&host.name, job.all_hosts());
    (record.run.started, record.run.is_late) = (job.start_time, true);
    let memory = mems.first().filter(|_| bytes > 0).map(|node| (node, bytes));
    record.placement.layout = Layout {
        units: pair_up(&host.slots, &cpus, map),
        cpus,
        mems,
        memory: memory.into_iter().collect(),
    };
    record
}

/// Which slot has which unit, for a job that we didn't place. Any pairing will do, as long as every
/// caller arrives at the same. It is empty if the CPUs are not one unit for each slot.
pub fn pair_up(slots: &Slots, cpus: &Cpus, map: &SlotMap) -> BTreeMap<u32, Cpus> {
    let units: Vec<_> = map
        .units
        .iter()
        .filter(|unit| unit.is_subset(cpus))
        .cloned()
        .collect();
    if units.len() == slots.len() {
        slots.iter().zip(units).collect()
    } else {
        BTreeMap::new()
    }
}

impl LocalJob {
    /// Where the mom doesn't report suspensions, `qstat`'s answer tells. Failing that, `pbsnodes`
    /// does, by dropping the job from `listing`. With neither, the sign is that a later job was
    /// given its CPUs.
    pub fn is_suspended(
        &self,
        habits: Habits,
        answer: Option<&Answer<Job>>,
        listing: Option<&ServerNode>,
        all: &[Self],
    ) -> bool {
        let Some(record) = &self.record else {
            return false;
        };
        let has_taken_over = |other: &Record| {
            other.placement.since > record.placement.since
                && other
                    .placement
                    .layout
                    .cpus
                    .intersects(&record.placement.layout.cpus)
        };
        match (answer, listing) {
            _ if habits.reports_suspension => self.phase() == Phase::Suspended,
            (Some(Answer::Found(job)), _) => job.state == "S",
            (Some(Answer::Unknown), _) => false,
            (_, Some(listing)) => !listing.lists(&self.id) && self.phase() != Phase::Stuck,
            (_, None) => all
                .iter()
                .filter_map(|other| other.record.as_ref())
                .any(has_taken_over),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{lifecycle::testing::*, pbs::test_job};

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

    #[test]
    fn a_rebuilt_record_has_the_kernels_cpus_and_the_servers_slots_or_run_count() {
        let rebuilt = |attributes: &[(&str, &str)], cpus: &str| {
            let job = test_job(attributes);
            rebuilt_record(
                &job,
                &job.exec_host.0[0],
                Limits {
                    cpus: set(cpus),
                    mems: set("1"),
                    memory: None,
                },
                &slot_map(),
                1,
            )
        };
        let record = rebuilt(
            &[("exec_host", "n1/0-1"), ("Resource_List.mem", "1kb")],
            "4-5",
        );
        assert_eq!(
            (record.placement.slots, record.placement.run_count),
            (set("0-1"), None)
        );
        assert_eq!(
            record.placement.layout.units,
            [(0, set("4")), (1, set("5"))].into()
        );
        assert_eq!(record.placement.layout.memory, [(1, 1024)].into());
        assert_eq!(
            rebuilt(&[("exec_host", "n1/2")], "").placement.layout.cpus,
            set("2")
        );

        for (count, is_exclusive) in [("2", false), ("0", true)] {
            let (host, vnode) = (format!("n1/0*{count}"), format!("(n1:ncpus={count})"));
            let record = rebuilt(
                &[
                    ("exec_host", &host),
                    ("exec_vnode", &vnode),
                    ("run_count", "3"),
                    ("job_state", "S"),
                ],
                "4-5",
            );
            assert_eq!(
                (
                    record.placement.run_count,
                    record.state.has_lent_its_cpus(),
                    record.placement.exclusive
                ),
                (Some(3), true, is_exclusive)
            );
            assert!(record.placement.slots.is_empty() && record.placement.layout.memory.is_empty());
        }
    }

    #[test]
    fn a_suspension_is_known_from_the_best_source_that_answers() {
        let job = job_in(Phase::Running, 2, "0-1");
        let is_suspended =
            |answer: Option<Answer<Job>>, listed: Option<&[u32]>, other: LocalJob| {
                job.is_suspended(
                    SLOTS,
                    answer.as_ref(),
                    listed.map(listing).as_ref(),
                    &[job.clone(), other],
                )
            };
        let later = |cpus| job_in(Phase::Running, 3, cpus);
        assert!(is_suspended(
            Some(found(2, "S", "0-1")),
            Some(&[2]),
            later("2")
        ));
        assert!(!is_suspended(
            Some(found(2, "R", "0-1")),
            Some(&[]),
            later("0")
        ));
        assert!(!is_suspended(Some(Answer::Unknown), Some(&[]), later("0")));
        assert!(is_suspended(Some(Answer::Refused), Some(&[]), later("2")));
        assert!(!is_suspended(Some(Answer::Refused), Some(&[2]), later("0")));
        assert!(is_suspended(None, None, later("0")));
        assert!(
            !is_suspended(None, None, later("2"))
                && !is_suspended(None, None, job_in(Phase::Running, 1, "0"))
        );
        for phase in PHASES {
            let is_suspended =
                job_in(phase, 1, "0").is_suspended(COUNTS, Some(&found(1, "S", "0")), None, &[]);
            assert_eq!(is_suspended, phase == Phase::Suspended);
        }
    }
}
