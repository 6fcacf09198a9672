//! The lines that end a job's output with `job_summary`. Pure.

use super::{
    Run,
    join::Joined,
    totals::{self, Total},
};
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
    let alone = Joined::of_one(run.clone());
    let total = totals::total(&alone);
    if total.is_whole {
        let advice = advice(run, &total, busy, count);
        lines.extend(advice.map(|advice| format!("  advice:    {advice}")));
    } else {
        lines.push(format!(
            "  missing:   what it used on {}, so don't size the job by these figures",
            total.missing_in_words()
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

fn advice(run: &Run, total: &Total, busy: Option<f64>, count: u64) -> Option<String> {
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
    let (peak, asked) = (total.memory_needed?, total.memory_request?);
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
