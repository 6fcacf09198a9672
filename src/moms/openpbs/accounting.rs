//! With the setting `accounting`, sets a job's `resources_used` from its cgroups.
//!
//! Only the epilogue event comes in time for a job's final figures. The mom stops updating a figure
//! once a hook has set it. So if our hook lacks the epilogue event, we set no figures at all.

use cpusetctl_linux::{cgroup::Usage, sys::files};
use cpusetctl_node::{memory::samples, store::Record};
use cpusetctl_pbs::{JobId, MomHome};

use crate::mom_config;

pub const EVENT: &str = "execjob_epilogue";

/// Whether the mom's copy of our hook has the epilogue event. Only root can read that copy.
pub fn has_event(mom: &MomHome) -> bool {
    let path = mom.private().join(format!("hooks/{}.HK", super::HOOK));
    files::read(&path).is_ok_and(|hook| hook.is_some_and(|hook| hook.contains(EVENT)))
}

/// Whether the mom's config has `$enforce mem`, with no later `$enforce !mem`. The mom then kills a
/// job whose `resources_used.mem`, added up over all its hosts, is above its request.
pub fn enforces_memory(config: &str) -> bool {
    let mut limits = mom_config::directives(config, "$enforce").map(mom_config::first_word);
    limits.rfind(|limit| limit.trim_start_matches('!') == "mem") == Some("mem")
}

/// Returns the lines that have the hook set `cput`, `mem` and `vmem`. A figure that we don't know
/// is left to the mom.
///
/// `mem` is the kernel's peak, which includes file cache and so is never too low. But the mom can
/// kill a running job whose figures are above its request, and file cache must not get a job
/// killed. So if the job `may_be_killed`, its figures stop at its request, unless a sample has
/// shown that the job really held more.
pub fn lines(id: &JobId, record: Option<&Record>, usage: Usage, may_be_killed: bool) -> String {
    let cput = usage
        .cpu_time
        .map(|time| format!("{id} cput {:.0}\n", time.as_secs_f64()));
    let seen = samples::highest(record, usage.memory);
    let ceiling = match record.map(|record| &record.run.description) {
        _ if !may_be_killed => u64::MAX,
        Some(description) if description.states_no_memory() => u64::MAX,
        description => description
            .and_then(|known| known.memory_request)
            .unwrap_or(0),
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
    use cpusetctl_linux::cgroup::MemoryUsage;
    use cpusetctl_node::store::Description;

    use super::*;

    #[test]
    fn the_last_line_about_mem_counts() {
        let configs = [
            "$enforce !mem\n$enforce mem\n$enforce cpuburst",
            "$enforce mem\n$enforce !mem",
            "#$enforce mem",
        ];
        assert_eq!(configs.map(enforces_memory), [true, false, false]);
    }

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
