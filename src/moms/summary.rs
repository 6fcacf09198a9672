//! The lines that end a job's output with `job_summary`. Pure.

use cpusetctl_node::history::Run;
use cpusetctl_pbs::missing_hosts::MissingHosts;

use crate::text::{duration, printable, size, size_between};

/// A shorter run is mostly its own start, and shows nothing.
const SHORTEST_JUDGED_SECONDS: f64 = 2.0;
/// Less is not worth a user's time.
const NOTABLE_BYTES: u64 = 256 << 20;

pub fn lines(run: &Run) -> Vec<String> {
    let count = run.cpus_granted().unwrap_or(0);
    let busy = run
        .cpu_seconds
        .zip(run.seconds().filter(|&seconds| seconds > 0.0))
        .map(|(used, seconds)| used / seconds);
    let available = match run.threads() {
        Some(threads) if threads > count => format!("the {threads} threads of {count} CPUs"),
        _ if count == 0 => "other jobs' CPUs".to_owned(),
        _ => format!("{count} CPUs"),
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
        format!("  got here:  {}", given(run)),
        format!(
            "  used here: {cpu}; peak memory {}",
            size_between(run.memory_peak_without_cache, run.memory_at_most())
        ),
    ];
    let missing = MissingHosts::among(std::slice::from_ref(run));
    if missing.count == Some(0) {
        let advice = advice(run, busy, count);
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

fn given(run: &Run) -> String {
    let (Some(cpus), Some(mems)) = (&run.cpus, &run.mems) else {
        return "no cpuset".to_owned();
    };
    let limit = match run.memory_limit {
        Some(bytes) => format!("a limit of {}", size(bytes)),
        None => "no memory limit".to_owned(),
    };
    let gpus = run.gpus.as_ref().filter(|gpus| !gpus.is_empty());
    let gpus = gpus.map_or(String::new(), |gpus| format!(", GPUs {gpus}"));
    format!("CPUs {cpus}, memory nodes {mems}{gpus}, {limit}")
}

fn advice(run: &Run, busy: Option<f64>, count: u64) -> Option<String> {
    // A job that was killed for memory has been told what to do. A job that has met its limit can
    // have spent its time waiting for memory, and then its idle CPUs tell nothing.
    if run.oom_kills > Some(0) || run.has_met_its_limit() {
        return None;
    }
    if run.seconds()? < SHORTEST_JUDGED_SECONDS || run.extra_held_seconds.is_some() {
        return None;
    }
    // Each busy thread counts as a whole CPU here, so the advice never puts two on one core.
    if let Some(busy) = busy.filter(|&busy| count > 1 && busy < count as f64 * 0.55) {
        let enough = (busy - 0.1).ceil().max(1.0);
        return Some(format!(
            "it used {busy:.1} of {count} CPUs on average, so ask for {enough} here, or have the program use all {count}"
        ));
    }
    // The upper end is never too low, so the advice kills no job.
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
    use cpusetctl_node::history::VERSION;

    use super::*;

    const MB: u64 = 1 << 20;

    /// 4 CPUs for 100 s, of which it used a quarter, and a quarter of its memory.
    fn run(id: &str, host: &str, started: u64) -> Run {
        Run {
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
            ..Run::default()
        }
    }

    #[test]
    fn a_job_that_has_met_its_limit_is_not_told_to_ask_for_less() {
        let thrashed = Run {
            memory_limit: Some(1200 * MB),
            ..run("1.s", "n1", 0)
        };
        assert_eq!(super::lines(&thrashed).len(), 4);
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
            let lines = super::lines(&Run {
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
        let lines = lines(&Run {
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
