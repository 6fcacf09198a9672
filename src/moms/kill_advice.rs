//! What a job's owner is told after a kill for memory: the cause, and what to do next time. Pure.

use cpusetctl_linux::{
    sys::oom::{Shortage, Victim},
    text::{printable, size, size_between},
};
use cpusetctl_node::memory::kills::{Killed, is_of_job};
use cpusetctl_pbs::more_memory::MoreMemory;

/// Why the kernel had no memory for the job.
enum Cause<'a> {
    OwnLimit,
    /// The job has bound its own memory to these NUMA nodes, as with `numactl --membind`.
    OwnPolicy(&'a str),
    /// The host or a NUMA node was full, which other jobs can have caused. The text says which.
    Shared(String),
    Unknown,
}

/// The line for the job's output and for syslog.
pub fn explain(job: &Killed) -> String {
    let (id, host) = (job.id, &job.record.run.host);
    let whom = match (&job.kills.victim, job.kills.count) {
        (Some(Victim { pid, name, .. }), 0) => {
            return format!(
                "job {id}: while it ran, the kernel killed its owner's process {pid} ({}) on {host} for lack of memory. \
                     That may have been one of this job's",
                printable(name),
            );
        }
        (Some(Victim { pid, name, .. }), 1) => format!("its process {pid} ({})", printable(name)),
        (Some(Victim { pid, name, .. }), count) => {
            let (name, others) = (printable(name), count - 1);
            format!("its process {pid} ({name}) and {others} more")
        }
        (None, 1) => "one of its processes".to_owned(),
        (None, _) => "several of its processes".to_owned(),
    };
    let cause = self::cause(job);
    let why = match &cause {
        Cause::OwnLimit => ": the job went over its own limit".to_owned(),
        Cause::OwnPolicy(nodes) => {
            format!(": the job had bound its memory to NUMA node {nodes}, which was full")
        }
        Cause::Shared(what) => format!(": {what}"),
        Cause::Unknown => String::new(),
    };
    let allowed = match (limit(job), asked(job)) {
        (Some(limit), 0) => format!(
            "It asked for no memory, so its limit there was {}",
            size(limit)
        ),
        (Some(limit), _) => format!("Its limit there was {}", size(limit)),
        (None, 0) => "It asked for no memory".to_owned(),
        (None, asked) => format!("It asked for {} there", size(asked)),
    };
    // The kernel kills at a job's limit only after it has dropped all the file cache that it can. So
    // the peak is then exact.
    let peak = match (&cause, job.usage.peak) {
        (Cause::OwnLimit, Some(peak)) => size(peak),
        _ => size_between(least(job), job.usage.most()),
    };
    format!(
        "job {id}: the kernel killed {whom} on {host} for lack of memory{why}. {allowed}, and its peak was {peak}. {}",
        advice(job, &cause)
    )
}

fn cause<'a>(job: &Killed<'a>) -> Cause<'a> {
    let victim = job.kills.victim.as_ref();
    let Some(logged) = victim.and_then(|victim| victim.cause.as_ref()) else {
        // The kernel's log has lost the cause, so the cgroup's counters have to tell. v1 has no
        // counter for meeting the limit, but the job's peak then equals the limit.
        let sizes = job.usage.peak.zip(limit(job));
        let is_at_limit = sizes.is_some_and(|(peak, limit)| peak >= limit - limit / 64);
        return match job.usage.has_met_its_limit.unwrap_or(is_at_limit) {
            true => Cause::OwnLimit,
            false => Cause::Unknown,
        };
    };
    match &logged.shortage {
        Shortage::Limit(cgroup) if is_of_job(cgroup, job.id) => Cause::OwnLimit,
        Shortage::Limit(_) => {
            Cause::Shared("the host was full, as far as jobs may fill it".to_owned())
        }
        Shortage::Policy(nodes) if logged.requester_cpuset == job.id.as_str() => {
            Cause::OwnPolicy(nodes)
        }
        Shortage::Policy(nodes) | Shortage::Nodes(nodes) => {
            Cause::Shared(format!("NUMA node {nodes} was full"))
        }
        Shortage::Host => Cause::Shared("the host was full".to_owned()),
    }
}

