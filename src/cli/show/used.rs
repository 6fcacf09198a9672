//! The part of `show` that says what each job uses.

use std::collections::BTreeMap;

use anyhow::Result;
use compact_str::CompactString;
use cpusetctl_linux::{
    cgroup::MemoryLimit,
    text::{duration, size, size_between},
};
use cpusetctl_moms::lookups::JobProcesses;
use cpusetctl_node::{LocalJob, Node, history::measure, memory::samples};
use cpusetctl_pbs::{JobId, gpu_use, slowness};
use serde::Serialize;

use crate::cli::{
    output::{self, Ink, known},
    picture,
    show::load::JobLoad,
};

/// What one job uses on this host. `None` means unknown, or no limit.
#[derive(Default, Serialize)]
pub struct Used {
    /// The job is another user's, so all its figures are unknown.
    pub hidden: bool,
    cpu_seconds: Option<f64>,
    memory_limit: Option<u64>,
    memory_used: Option<u64>,
    /// The kernel's peak, which includes the file cache.
    memory_peak: Option<u64>,
    /// An upper bound on what the job has held on this host.
    memory_needed: Option<u64>,
    /// The lower bound, where that differs from `memory_needed`.
    memory_needed_at_least: Option<u64>,
    /// The job's other hosts, which these figures leave out. Only the first few are named.
    missing_hosts: Vec<CompactString>,
    missing_host_count: Option<u32>,
    #[serde(skip)]
    peak_without_cache: Option<u64>,
    pub memory_by_node: BTreeMap<u32, u64>,
    /// The bytes of huge pages that the job's processes have mapped. A shared page counts for each.
    huge_pages_mapped: Option<u64>,
    oom_kills: Option<u64>,
    /// The job's limit on processes and threads, and how many new ones that limit has refused.
    max_processes: Option<u64>,
    refused_processes: Option<u64>,
    cpu_stall_seconds: Option<f64>,
    memory_stall_seconds: Option<f64>,
    io_stall_seconds: Option<f64>,
    memory_limit_hits: Option<u64>,
    /// The part of the job's memory that is on other NUMA nodes than its CPUs.
    remote_memory_share: Option<f64>,
    /// The next three figures are estimates from this many samples.
    gpu_samples: Option<u32>,
    gpu_utilization: Option<f64>,
    gpu_memory_peak: Option<u64>,
    gpu_joules: Option<f64>,
    #[serde(skip)]
    gpu_use: Option<String>,
    /// Why the job has been slow so far, if that is plain.
    slow: Option<String>,
    #[serde(flatten)]
    load: Option<Watched>,
}

/// What `--load` has seen of a job.
#[derive(Serialize)]
struct Watched {
    busy_cpus: Option<f64>,
    running_threads: Option<f64>,
    remarks: Vec<String>,
}

impl Used {
    pub fn hidden() -> Self {
        Self {
            hidden: true,
            ..Self::default()
        }
    }

    pub fn read(node: &Node, job: &LocalJob, limit: Option<MemoryLimit>) -> Result<Self> {
        let usage = job.read_usage()?;
        let record = job.record.as_ref();
        let description = record.map(|record| &record.run.description);
        let mut so_far = measure::so_far(node, job, usage);
        so_far.remote_memory_share = samples::remote_share(node, job, usage);
        let least = so_far.memory_peak_without_cache;
        Ok(Self {
            hidden: false,
            max_processes: so_far.max_processes,
            refused_processes: so_far.refused_processes,
            memory_needed: usage.memory.most(),
            memory_needed_at_least: least.filter(|_| least != usage.memory.most()),
            missing_hosts: description.map_or(Vec::new(), |it| it.other_hosts.clone()),
            missing_host_count: description.and_then(|it| Some(it.host_count?.saturating_sub(1))),
            peak_without_cache: least,
            huge_pages_mapped: job.read_huge_pages()?,
            cpu_seconds: so_far.cpu_seconds,
            memory_limit: limit.map(|limit| limit.bytes),
            memory_used: usage.memory.used,
            memory_peak: usage.memory.peak,
            memory_by_node: job.read_memory_by_node(usage)?,
            oom_kills: usage.memory.oom_kills,
            cpu_stall_seconds: so_far.cpu_stall_seconds,
            memory_stall_seconds: so_far.memory_stall_seconds,
            io_stall_seconds: so_far.io_stall_seconds,
            memory_limit_hits: so_far.memory_limit_hits,
            remote_memory_share: so_far.remote_memory_share,
            gpu_samples: so_far.gpu_samples,
            gpu_utilization: so_far.gpu_utilization,
            gpu_memory_peak: so_far.gpu_memory_peak,
            gpu_joules: so_far.gpu_joules,
            gpu_use: gpu_use::in_words(&so_far),
            slow: slowness::why(&so_far),
            load: None,
        })
    }

