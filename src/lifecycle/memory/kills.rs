//! Tells that the kernel has killed processes of a job for memory, why, and what to ask for.

use std::path::Path;

use crate::{
    cgroup::MemoryUsage,
    pbs::JobId,
    store::Record,
    sys::oom::{self, Shortage, Victim},
    text::{printable, size},
};

pub struct Kills {
    /// How many processes the job has lost for certain.
    pub count: u64,
    /// The last one whose cause the kernel's log still has. If `count` is 0, it is a process of the
    /// job's owner that may have been the job's.
    victim: Option<Victim>,
}

impl Kills {
    /// `None` if there is nothing to tell. Without a memory controller the kernel's log is all there is.
    pub fn read(id: &JobId, record: &Record, usage: MemoryUsage) -> Option<Self> {
        let on_the_node = match usage.oom_kills {
            Some(0) => return None,
            Some(_) => u64::MAX,
            None => oom::kill_count()?.saturating_sub(record.oom_kills_before?),
        };
        Self::among(
            oom::last_victims(on_the_node),
            id,
            record.uid,
            usage.oom_kills,
        )
    }

    /// `counted` is the memory controller's figure for the job. Pure.
    fn among(
        victims: Vec<Victim>,
        id: &JobId,
        uid: Option<u32>,
        counted: Option<u64>,
    ) -> Option<Self> {
        let is_owners = |victim: &Victim| counted.is_none() && Some(victim.uid) == uid;
        let is_jobs = |victim: &Victim| {
            victim.cause.as_ref().is_some_and(|cause| {
                let cgroup = cause.victims_memory_cgroup.as_deref();
                cgroup.is_some_and(|cgroup| is_of_job(cgroup, id))
                    || is_owners(victim) && cause.askers_cpuset == id.as_str()
            })
        };
        let (mut own, mut others): (Vec<_>, Vec<_>) = victims.into_iter().partition(is_jobs);
        others.retain(is_owners);
        let count = counted.unwrap_or(own.len() as u64);
        let victim = own.pop().or(others.pop());
        (count > 0 || victim.is_some()).then_some(Self { count, victim })
    }

    /// One line. `option` is how a user asks for memory. Pure.
    pub fn explain(&self, id: &JobId, record: &Record, usage: MemoryUsage, option: &str) -> String {
        let victim = self.victim.as_ref();
        let whom = match (victim, self.count) {
            (Some(Victim { pid, name, .. }), 0) => {
                return format!(
                    "job {id}: while it ran, the kernel killed its owner's process {pid} ({}) on {} for lack of memory. \
                     That may have been one of this job's",
                    printable(name),
                    record.host
                );
            }
            (Some(Victim { pid, name, .. }), _) => {
                format!("its process {pid} ({})", printable(name))
            }
            (None, 1) => "one of its processes".to_owned(),
            (None, _) => "several of its processes".to_owned(),
        };
        let (asked, limit) = (
            record.layout.promised(),
            record.memory_limit.map(|limit| limit.bytes),
        );
        // v1 doesn't tell, but its peak is then the limit.
        let is_at_limit = || {
            usage
                .peak
                .zip(limit)
                .is_some_and(|(peak, limit)| peak >= limit - limit / 64)
        };
        let has_met_limit = usage.has_met_its_limit.unwrap_or_else(is_at_limit);
        let shortage = victim.and_then(|victim| Some(&victim.cause.as_ref()?.shortage));
        let (cause, is_own_limit) = match shortage {
            Some(Shortage::Limit(cgroup)) if is_of_job(cgroup, id) => (OWN_LIMIT.to_owned(), true),
            Some(Shortage::Limit(_)) => (
                ": the host was full, as far as jobs may fill it".to_owned(),
                false,
            ),
            Some(Shortage::Nodes(nodes)) => (format!(": NUMA node {nodes} was full"), false),
            Some(Shortage::Host) => (": the host was full".to_owned(), false),
            None if has_met_limit => (OWN_LIMIT.to_owned(), true),
            None => (String::new(), false),
        };
        let allowed = match (limit, asked) {
            (Some(limit), _) => format!("Its limit there was {}", size(limit)),
            (None, 0) => "It asked for no memory".to_owned(),
            (None, _) => format!("It asked for {} there", size(asked)),
        };
        let peak = usage.peak.map_or("unknown".to_owned(), size);
        let most = usage.peak.unwrap_or(0).max(limit.unwrap_or(asked));
        let advice = match usage.peak {
            Some(peak) if !is_own_limit && peak < asked => {
                "It kept to its request: run it again, and tell an admin".to_owned()
            }
            _ if most == 0 => format!("Next time ask for all that it needs, with {option}"),
            _ => format!(
                "Next time ask for twice as much ({} there), with {option}",
                size(most.saturating_mul(2))
            ),
        };
        format!(
            "job {id}: the kernel killed {whom} on {} for lack of memory{cause}. {allowed}, and its peak was {peak}. {advice}",
            record.host
        )
    }
}

