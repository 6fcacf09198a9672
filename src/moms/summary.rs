//! The lines that end a job's output when `job_summary` is on. Pure.

use cpusetctl_linux::text::{counted, duration, printable, size, size_between};
use cpusetctl_node::{history::Line, store::Record};
use cpusetctl_pbs::{gpu_use, missing_hosts::MissingHosts, more_memory::SameMemory, slowness};

/// A run that is shorter than this gets no advice, because it is mostly start-up.
const SHORTEST_JUDGED_SECONDS: f64 = 2.0;
/// A smaller saving of memory is not worth a user's time.
const NOTABLE_BYTES: u64 = 256 << 20;
/// The kernel's count of what a job has left is too rough for less than this.
pub const NOTABLE_LEFTOVERS: u64 = 4 << 20;

/// What only the mom can tell about a run.
#[derive(Clone, Copy, Default)]
pub struct MomsFacts {
    /// `None` if the mom hasn't said.
    pub exit_status: Option<i32>,
    /// Whether the mom has made a limit of its own from the job's request for memory. Such a limit
    /// usually counts address space, of which a job can need far more than it ever touches. `None`
    /// if that is unknown.
    pub has_own_limit: Option<bool>,
    /// Whether the mom would make such a limit for a job that adds `-l mem=`.
    pub would_limit_mem: bool,
}

pub fn lines(run: &Line, record: Option<&Record>, mom: MomsFacts) -> Vec<String> {
    let count = run.cpus_granted().unwrap_or(0);
    let busy = run
        .cpu_seconds
        .zip(run.seconds().filter(|&seconds| seconds > 0.0))
        .map(|(used, seconds)| used / seconds);
    let cpus = counted(count, "CPUs");
    let available = match run.threads() {
        Some(threads) if threads > count => format!("the {threads} threads of {cpus}"),
        _ if count == 0 => "other jobs' CPUs".to_owned(),
        _ => cpus,
    };
    let cpu = match (busy, run.cpu_seconds.map(duration)) {
        (Some(busy), Some(time)) => format!("{busy:.1} of {available} (CPU time {time})"),
        (None, Some(time)) => format!("CPU time {time}"),
        (_, None) => "CPU time unknown".to_owned(),
    };
    let mut lines = vec![
        format!(
            "job {} ran for {} on {}",
            run.id,
            run.seconds().map_or("an unknown time".to_owned(), duration),
            run.host
        ),
        format!(
            "  asked for: {}",
            run.request.as_deref().unwrap_or("unknown")
        ),
        format!("  got here:  {}", given(run, mom)),
        format!(
            "  used here: {cpu}; peak memory {}",
            size_between(run.memory_peak_without_cache, run.memory_at_most())
        ),
    ];
    lines.extend(gpu_use::in_words(run).map(|used| format!("  GPUs:      {used}")));
    lines.extend(waits(run).map(|waits| format!("  waited:    {waits}")));
    let slowness = slowness::why(run);
    lines.extend(slowness.iter().map(|cause| format!("  slow:      {cause}")));
    if let Some(bytes) = run.memory_left.filter(|&bytes| bytes >= NOTABLE_LEFTOVERS) {
        lines.push(format!(
            "  left here: {} in /dev/shm, other tmpfs or shared memory, which other jobs lack until it is removed",
            size(bytes)
        ));
    }
    let missing = MissingHosts::among(std::slice::from_ref(run));
    if missing.count == Some(0) {
        // A job that was kept waiting needs that mended before its size can be judged.
        let advice = record
            .filter(|_| slowness.is_none())
            .and_then(|record| advice(run, record, busy, mom));
        lines.extend(advice.map(|advice| format!("  advice:    {advice}")));
    } else {
        lines.push(format!(
            "  missing:   what it used on {}, so don't size the job by these figures",
            missing.in_words()
        ));
    }
    lines
        .iter()
        .map(|line| format!("cpusetctl: {}", printable(line)))
        .collect()
}

