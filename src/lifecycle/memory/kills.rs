//! Tells that the kernel has killed processes of a job for memory, why, and what to ask for.

use crate::{
    cgroup::MemoryUsage,
    pbs::JobId,
    store::Record,
    sys::oom::{self, Shortage, Victim},
    text::{printable, size},
};

pub struct Kills {
    pub count: u64,
    /// Those that the kernel's log still has, the first first.
    victims: Vec<Victim>,
}

impl Kills {
    /// `None` if the kernel doesn't count. Without a memory controller its log is all there is.
    pub fn read(record: &Record, usage: MemoryUsage) -> Option<Self> {
        let on_the_node = match usage.oom_kills {
            Some(0) => 0,
            Some(_) => u64::MAX,
            None => oom::kill_count()?.saturating_sub(record.oom_kills_before?),
        };
        let mut victims = oom::last_victims(on_the_node);
        victims.retain(|victim| {
            Some(victim.uid) == record.uid && Some(victim.oom_score_adj) == record.oom_score_adj
        });
        let count = usage.oom_kills.unwrap_or(victims.len() as u64);
        // An earlier job of the user's can have had the same score.
        let earlier = victims.len().saturating_sub(count as usize);
        victims.drain(..earlier);
        Some(Self { count, victims })
    }

    /// One line. `option` is how a user asks for memory. Pure.
    pub fn explain(&self, id: &JobId, record: &Record, usage: MemoryUsage, option: &str) -> String {
        // Those that die with the whole job have no cause of their own.
        let victim = self
            .victims
            .iter()
            .rfind(|victim| victim.shortage.is_some())
            .or(self.victims.first());
        let whom = match (victim, self.count) {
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
        let (cause, is_own_limit) = match victim.and_then(|victim| victim.shortage.as_ref()) {
            Some(Shortage::Limit(cgroup)) if cgroup.iter().any(|name| name == id.as_str()) => {
                (OWN_LIMIT.to_owned(), true)
            }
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
            oom_score_adj: 0,
            shortage,
        };
        let usage = MemoryUsage {
            peak: peak.map(|peak| peak << 20),
            ..MemoryUsage::default()
        };
        Kills {
            count: 1,
            victims: vec![victim],
        }
        .explain(&id(1), &record, usage, "mem=")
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
