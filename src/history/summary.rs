//! The lines that end a job's output with `job_summary`. Pure.

use super::Run;
use crate::text::{duration, printable, size};

/// A shorter run is mostly its own start, and shows nothing.
const SHORTEST_JUDGED_SECONDS: f64 = 2.0;
/// Less is not worth a user's time.
const NOTABLE_BYTES: u64 = 256 << 20;

pub fn lines(run: &Run) -> Vec<String> {
    let unknown = || "unknown".to_owned();
    let count = run.cpus_granted().unwrap_or(0);
    let got = match (&run.cpus, &run.mems) {
        (Some(cpus), Some(mems)) => {
            let limit = run
                .memory_limit
                .map_or("no memory limit".to_owned(), |bytes| {
                    format!("a limit of {}", size(bytes))
                });
            let gpus = run.gpus.as_ref().filter(|gpus| !gpus.is_empty());
            let gpus = gpus.map_or(String::new(), |gpus| format!(", GPUs {gpus}"));
            format!("CPUs {cpus}, memory nodes {mems}{gpus}, {limit}")
        }
        _ => "no cpuset".to_owned(),
    };
    let busy = run
        .cpu_seconds
        .zip(run.seconds().filter(|&seconds| seconds > 0.0))
        .map(|(used, seconds)| used / seconds);
    let cpu = busy
        .zip(run.cpu_seconds)
        .map_or("CPU time unknown".to_owned(), |(busy, seconds)| {
            format!("{busy:.1} of {count} CPUs (CPU time {})", duration(seconds))
        });
    let [needed, peak] = [run.memory_peak_without_cache, run.memory_peak]
        .map(|bytes| bytes.map_or_else(unknown, size));
    let mut lines = vec![
        format!(
            "job {} ran for {} on {}",
            run.id,
            run.seconds().map_or_else(unknown, duration),
            run.host
        ),
        format!(
            "  asked for: {}",
            run.request.as_deref().unwrap_or("nothing in particular")
        ),
        format!("  got here:  {got}"),
        format!("  used here: {cpu}; peak memory {needed} ({peak} with file cache)"),
    ];
    lines.extend(advice(run, busy, count).map(|advice| format!("  advice:    {advice}")));
    lines
        .iter()
        .map(|line| format!("cpusetctl: {}", printable(line)))
        .collect()
}

/// A job that was killed for memory has been told what to do.
fn advice(run: &Run, busy: Option<f64>, count: u64) -> Option<String> {
    if run.oom_kills > Some(0) || run.seconds()? < SHORTEST_JUDGED_SECONDS {
        return None;
    }
    if let Some(busy) = busy.filter(|&busy| count > 1 && busy < count as f64 * 0.55) {
        let enough = (busy - 0.1).ceil().max(1.0);
        return Some(format!(
            "it used {busy:.1} of {count} CPUs, so ask for {enough} here, or have the program use all {count}"
        ));
    }
    // The peak with cache is never too low, so the advice kills no job.
    let (peak, asked) = (run.memory_peak?, run.memory_request?);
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