    /// A job whose memory cgroup we can't read may have a limit from another manager.
    fn limit_in_words(&self) -> String {
        match (self.memory_limit, self.memory_used) {
            (None, Some(_)) => "none".to_owned(),
            (limit, _) => known(limit, size),
        }
    }

    pub fn add_load(&mut self, load: JobLoad, remarks: Vec<String>) {
        let running_threads = (load.running_threads).map(|mean| (mean * 10.0).round() / 10.0);
        self.load = Some(Watched {
            busy_cpus: load.busy_cpus,
            running_threads,
            remarks,
        });
    }
}

/// The table of what jobs use, with remarks below it. Other users' jobs are left out.
pub fn table<'a>(ink: Ink, jobs: impl Iterator<Item = (&'a JobId, &'a Used)>) -> Result<String> {
    let (mut rows, mut remarks, mut is_watched, mut is_spread) =
        (Vec::new(), String::new(), false, false);
    for (index, (id, used)) in jobs.enumerate() {
        if used.hidden {
            continue;
        }
        if let Some(bytes @ 1..) = used.huge_pages_mapped {
            remarks += &format!(
                "job {id}: its processes have also mapped {} of huge pages\n",
                size(bytes)
            );
        }
        if let (Some(max), Some(refused @ 1..)) = (used.max_processes, used.refused_processes) {
            remarks += &format!(
                "job {id}: its limit of {max} processes and threads has refused {refused} more\n"
            );
        }
        remarks.extend(
            (used.gpu_use.iter().chain(&used.slow))
                .map(|cause| format!("job {id}: so far {cause}\n")),
        );
        if let Some(others @ 1..) = used.missing_host_count {
            let hosts = others + 1;
            remarks +=
                &format!("job {id}: these figures are of this host only, one of its {hosts}\n");
        }
        let mut row = vec![picture::mark(ink, index), known(used.cpu_seconds, duration)];
        if let Some(load) = &used.load {
            row.push(known(load.busy_cpus, |busy| format!("{busy:.1}")));
            remarks.extend(
                load.remarks
                    .iter()
                    .map(|remark| format!("job {id}: {remark}\n")),
            );
            is_watched = true;
        }
        row.extend([
            known(used.memory_used, size),
            size_between(used.peak_without_cache, used.memory_needed),
            used.limit_in_words(),
            known(used.oom_kills, |count| count.to_string()),
        ]);
        if used.memory_by_node.len() > 1 {
            let parts: Vec<_> = used
                .memory_by_node
                .iter()
                .map(|(node, &bytes)| format!("{node}:{}", size(bytes)))
                .collect();
            row.push(parts.join(" "));
            is_spread = true;
        }
        row.resize(row.len().max(7 + usize::from(is_watched)), String::new());
        rows.push(row);
    }
    if rows.is_empty() {
        return Ok(String::new());
    }
    let (busy, by_node) = (
        if is_watched { "BUSY CPUS\t" } else { "" },
        if is_spread { "BY NUMA NODE" } else { "" },
    );
    let table = output::table(
        &format!("\tCPU TIME\t{busy}MEMORY\tPEAK\tLIMIT\tOOM KILLS\t{by_node}"),
        rows,
    )?;
    Ok(if remarks.is_empty() {
        table
    } else {
        format!("{table}\n{remarks}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_has_no_limit_only_if_its_memory_cgroup_was_read() {
        for (memory_limit, memory_used, expected) in [
            (Some(1 << 30), None, "1gb"),
            (None, Some(0), "none"),
            (None, None, "unknown"),
        ] {
            let used = Used {
                memory_limit,
                memory_used,
                ..Used::default()
            };
            assert_eq!(used.limit_in_words(), expected);
        }
    }
}
