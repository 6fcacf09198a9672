//! The lines that send a run's figures to the server, at the epilogue event. Pure.

use cpusetctl_node::history::Line;
use cpusetctl_pbs::{JobId, ending, host_usage};
use serde_json::json;

/// The resource that tells `qstat` of a kill for memory. The stock hook uses the same.
pub const MESSAGES: &str = "diag_messages";

/// Sets `host_usage` if the site `keeps_history`, and `diag_messages`. The job's first node drops its
/// sisters' values of a resource that it hasn't set itself, so a job on several hosts always gets one.
pub fn lines(id: &JobId, run: &Line, keeps_history: bool) -> String {
    let usage = keeps_history
        .then(|| format!("{id} {} {}\n", host_usage::RESOURCE, host_usage::write(run)));
    let message = match run.oom_kills {
        Some(1..) => Some(json!({ run.host.as_str(): ending::KILLED_FOR_MEMORY })),
        _ => (run.host_count != Some(1)).then(|| json!({})),
    };
    usage
        .into_iter()
        .chain(message.map(|text| format!("{id} {MESSAGES} {text}\n")))
        .collect()
}
