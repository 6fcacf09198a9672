//! Works out a job's state on this node from the server's description of the job. Pure.

use cpusetctl_linux::{cgroup::Limits, machine::SlotMap};
use cpusetctl_node::{
    LocalJob, MomBehaviour, Phase, holding,
    store::{Description, Record},
};
use cpusetctl_pbs::{Answer, Host, Job, JobState, ServerNode, Shown};

/// Builds a record for a running job that has none. `limits` are read from the job's cgroup, and
/// are empty if the job has no cgroup.
///
/// The record names no cgroup, because the caller decides whether the job's tasks are to be
/// confined.
pub fn rebuilt_record(job: &Job, host: &Host, limits: Limits, map: &SlotMap, now: u64) -> Record {
    let mut record = holding::rebuilt_record(&job.part_on(host), limits, map, now);
    record.placement.gpus = job.gpus_on(host);
    record.placement.published = matches!(job.shown_on(host), Shown::Published { .. });

    let request = job.vnodes.as_ref().map(|vnodes| vnodes.request());
    let share = job.share_on(host).unwrap_or_default().resident();
    let description = Description::new("", &job.queue, &request.unwrap_or_default(), share);
    record.run.description = description.on_hosts(&host.name, job.all_hosts());
    record.run.user = job.user.to_string();
    record.run.uid = job.uid;
    record.run.host = host.name.clone();
    record.run.started = job.start_time;
    record
}

/// Whether the job `local` is suspended. The first of these sources that is available decides:
///
/// 1. The job's record, if the mom tells us of each suspension.
/// 2. The job's state in `answer`, which is from `qstat`.
/// 3. `listing`, which is from `pbsnodes` and leaves a suspended job out.
/// 4. The other jobs in `all`. A job is taken to be suspended if a later job was given its CPUs.
pub fn is_suspended(
    local: &LocalJob,
    behaviour: MomBehaviour,
    answer: Option<&Answer<Job>>,
    listing: Option<&ServerNode>,
    all: &[LocalJob],
) -> bool {
    let Some(record) = &local.record else {
        return false;
    };
    let has_taken_its_cpus = |other: &Record| {
        other.placement.since > record.placement.since
            && other
                .placement
                .layout
                .cpus
                .intersects(&record.placement.layout.cpus)
    };
    match (answer, listing) {
        _ if behaviour.reports_suspension => local.phase() == Phase::Suspended,
        (Some(Answer::Found(job)), _) => job.state == JobState::Suspended,
        (Some(Answer::Unknown), _) => false,
        (_, Some(listing)) => !listing.lists(&local.id) && local.phase() != Phase::Stuck,
        (_, None) => all
            .iter()
            .filter_map(|other| other.record.as_ref())
            .any(has_taken_its_cpus),
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_node::testing::*;
    use cpusetctl_pbs::test_job;

    use super::*;
    use crate::testing::*;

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
                super::is_suspended(
                    &job,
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
            let is_suspended = super::is_suspended(
                &job_in(phase, 1, "0"),
                COUNTS,
                Some(&found(1, "S", "0")),
                None,
                &[],
            );
            assert_eq!(is_suspended, phase == Phase::Suspended);
        }
    }
}
