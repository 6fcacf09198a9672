//! Watches how busy the CPUs and the jobs are, and says in words what is wrong. This doesn't need
//! root.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use cpusetctl_linux::{
    machine::{Machine, busy},
    sets::{Cpus, Mems},
    sys::process,
    text::{counted, size},
};
use cpusetctl_moms::lookups::JobProcesses;
use cpusetctl_node::LocalJob;
use nix::sched::sched_getcpu;

const SAMPLES: u32 = 5;
const PAUSE: Duration = Duration::from_millis(200);
/// A CPU that is busy for less than this share of the time counts as idle.
const IDLE: f64 = 0.1;
/// Remote memory is mentioned only if there is this much, and it is at least a fifth of the job's
/// memory. Less than that hardly slows a job.
const NOTABLE_BYTES: u64 = 16 << 20;

pub struct Load {
    /// The share of the time for which each CPU was busy, from 0 to 1.
    pub cpus: BTreeMap<u32, f64>,
    /// Each job's load, in the order in which the jobs were given to `watch`.
    pub jobs: Vec<JobLoad>,
}

#[derive(Clone, Copy, Default)]
pub struct JobLoad {
    /// How many CPUs the job kept busy. `None` if the kernel doesn't count the job's CPU time.
    pub busy_cpus: Option<f64>,
    /// The average number of threads that were on a CPU or waiting for a CPU. `None` for a job
    /// without a cgroup.
    pub running_threads: Option<f64>,
    /// The job's cgroup was removed during the watch.
    pub has_ended: bool,
}

/// Watches for one second. The work of this process is left out, because a user may have started it
/// inside a job.
pub fn watch(jobs: &[LocalJob]) -> Result<Load> {
    let cpu_times = || jobs.iter().map(read_cpu_time).collect::<Result<Vec<_>>>();
    let (began, ticks, before) = (Instant::now(), busy::ticks()?, cpu_times()?);
    let mut loads = vec![JobLoad::default(); jobs.len()];
    let mut own_work = BTreeMap::<u32, Duration>::new();
    for _ in 0..SAMPLES {
        thread::sleep(PAUSE);
        let own_so_far = process::own_cpu_time();
        for (job, load) in jobs.iter().zip(&mut loads) {
            if let Some(pids) = job.read_other_processes()? {
                let running: usize = pids.into_iter().map(process::runnable_threads).sum();
                *load.running_threads.get_or_insert(0.0) += running as f64 / f64::from(SAMPLES);
            }
        }
        if let Ok(cpu) = sched_getcpu() {
            *own_work.entry(cpu as u32).or_default() += process::own_cpu_time() - own_so_far;
        }
    }
    for ((before, after), load) in before.into_iter().zip(cpu_times()?).zip(&mut loads) {
        load.busy_cpus = before.zip(after).map(|((used, then), (by_now, now))| {
            (by_now.saturating_sub(used).div_duration_f64(now - then) * 100.0).round() / 100.0
        });
    }
    for (job, load) in jobs.iter().zip(&mut loads) {
        if job.cgroup.as_ref().is_some_and(|it| it.inode().is_none()) {
            *load = JobLoad {
                has_ended: true,
                ..JobLoad::default()
            };
        }
    }
    let mut cpus = busy::since(&ticks)?;
    for (cpu, work) in own_work {
        let own = work.div_duration_f64(began.elapsed());
        cpus.entry(cpu)
            .and_modify(|busy| *busy = (*busy - own).max(0.0));
    }
    Ok(Load { cpus, jobs: loads })
}

/// Returns the job's CPU time without that of this process, and the moment at which it was read.
fn read_cpu_time(job: &LocalJob) -> Result<Option<(Duration, Instant)>> {
    let Some(cgroup) = &job.cgroup else {
        return Ok(None);
    };
    let own = match cgroup.contains(process::own_pid()) {
        true => process::own_cpu_time(),
        false => Duration::ZERO,
    };
    let time = cgroup.cpu_time()?;
    Ok(time.map(|time| (time.saturating_sub(own), Instant::now())))
}

