//! Watches how busy the CPUs and the jobs are, and says in words what is wrong. It needs no root.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::LocalJob;
use crate::{
    cgroup::JobCgroup,
    machine::{Machine, busy},
    sets::{Cpus, Mems},
    sys::process,
    text::size,
};

const LOOKS: u32 = 5;
const PAUSE: Duration = Duration::from_millis(200);
/// A CPU that is less busy than this idles.
const IDLE: f64 = 0.1;
/// Less remote memory than this, or than a fifth of a job's, costs it little.
const NOTABLE_BYTES: u64 = 16 << 20;

pub struct Load {
    /// By CPU, from 0 to 1.
    pub cpus: BTreeMap<u32, f64>,
    /// In the order of the jobs that were watched.
    pub jobs: Vec<JobLoad>,
}

#[derive(Clone, Copy, Default)]
pub struct JobLoad {
    /// `None` where the kernel doesn't count the job's CPU time.
    pub busy_cpus: Option<f64>,
    /// Those that were on a CPU or waiting for one, on average.
    pub running_threads: f64,
}

/// Takes a second.
pub fn watch(jobs: &[LocalJob]) -> Result<Load> {
    let cpu_times = || -> Result<Vec<_>> {
        let time = |job: &LocalJob| job.cgroup.as_ref().map_or(Ok(None), JobCgroup::cpu_time);
        jobs.iter()
            .map(|job| Ok(time(job)?.map(|time| (time, Instant::now()))))
            .collect()
    };
    let (ticks, before) = (busy::ticks()?, cpu_times()?);
    let mut loads = vec![JobLoad::default(); jobs.len()];
    for _ in 0..LOOKS {
        thread::sleep(PAUSE);
        for (job, load) in jobs.iter().zip(&mut loads) {
            let processes = job.read_processes()?.into_iter();
            let running: usize = processes.map(process::runnable_threads).sum();
            load.running_threads += running as f64 / f64::from(LOOKS);
        }
    }
    for ((before, after), load) in before.into_iter().zip(cpu_times()?).zip(&mut loads) {
        load.busy_cpus = before.zip(after).map(|((used, then), (by_now, now))| {
            (by_now.saturating_sub(used).div_duration_f64(now - then) * 100.0).round() / 100.0
        });
    }
    Ok(Load {
        cpus: busy::since(&ticks)?,
        jobs: loads,
    })
}

/// `count` is the job's CPUs as the server counts them, and `memory` its bytes by node. Pure.
pub fn remarks(
    machine: &Machine,
    busy: &BTreeMap<u32, f64>,
    load: JobLoad,
    (cpus, count): (&Cpus, usize),
    memory: &BTreeMap<u32, u64>,
) -> Vec<String> {
    let mut remarks = Vec::new();
    let busy_of = |cpu| busy.get(&cpu).copied().unwrap_or(0.0);
    let used = load
        .busy_cpus
        .unwrap_or_else(|| cpus.iter().map(busy_of).sum());
    let idle: Cpus = cpus.iter().filter(|&cpu| busy_of(cpu) < IDLE).collect();
    if used < count as f64 * 0.75 && count as f64 - used > 0.8 {
        let which = if idle.is_empty() {
            String::new()
        } else {
            format!("; CPUs {idle} are idle")
        };
        remarks.push(format!(
            "it keeps {used:.1} of its {count} CPUs busy{which}"
        ));
    }
    if load.running_threads > cpus.len() as f64 * 1.1 + 0.5 {
        remarks.push(format!(
            "it has {:.0} running threads on {} CPU{}, so they wait for each other",
            load.running_threads,
            cpus.len(),
            if cpus.len() == 1 { "" } else { "s" }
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
    use super::*;
    use crate::lifecycle::testing::{MACHINE, set};

    #[test]
    fn idle_cpus_too_many_threads_and_remote_memory_are_each_told_and_a_sound_job_is_not() {
        let remarks = |busy: &[f64], running_threads, memory: [u64; 2]| {
            let load = JobLoad {
                busy_cpus: Some(busy.iter().sum()),
                running_threads,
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
            ["it has 8 running threads on 4 CPUs, so they wait for each other"]
        );
        assert!(
            remarks(&[1.0; 4], 4.0, [100, 300])[0]
                .starts_with("300mb of its 400mb are on NUMA node 1,")
        );
    }
}