/// Every manager of cgroups names a job's cgroup after its id.
fn is_of_job(cgroup: &Path, id: &JobId) -> bool {
    cgroup.iter().any(|name| name == id.as_str())
}

const OWN_LIMIT: &str = ": the job went over its own limit";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cgroup::MemoryLimit,
        lifecycle::{Phase, testing::*},
    };

    /// The sizes are in megabytes.
    fn told(shortage: Option<Shortage>, limit: Option<u64>, peak: Option<u64>) -> String {
        let mut record = job_in(Phase::Running, 1, "0").record.unwrap();
        record.memory_limit = limit.map(|limit| MemoryLimit {
            bytes: limit << 20,
            swap: Some(0),
        });
        record
            .layout
            .memory
            .extend(limit.map(|limit| (0, limit << 20)));
        let victim = Victim {
            pid: 7,
            name: "a\x1b".into(),
            uid: UID,
            cause: shortage.map(|shortage| oom::Cause {
                shortage,
                askers_cpuset: String::new(),
                victims_memory_cgroup: None,
            }),
        };
        let usage = MemoryUsage {
            peak: peak.map(|peak| peak << 20),
            ..MemoryUsage::default()
        };
        Kills {
            count: 1,
            victim: Some(victim),
        }
        .explain(&id(1), &record, usage, "mem=")
    }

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
                cause: Some(oom::Cause {
                    shortage: Shortage::Host,
                    askers_cpuset: asker.into(),
                    victims_memory_cgroup: Some(cgroup.into()),
                }),
            };
            let kills = Kills::among(vec![victim], &id(1), Some(UID), counted);
            let found = kills.map(|kills| (kills.count, kills.victim.is_some()));
            assert_eq!(found, expected, "{uid} {asker} {cgroup}");
        }
    }

    #[test]
    fn the_line_has_host_cause_limit_peak_and_what_to_ask_for() {
        assert_eq!(
            told(
                Some(Shortage::Limit("/jobs/1.srv".into())),
                Some(100),
                Some(100)
            ),
            "job 1.srv: the kernel killed its process 7 (a\\u{1b}) on n1 for lack of memory: the job went over its own limit. \
             Its limit there was 100mb, and its peak was 100mb. Next time ask for twice as much (200mb there), with mem="
        );
    }

    #[test]
    fn each_cause_is_told_from_the_others_and_none_is_made_up() {
        for (shortage, limit, peak, words) in [
            (
                Some(Shortage::Limit("/jobs".into())),
                Some(100),
                Some(60),
                ["host was full, as far as", "kept to its request"],
            ),
            (
                Some(Shortage::Nodes("0".into())),
                None,
                Some(900),
                ["NUMA node 0 was full", "(1800mb there)"],
            ),
            (
                Some(Shortage::Host),
                None,
                None,
                [
                    "host was full. It asked for no memory",
                    "unknown. Next time ask for all",
                ],
            ),
            (
                None,
                Some(100),
                Some(100),
                ["its own limit", "(200mb there)"],
            ),
            (
                None,
                Some(100),
                Some(60),
                ["lack of memory. Its limit", "kept to its request"],
            ),
        ] {
            let line = told(shortage, limit, peak);
            assert!(words.iter().all(|words| line.contains(words)), "{line}");
        }
    }
}