fn advice(job: &Killed, cause: &Cause) -> String {
    let allowed = limit(job).unwrap_or(0).max(asked(job));
    let (least, most) = (least(job).unwrap_or(0), job.usage.most());
    let has_kept_within = limit(job).is_some() || most.is_some_and(|most| most <= allowed);
    match cause {
        Cause::OwnPolicy(_) => {
            "Next time bind it to more nodes, or use numactl --preferred in place of --membind"
                .to_owned()
        }
        Cause::OwnLimit => ask_for_twice(job, allowed.max(job.usage.peak.unwrap_or(0))),
        _ if has_kept_within && allowed > 0 => {
            "It kept to that: run it again, and tell an admin".to_owned()
        }
        // Only file cache is known to have taken the job over its request. The kernel drops cache
        // before it kills, so cache is no sign that the job needed more.
        _ if least <= allowed && allowed > 0 => {
            "Nothing shows that it needed more than that: run it again, and tell an admin"
                .to_owned()
        }
        _ if least == 0 && most.is_none() => {
            "Next time ask for all the memory that it needs".to_owned()
        }
        _ => ask_for(job, most.unwrap_or(0).max(least.saturating_mul(2)), least),
    }
}

fn ask_for_twice(job: &Killed, held: u64) -> String {
    ask_for(job, held.saturating_mul(2), held)
}

/// Advises `bytes` for a job that has `held` so much. The advice is cut to what this host has for
/// jobs, unless that is less than a quarter above `held`. The job then needs a larger host.
fn ask_for(job: &Killed, bytes: u64, held: u64) -> String {
    let swap = job
        .record
        .placement
        .memory_limit
        .and_then(|limit| limit.swap);
    let swaps = swap.zip(job.usage.swap_peak);
    let is_out_of_swap = swaps.is_some_and(|(limit, used)| limit > 0 && used >= limit / 8 * 7);
    let capacity = job.capacity.filter(|_| !is_out_of_swap).unwrap_or(u64::MAX);
    let (bytes, caveat) = match capacity >= held.saturating_add(held / 4) {
        true => (bytes.min(capacity >> 20 << 20), ""),
        false => (bytes, ", which takes a larger host than this one"),
    };
    let description = &job.record.run.description;
    let more = MoreMemory {
        bytes,
        asked: asked(job),
        is_out_of_swap,
        cpus_here: job.record.cpu_count(),
        host_count: description.host_count.unwrap_or(1) as usize,
    };
    let request = description.whole_request();
    match request.and_then(|request| more.flag(request)) {
        Some(flag) => format!("Next time ask for more{caveat}: {flag}"),
        None if is_out_of_swap => "Next time ask for twice as much with swap".to_owned(),
        None => format!("Next time ask for {} there{caveat}", size(bytes)),
    }
}

fn limit(job: &Killed) -> Option<u64> {
    job.record.placement.memory_limit.map(|limit| limit.bytes)
}

/// The bytes that the job asked for on this host, or 0. A limit from `default_memory` is no request.
fn asked(job: &Killed) -> u64 {
    job.record.run.description.memory_request.unwrap_or(0)
}

