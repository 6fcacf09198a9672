//! Finds out whether the kernel has killed processes of a job for memory.

use std::path::Path;

use crate::{
    JobId,
    cgroup::MemoryUsage,
    store::Record,
    sys::oom::{self, Victim},
};

pub struct Kills {
    /// How many killed processes were certainly the job's.
    pub count: u64,
    /// The last killed process that the kernel's log still describes. If `count` is 0, this is a
    /// process of the job's owner, which may or may not have been in the job.
    pub victim: Option<Victim>,
}

/// A job that has lost processes for memory, as it was at its end.
pub struct Killed<'a> {
    pub id: &'a JobId,
    pub record: &'a Record,
    pub kills: &'a Kills,
    pub usage: MemoryUsage,
    /// A lower bound on the job's peak, from `samples::peak_without_cache`.
    pub at_least: Option<u64>,
    /// The bytes that all jobs on this host may have together.
    pub capacity: Option<u64>,
}

impl Kills {
    /// `None` if the job has lost no process, as far as we can tell. If the job has no memory
    /// cgroup to count its kills, the kernel's log is the only source.
    pub fn read(id: &JobId, record: &Record, usage: MemoryUsage) -> Option<Self> {
        let on_the_node = match usage.oom_kills {
            Some(0) => return None,
            Some(_) => u64::MAX,
            None => oom::kill_count()?.saturating_sub(record.run.oom_kills_before?),
        };
        Self::among(
            oom::last_victims(on_the_node),
            id,
            record.run.uid,
            usage.oom_kills,
        )
    }

    /// Picks the job's processes from the `victims` in the kernel's log. `counted` is the number of
    /// kills according to the job's memory cgroup.
    ///
    /// A victim is the job's if it was in the job's memory cgroup. If the job has none, a victim is
    /// the job's if it belonged to the job's owner, and the job itself asked for the memory that
    /// ran out.
    fn among(
        victims: Vec<Victim>,
        id: &JobId,
        uid: Option<u32>,
        counted: Option<u64>,
    ) -> Option<Self> {
        let is_owners = |victim: &Victim| counted.is_none() && Some(victim.uid) == uid;
        let is_jobs = |victim: &Victim| {
            victim.cause.as_ref().is_some_and(|cause| {
                let cgroup = cause.victim_memory_cgroup.as_deref();
                cgroup.is_some_and(|cgroup| is_of_job(cgroup, id))
                    || is_owners(victim) && cause.requester_cpuset == id.as_str()
            })
        };
        let (mut own, mut others): (Vec<_>, Vec<_>) = victims.into_iter().partition(is_jobs);
        others.retain(is_owners);
        let count = counted.unwrap_or(own.len() as u64);
        let victim = own.pop().or(others.pop());
        (count > 0 || victim.is_some()).then_some(Self { count, victim })
    }
}

/// Whether this cgroup is the job's, or lies below the job's. We, Torque and OpenPBS all name a
/// job's cgroup after the job's id.
pub fn is_of_job(cgroup: &Path, id: &JobId) -> bool {
    cgroup.iter().any(|name| name == id.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sys::oom::Shortage, testing::*};

    #[test]
    fn a_victim_is_a_jobs_by_its_memory_cgroup_or_else_by_its_user_and_who_asked() {
        for (uid, asker, cgroup, counted, expected) in [
            (0, "2.srv", "/jobs/1.srv/task", Some(3), Some((3, true))),
            (UID, "1.srv", "/jobs/2.srv", Some(1), Some((1, false))),
            (UID, "1.srv", "/", None, Some((1, true))),
            (UID, "2.srv", "/", None, Some((0, true))),
            (UID + 1, "1.srv", "/", None, None),
        ] {
            let victim = Victim {
                pid: 7,
                name: String::new(),
                uid,
                resident: None,
                cause: Some(oom::Cause {
                    shortage: Shortage::Host,
                    requester_cpuset: asker.into(),
                    victim_memory_cgroup: Some(cgroup.into()),
                }),
            };
            let kills = Kills::among(vec![victim], &id(1), Some(UID), counted);
            let found = kills.map(|kills| (kills.count, kills.victim.is_some()));
            assert_eq!(found, expected, "{uid} {asker} {cgroup}");
        }
    }
}
