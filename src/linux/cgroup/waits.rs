//! What a job has waited for: the kernel's pressure figures, and the hits of the job's memory limit.

use super::{Cgroup, Version, directory::counter};

/// A figure is `None` if the kernel doesn't report it. Only v2 has the times, and some distributions
/// boot without them (`psi=0`).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waits {
    /// The seconds in which some of the job's threads were ready to run, but had no CPU.
    pub cpu: Option<f64>,
    /// The seconds in which some of them waited for memory to be freed, or to be read back in.
    pub memory: Option<f64>,
    /// The seconds in which some of them waited for a disk.
    pub io: Option<f64>,
    /// How often the job wanted more memory than its limit, so that the kernel had to free some.
    pub limit_hits: Option<u64>,
}

/// The seconds of one of the files `cpu.pressure`, `memory.pressure` and `io.pressure`. A kernel that
/// is booted without these figures has the files, but refuses to read them.
pub(super) fn stall_seconds(cgroup: &Cgroup, resource: &str) -> Option<f64> {
    let is_offered = cgroup.version == Version::V2;
    let text = is_offered.then(|| cgroup.read(&format!("{resource}.pressure")).ok())??;
    let (_, total) = text
        .lines()
        .find(|line| line.starts_with("some"))?
        .split_once("total=")?;
    Some((total.parse::<u64>().ok()? / 1000) as f64 / 1000.0)
}

pub(super) fn limit_hits(cgroup: &Cgroup) -> Option<u64> {
    if cgroup.version == Version::V2 {
        return counter(&cgroup.read("memory.events").ok()?, "max");
    }
    // v1 counts a hit against only one of its two limits.
    let count = |file| cgroup.read_number(file).ok().flatten();
    Some(count("memory.failcnt")? + count("memory.memsw.failcnt").unwrap_or(0))
}