/// Says what is wrong with a job's load: idle CPUs, too many threads, or remote memory. `count` is
/// the number of CPUs that the server counts for the job. `memory` has the job's bytes on each NUMA
/// node.
pub fn remarks(
    machine: &Machine,
    busy: &BTreeMap<u32, f64>,
    load: JobLoad,
    (cpus, count): (&Cpus, usize),
    memory: &BTreeMap<u32, u64>,
) -> Vec<String> {
    if load.has_ended {
        return vec!["it ended while it was watched".to_owned()];
    }
    let mut remarks = Vec::new();
    let busy_of = |cpu| busy.get(&cpu).copied().unwrap_or(0.0);
    // Without the job's own counter, the load on its CPUs can include other processes' work.
    let (used, bound) = match load.busy_cpus {
        Some(used) => (used, ""),
        None => (cpus.iter().map(busy_of).sum(), "at most "),
    };
    let idle: Cpus = cpus.iter().filter(|&cpu| busy_of(cpu) < IDLE).collect();
    if used < count as f64 * 0.75 && count as f64 - used > 0.8 {
        let which = if idle.is_empty() {
            String::new()
        } else {
            format!("; CPUs {idle} are idle")
        };
        remarks.push(format!(
            "it keeps {bound}{used:.1} of its {count} CPUs busy{which}"
        ));
    }
    let too_many = |&threads: &f64| threads > cpus.len() as f64 * 1.1 + 0.5;
    if let Some(threads) = load.running_threads.filter(too_many) {
        remarks.push(format!(
            "it has {threads:.0} running threads on {}, so they wait for each other; cpusetctl bind fits a program's threads to its CPUs",
            counted(cpus.len(), "CPUs")
        ));
    }
    let local = Mems::union_of(machine.domains_of(cpus).map(|domain| &domain.nodes));
    let remote = || memory.iter().filter(|(node, _)| !local.contains(**node));
    let (bytes, all): (u64, u64) = (
        remote().map(|(_, bytes)| bytes).sum(),
        memory.values().sum(),
    );
    if bytes >= NOTABLE_BYTES.max(all / 5) {
        let nodes: Mems = remote().map(|(node, _)| *node).collect();
        remarks.push(format!(
            "{} of its {} are on NUMA node {nodes}, which is remote from its CPUs and slower",
            size(bytes),
            size(all)
        ));
    }
    remarks
}

#[cfg(test)]
mod tests {
    use cpusetctl_node::testing::{MACHINE, set};

    use super::*;

    #[test]
    fn the_load_on_its_cpus_is_only_a_bound_on_a_jobs_own() {
        let (busy, cpus) = ([(0, 1.0)].into(), (&set("0-3"), 4));
        let remarks = remarks(&MACHINE, &busy, JobLoad::default(), cpus, &BTreeMap::new());
        assert!(remarks[0].starts_with("it keeps at most 1.0 of its 4 CPUs busy"));
    }

    #[test]
    fn idle_cpus_too_many_threads_and_remote_memory_are_each_told_and_a_sound_job_is_not() {
        let remarks = |busy: &[f64], running_threads, memory: [u64; 2]| {
            let load = JobLoad {
                busy_cpus: Some(busy.iter().sum()),
                running_threads: Some(running_threads),
                has_ended: false,
            };
            let memory = (0..).zip(memory.map(|megabytes| megabytes << 20)).collect();
            remarks(
                &MACHINE,
                &(0..).zip(busy.iter().copied()).collect(),
                load,
                (&set("0-3"), 4),
                &memory,
            )
        };
        assert!(remarks(&[0.9; 4], 4.4, [900, 100]).is_empty());
        assert_eq!(
            remarks(&[1.0], 1.0, [0, 1]),
            ["it keeps 1.0 of its 4 CPUs busy; CPUs 1-3 are idle"]
        );
        assert_eq!(
            remarks(&[1.0; 4], 8.0, [0, 0]),
            [
                "it has 8 running threads on 4 CPUs, so they wait for each other; cpusetctl bind fits a program's threads to its CPUs"
            ]
        );
        assert!(
            remarks(&[1.0; 4], 4.0, [100, 300])[0]
                .starts_with("300mb of its 400mb are on NUMA node 1,")
        );
    }
}
