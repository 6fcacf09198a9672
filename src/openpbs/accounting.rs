//! A job's `resources_used`, from its cgroups.
//!
//! Only the epilogue event is in time for the final figures. The mom stops updating a figure that a
//! hook has set, so without that event we set none.

use crate::{
    cgroup::Usage,
    pbs::{JobId, MomHome},
    sys::files,
};

pub const EVENT: &str = "execjob_epilogue";

/// Whether the mom's copy of our hook has the event. Only root can tell.
pub fn has_event(mom: &MomHome) -> bool {
    let path = mom
        .private()
        .join(format!("hooks/{}.HK", super::setup::HOOK));
    files::read(&path).is_ok_and(|hook| hook.is_some_and(|hook| hook.contains(EVENT)))
}

/// The hook's lines. What is unknown is left to the mom. `memory` is the peak without page cache:
/// with it, a job that reads much would seem to need its whole limit.
pub fn lines(id: &JobId, usage: Usage, memory: Option<u64>) -> String {
    let cput = usage
        .cpu_time
        .map(|time| format!("{id} cput {:.0}\n", time.as_secs_f64()));
    let sizes = memory.map(|bytes| {
        let with_swap = bytes + usage.memory.swap_peak.unwrap_or(0);
        format!(
            "{id} mem {}kb\n{id} vmem {}kb\n",
            bytes >> 10,
            with_swap >> 10
        )
    });
    cput.into_iter().chain(sizes).collect()
}
