//! A job's `resources_used`, from its cgroups.
//!
//! Only the epilogue event is in time for the final figures. The mom stops updating a figure that a
//! hook has set, so without that event we set none.

use crate::{
    cgroup::Usage,
    lifecycle::memory::samples,
    pbs::{JobId, MomHome},
    store::Record,
    sys::files,
};

pub const EVENT: &str = "execjob_epilogue";

/// Whether the mom's copy of our hook has the event. Only root can tell.
pub fn has_event(mom: &MomHome) -> bool {
    let path = mom.private().join(format!("hooks/{}.HK", super::HOOK));
    files::read(&path).is_ok_and(|hook| hook.is_some_and(|hook| hook.contains(EVENT)))
}

/// Whether the mom kills a job whose `resources_used.mem`, over all its hosts, is above its request.
pub fn enforces_memory(mom: &MomHome) -> bool {
    let is_about_memory = |value: &&String| value.trim_start_matches('!') == "mem";
    let values = mom.directives("$enforce");
    values
        .iter()
        .rfind(is_about_memory)
        .is_some_and(|last| last == "mem")
}

/// The hook's lines. What is unknown is left to the mom.
///
/// `mem` is the kernel's peak, which includes the file cache and so is never too low. But the mom can
/// kill a running job whose figures are above its request, and file cache must not get a job killed.
/// So where the job `may_be_killed`, the figures pass its request only if it was seen to hold more.
pub fn lines(id: &JobId, record: Option<&Record>, usage: Usage, may_be_killed: bool) -> String {
    let cput = usage
        .cpu_time
        .map(|time| format!("{id} cput {:.0}\n", time.as_secs_f64()));
    let seen = samples::highest(record, usage.memory);
    let ceiling = match record.map(|record| &record.run.description) {
        _ if !may_be_killed => u64::MAX,
        Some(description) if description.states_no_memory() => u64::MAX,
        description => description.and_then(|it| it.memory_request).unwrap_or(0),
    };
    let kilobytes = |most: Option<u64>| Some(most.map(|most| most.min(ceiling)).max(seen)? >> 10);
    let sizes = [("mem", usage.memory.peak), ("vmem", usage.memory.most())];
    let sizes = sizes
        .into_iter()
        .filter_map(|(name, most)| Some(format!("{id} {name} {}kb\n", kilobytes(most)?)));
    cput.into_iter().chain(sizes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cgroup::MemoryUsage, store::Description};

    #[test]
    fn memory_is_the_peak_unless_file_cache_could_get_the_job_killed() {
        for (request, asked, used, may_be_killed, expected) in [
            ("select=1:mem=100kb", 100, 10, false, 400),
            ("select=1:mem=100kb", 100, 10, true, 100),
            ("select=1:mem=100kb", 100, 300, true, 300),
            ("select=1:mem=900kb", 900, 10, true, 400),
            ("select=1:ncpus=1", 0, 10, true, 400),
            ("select=1:ncpus=1+1:mem=100kb", 0, 10, true, 10),
        ] {
            let mut record = Record::new("", None, "", 0);
            record.run.description = Description::new("", "", request, asked << 10);
            let usage = Usage {
                cpu_time: None,
                memory: MemoryUsage {
                    used: Some(used << 10),
                    peak: Some(400 << 10),
                    ..MemoryUsage::default()
                },
            };
            assert_eq!(
                lines(&"1.s".parse().unwrap(), Some(&record), usage, may_be_killed),
                format!("1.s mem {expected}kb\n1.s vmem {expected}kb\n"),
                "{request} {used}"
            );
        }
    }
}