/// The most bytes that the job is known to have held, without file cache.
fn least(job: &Killed) -> Option<u64> {
    let victims = job.kills.victim.as_ref().and_then(|victim| victim.resident);
    job.at_least.max(victims)
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::{
        cgroup::{MemoryLimit, MemoryUsage},
        sys::oom,
    };
    use cpusetctl_node::{
        memory::kills::Kills,
        store::{Description, Record},
    };

    use super::*;

    /// The sizes are in megabytes, on a host that has 1,000 for jobs.
    #[derive(Default)]
    struct Case {
        shortage: Option<Shortage>,
        asker: &'static str,
        request: &'static str,
        asked: u64,
        other_victims: u64,
        limit: Option<u64>,
        swap: u64,
        least: Option<u64>,
        peak: Option<u64>,
    }

    fn told(case: Case) -> String {
        let bytes = |megabytes: Option<u64>| megabytes.map(|megabytes| megabytes << 20);
        let mut record = Record::new("user", Some(1000), "n1", 0);
        record.run.description = Description::new("", "", case.request, case.asked << 20);
        record.placement.memory_limit = bytes(case.limit).map(|bytes| MemoryLimit {
            bytes,
            swap: Some(case.swap << 20),
        });
        let victim = Victim {
            pid: 7,
            name: "a\x1b".into(),
            uid: 1000,
            resident: bytes(case.least),
            cause: case.shortage.map(|shortage| oom::Cause {
                shortage,
                requester_cpuset: case.asker.into(),
                victim_memory_cgroup: None,
            }),
        };
        explain(&Killed {
            id: &"1.srv".parse().unwrap(),
            record: &record,
            kills: &Kills {
                count: 1 + case.other_victims,
                victim: Some(victim),
            },
            usage: MemoryUsage {
                peak: bytes(case.peak),
                swap_peak: Some(case.swap << 20),
                ..MemoryUsage::default()
            },
            at_least: None,
            capacity: Some(1000 << 20),
        })
    }

    fn at_own_limit(request: &'static str, asked: u64, limit: u64) -> Case {
        Case {
            shortage: Some(Shortage::Limit("/jobs/1.srv".into())),
            request,
            asked,
            limit: Some(limit),
            peak: Some(limit),
            ..Case::default()
        }
    }

    fn on_full_host(asked: u64, least: u64, peak: u64) -> Case {
        Case {
            shortage: Some(Shortage::Host),
            request: if asked > 0 { "mem=100mb" } else { "nodes=1" },
            asked,
            least: Some(least),
            peak: Some(peak),
            ..Case::default()
        }
    }

    #[test]
    fn the_line_has_host_cause_limit_peak_and_the_flag_to_paste() {
        assert_eq!(
            told(at_own_limit("mem=100mb", 100, 100)),
            "job 1.srv: the kernel killed its process 7 (a\\u{1b}) on n1 for lack of memory: the job went over its own limit. \
             Its limit there was 100mb, and its peak was 100mb. Next time ask for more: -l mem=200mb"
        );
        let of_three = told(Case {
            other_victims: 2,
            ..at_own_limit("mem=100mb", 100, 100)
        });
        assert!(of_three.contains(") and 2 more on n1"), "{of_three}");
    }

    #[test]
    fn the_advice_follows_from_the_cause_and_from_what_the_job_is_known_to_have_held() {
        let bound = |asker| Case {
            shortage: Some(Shortage::Policy("0".into())),
            asker,
            ..on_full_host(100, 50, 60)
        };
        for (case, words) in [
            (
                at_own_limit("vmem=100mb", 100, 100),
                &[": -l vmem=200mb"][..],
            ),
            (
                Case {
                    swap: 200,
                    ..at_own_limit("mem=100mb,vmem=300mb", 100, 100)
                },
                &[": -l vmem=600mb"],
            ),
            (
                at_own_limit("nodes=1", 0, 50),
                &[
                    "asked for no memory, so its limit there was 50mb",
                    ": -l mem=100mb",
                ],
            ),
            (
                at_own_limit("mem=600mb", 600, 600),
                &["more: -l mem=1000mb"],
            ),
            (
                at_own_limit("mem=900mb", 900, 900),
                &["larger host than this one: -l mem=1800mb"],
            ),
            (at_own_limit("", 100, 100), &["ask for 200mb there"]),
            (
                Case {
                    shortage: None,
                    ..at_own_limit("mem=100mb", 100, 100)
                },
                &["its own limit", "-l mem=200mb"],
            ),
            (
                Case {
                    shortage: Some(Shortage::Limit("/jobs".into())),
                    ..at_own_limit("mem=100mb", 100, 100)
                },
                &["host was full, as far as", "It kept to that"],
            ),
            (on_full_host(100, 50, 60), &["It kept to that"]),
            (
                on_full_host(100, 50, 700),
                &["peak was 50mb-700mb", "Nothing shows"],
            ),
            (on_full_host(100, 300, 310), &["more: -l mem=600mb"]),
            (
                on_full_host(0, 20, 500),
                &["asked for no memory", "-l mem=500mb"],
            ),
            (
                bound("1.srv"),
                &["had bound its memory to NUMA node 0", "--preferred"],
            ),
            (bound("2.srv"), &[": NUMA node 0 was full", "tell an admin"]),
            (
                Case::default(),
                &["lack of memory. It asked", "unknown. Next time ask for all"],
            ),
        ] {
            let line = told(case);
            assert!(words.iter().all(|words| line.contains(words)), "{line}");
        }
    }
}
