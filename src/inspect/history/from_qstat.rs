//! Turns what `qstat` shows of a job that is over into lines of the history. Pure.

use anyhow::{Context, Result};
use cpusetctl_linux::sys::calendar;
use cpusetctl_pbs::{Attributes, Job, ending, host_usage};

use super::{Line, accounting};

/// OpenPBS's substate of a job that was deleted.
const TERMINATED: &str = "91";

pub fn wants(name: &str) -> bool {
    accounting::wants(name)
        || matches!(
            name,
            "Job_Name"
                | "egroup"
                | "exit_status"
                | "substate"
                | "stime"
                | "obittime"
                | "mtime"
                | "start_time"
                | "comp_time"
        )
}

pub fn is_over(job: &Attributes) -> bool {
    matches!(job.get("job_state"), "C" | "F" | "X")
}

/// The server's line, and the line of each host that has sent one. There are none for a job that never
/// ran, such as an array's parent.
pub fn lines(job: Attributes) -> Result<Vec<Line>> {
    if job.get("exec_host").is_empty() {
        return Ok(Vec::new());
    }
    // Torque gives seconds since 1970, and OpenPBS a date in the client's time zone.
    let time = |names: &[&str]| {
        let parse = |text: &str| {
            text.parse()
                .ok()
                .or_else(|| calendar::parse(text, "%a %b %e %T %Y"))
        };
        names.iter().find_map(|name| parse(job.get(name)))
    };
    let started = time(&["start_time", "stime"]);
    let ended = time(&["comp_time", "obittime", "mtime"]).context("it has no time of its end")?;
    let was_deleted = job.get("substate") == TERMINATED && job.has("exec_vnode");
    let of_hosts = job
        .get(&format!("resources_used.{}", host_usage::RESOURCE))
        .to_owned();
    let mut servers = Line {
        started,
        ended,
        ..accounting::servers_line(job, Job::from_attributes)?
    };
    if was_deleted {
        servers.ending = Some(ending::of_deleted_job(servers.ending));
    }
    let mut lines = host_usage::read(&of_hosts, &servers);
    lines.push(servers);
    Ok(lines)
}