/// The CPUs, memory nodes, GPUs and memory limit that the job had on this host.
fn given(run: &Line, mom: MomsFacts) -> String {
    let (Some(cpus), Some(mems)) = (&run.cpus, &run.mems) else {
        return "no cpuset".to_owned();
    };
    let limit = match (run.memory_limit, mom.has_own_limit) {
        (Some(bytes), _) => format!("a limit of {}", size(bytes)),
        (None, Some(true)) => "PBS's own memory limit".to_owned(),
        (None, Some(false)) if run.is_limit_known() => "no memory limit".to_owned(),
        (None, _) => "memory limit unknown".to_owned(),
    };
    let gpus = run.gpus.as_ref().filter(|gpus| !gpus.is_empty());
    let gpus = gpus.map_or(String::new(), |gpus| format!(", GPUs {gpus}"));
    format!("CPUs {cpus}, memory nodes {mems}{gpus}, {limit}")
}

/// Those of the figures on what has held the job up that are known.
fn waits(run: &Line) -> Option<String> {
    let percent = |share: f64| format!("{:.0} %", share * 100.0);
    let times = match slowness::shares(run).map(|share| share.map(percent)) {
        [Some(cpu), Some(memory), Some(io)] => Some(format!(
            "{cpu} of its time for a CPU, {memory} for memory, {io} for a disk"
        )),
        _ => None,
    };
    let hits = run
        .memory_limit_hits
        .filter(|&hits| hits > 0)
        .map(|hits| format!("{hits} hits of its memory limit"));
    let remote = run
        .remote_memory_share
        .filter(|&share| share > 0.0)
        .map(|share| format!("{} of its memory remote", percent(share)));
    let parts = Vec::from_iter([times, hits, remote].into_iter().flatten());
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// One piece of advice, if the run shows what the job needs. `busy` is the mean number of busy CPUs.
fn advice(run: &Line, record: &Record, busy: Option<f64>, mom: MomsFacts) -> Option<String> {
    // A job that failed, was deleted or ran out of time can have ended before its largest step.
    if mom.exit_status != Some(0) {
        return None;
    }
    // A job that was killed for memory is told what to do in a line of its own. A job that has met
    // its limit can have spent its time waiting for memory, so its idle CPUs prove nothing.
    if run.oom_kills > Some(0) || run.has_met_its_limit() {
        return None;
    }
    // An exclusive job gets the whole node, however little it asks for.
    let was_resized = run.extra_held_seconds.is_some();
    if record.placement.exclusive || was_resized || run.seconds()? < SHORTEST_JUDGED_SECONDS {
        return None;
    }
    busy.and_then(|busy| ask_for_fewer_cpus(run, record, busy, mom))
        .or_else(|| ask_for_less_memory(run, mom))
}

fn ask_for_fewer_cpus(run: &Line, record: &Record, busy: f64, mom: MomsFacts) -> Option<String> {
    let count = run.cpus_granted().unwrap_or(0);
    if count <= 1 || busy >= count as f64 * 0.55 {
        return None;
    }
    // Each busy thread counts as a whole CPU here, so the advice never puts two threads on one core.
    let enough = (busy - 0.1).ceil().max(1.0) as u64;
    let advice = format!(
        "it used {busy:.1} of {count} CPUs on average, so ask for {enough} here, or have the program use all {count}"
    );
    let Some(bytes) = run.memory_request.or(run.memory_limit) else {
        return Some(advice);
    };
    // A job with `default_memory` can keep its memory only by adding `mem`. If the mom then limits
    // its address space, the job can fail.
    if run.memory_request.is_none() && mom.would_limit_mem {
        return None;
    }
    let same = SameMemory {
        bytes,
        is_stated: run.memory_request.is_some(),
        cpus_before: count,
        cpus_after: enough,
    };
    let request = record.run.description.whole_request().unwrap_or("");
    let keep = format!(
        "{advice}. With fewer CPUs, keep its {} of memory",
        size(bytes)
    );
    Some(match same.flag(request) {
        Some(flag) => format!("{keep}: {flag}"),
        None if SameMemory::is_kept_by(request) => advice,
        None => keep,
    })
}

fn ask_for_less_memory(run: &Line, mom: MomsFacts) -> Option<String> {
    // The kernel's peak doesn't show how much address space the job needs.
    if mom.has_own_limit != Some(false) {
        return None;
    }
    // The upper end of the peak is never too low, so a job that follows this advice isn't killed.
    let (peak, asked) = (run.memory_at_most()?, run.memory_request?);
    let enough = peak
        .checked_add(peak / 4)?
        .checked_next_multiple_of(64 << 20)?;
    (enough < asked / 2 && asked - enough >= NOTABLE_BYTES).then(|| {
        format!(
            "it used at most {} of {}, so {} would do here, and start sooner",
            size(peak),
            size(asked),
            size(enough)
        )
    })
}

#[cfg(test)]
mod tests {
    use cpusetctl_node::{history::VERSION, store::Description};

    use super::*;

    const MB: u64 = 1 << 20;

    const ENDED_WELL: MomsFacts = MomsFacts {
        exit_status: Some(0),
        has_own_limit: Some(false),
        would_limit_mem: false,
    };

    fn record_of(run: &Line) -> Record {
        let mut record = Record::new("ann", None, "n1", 0);
        let request = run.request.as_deref().unwrap_or("");
        record.run.description = Description::new("", "", request, 0);
        record
    }

    fn lines(run: &Line) -> Vec<String> {
        super::lines(run, Some(&record_of(run)), ENDED_WELL)
    }

    fn last_line(run: &Line, mom: MomsFacts) -> String {
        super::lines(run, Some(&record_of(run)), mom).pop().unwrap()
    }

    /// A run of 100 s that used one of its 4 CPUs, and about a quarter of its memory.
    fn run(id: &str, host: &str, started: u64) -> Line {
        Line {
            version: VERSION,
            id: id.into(),
            user: Some("ann".into()),
            host: host.into(),
            started: Some(started),
            ended: started + 100,
            walltime: Some(100.0),
            cpus: "0-3".parse().ok(),
            mems: "0".parse().ok(),
            cpu_seconds: Some(100.0),
            memory_request: Some(4000 * MB),
            memory_peak: Some(1200 * MB),
            memory_peak_without_cache: Some(1000 * MB),
            oom_kills: Some(0),
            ..Line::default()
        }
    }

    #[test]
    fn a_job_that_has_met_its_limit_is_not_told_to_ask_for_less() {
        let thrashed = Line {
            memory_limit: Some(1200 * MB),
            ..run("1.s", "n1", 0)
        };
        assert_eq!(lines(&thrashed).len(), 4);
    }

    #[test]
    fn a_job_that_did_not_end_well_or_had_the_whole_node_gets_no_advice() {
        let idle = run("1.s", "n1", 0);
        for exit_status in [None, Some(1), Some(271), Some(-11)] {
            let mom = MomsFacts {
                exit_status,
                ..ENDED_WELL
            };
            assert!(last_line(&idle, mom).contains("used here"));
        }
        let mut exclusive = record_of(&idle);
        exclusive.placement.exclusive = true;
        assert_eq!(super::lines(&idle, Some(&exclusive), ENDED_WELL).len(), 4);
    }

    #[test]
    fn a_limit_of_the_moms_is_named_and_rules_out_advice_on_memory() {
        let busy = Line {
            cpu_seconds: Some(390.0),
            ..run("1.s", "n1", 0)
        };
        for (has_own_limit, limit, count) in [
            (Some(false), ", no memory limit", 5),
            (Some(true), ", PBS's own memory limit", 4),
            (None, ", memory limit unknown", 4),
        ] {
            let mom = MomsFacts {
                has_own_limit,
                ..ENDED_WELL
            };
            let lines = super::lines(&busy, Some(&record_of(&busy)), mom);
            assert!(
                lines[2].ends_with(limit) && lines.len() == count,
                "{lines:?}"
            );
        }
    }

    #[test]
    fn a_summary_says_what_the_job_has_left_unless_that_is_little() {
        for (memory_left, is_told) in [(Some(500 * MB), true), (Some(MB), false), (None, false)] {
            let text = lines(&Line {
                memory_left,
                ..run("1.s", "n1", 0)
            })
            .concat();
            assert_eq!(text.contains("left here:"), is_told, "{text}");
            assert_eq!(text.contains("500mb in /dev/shm"), is_told, "{text}");
        }
    }

    #[test]
    fn advice_on_cpus_keeps_the_jobs_memory() {
        let asking = |request: &str, is_stated: bool| Line {
            request: Some(request.into()),
            memory_request: is_stated.then_some(4000 * MB),
            memory_limit: Some(4000 * MB),
            ..run("1.s", "n1", 0)
        };
        for (request, is_stated, end) in [
            ("nodes=1:ppn=4,mem=4000mb", true, "use all 4"),
            ("nodes=1:ppn=4,pmem=1000mb", true, ": -l pmem=4000mb"),
            ("procs=4,mem=1gb,pvmem=1000mb", true, ": -l pvmem=4000mb"),
            (
                "nodes=1:ppn=4",
                false,
                "its 4000mb of memory: -l mem=4000mb",
            ),
            ("select=4:ncpus=1:mem=1000mb", true, "its 4000mb of memory"),
            ("walltime=01:00:00", true, "its 4000mb of memory"),
            (
                "select=1:ncpus=4:host=n1",
                false,
                ": -l select=1:ncpus=1:host=n1:mem=4000mb (or -l mem=4000mb, if you submit it without select)",
            ),
        ] {
            let line = last_line(&asking(request, is_stated), ENDED_WELL);
            assert!(line.ends_with(end), "{line}");
        }
        let strict = MomsFacts {
            would_limit_mem: true,
            ..ENDED_WELL
        };
        assert!(last_line(&asking("nodes=1:ppn=4", false), strict).contains("used here"));
    }

    #[test]
    fn a_summary_has_one_piece_of_advice_where_that_is_plain() {
        for (cpu_seconds, peak, kills, advice) in [
            (
                Some(100.0),
                1200,
                0,
                Some("it used 1.0 of 4 CPUs on average, so ask for 1 here"),
            ),
            (
                Some(390.0),
                1200,
                0,
                Some("at most 1200mb of 4000mb, so 1536mb would do"),
            ),
            (Some(390.0), 3000, 0, None),
            (None, 3000, 0, None),
            (Some(100.0), 4000, 1, None),
        ] {
            let lines = lines(&Line {
                cpu_seconds,
                memory_peak: Some(peak * MB),
                oom_kills: Some(kills),
                request: Some("nodes=1\x1b".into()),
                ..run("1.s", "n1", 0)
            });
            assert_eq!(lines.len(), 4 + usize::from(advice.is_some()), "{lines:?}");
            assert!(
                advice.is_none_or(|advice| lines[4].contains(advice)),
                "{lines:?}"
            );
            assert_eq!(lines[3].contains("CPU time unknown"), cpu_seconds.is_none());
            assert!(!lines[1].contains('\x1b'));
        }
    }

    #[test]
    fn a_summary_shows_both_ends_of_memory_the_threads_of_cores_and_the_missing_hosts() {
        let lines = lines(&Line {
            swap_peak: Some(800 * MB),
            cpu_count: Some(2),
            cpu_seconds: Some(376.0),
            host_count: Some(3),
            other_hosts: vec!["n2".into(), "n3".into()],
            ..run("1.s", "n1", 0)
        });
        assert!(
            lines[3].contains("3.8 of the 4 threads of 2 CPUs")
                && lines[3].ends_with("peak memory 1000mb-2000mb")
        );
        assert!(lines.len() == 5 && lines[4].contains("missing:   what it used on n2, n3,"));
    }
}
