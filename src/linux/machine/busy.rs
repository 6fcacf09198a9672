//! Measures how busy each CPU is, from `/proc/stat`.
//!
//! The file is parsed here because the `procfs` crate drops the CPUs' numbers. With a CPU offline,
//! the positions in its list would name the wrong CPUs.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::sys::files;

/// For each CPU, the clock ticks since boot in which it was busy, and its ticks in total.
pub type Ticks = BTreeMap<u32, (u64, u64)>;

pub fn ticks() -> Result<Ticks> {
    Ok(parse(
        &files::read("/proc/stat".as_ref())?.unwrap_or_default(),
    ))
}

/// For each CPU, the fraction of the time since `before` in which it was busy, from 0 to 1.
pub fn since(before: &Ticks) -> Result<BTreeMap<u32, f64>> {
    let part = |(cpu, (worked, all)): (u32, (u64, u64))| {
        let (worked_then, all_then) = before.get(&cpu)?;
        let passed = all.saturating_sub(*all_then).max(1);
        Some((
            cpu,
            worked.saturating_sub(*worked_then).min(passed) as f64 / passed as f64,
        ))
    };
    Ok(ticks()?.into_iter().filter_map(part).collect())
}

fn parse(stat: &str) -> Ticks {
    let of_cpu = |line: &str| {
        let (cpu, counts) = line.strip_prefix("cpu")?.split_once(' ')?;
        let mut counts = counts
            .split(' ')
            .map_while(|count| count.parse::<u64>().ok());
        let [user, nice, system, idle, iowait, irq, softirq] =
            [(); 7].map(|()| counts.next().unwrap_or(0));
        let worked = user + nice + system + irq + softirq;
        Some((cpu.parse().ok()?, (worked, worked + idle + iowait)))
    };
    stat.lines().filter_map(of_cpu).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn waiting_for_a_disk_is_no_work_and_the_sum_of_all_cpus_is_no_cpu() {
        let stat = "cpu  9 9 9 9 9 9 9\ncpu3 1 2 4 100 200 8 16 0 1 0\nintr 5\n";
        assert_eq!(super::parse(stat), [(3, (31, 331))].into());
    }
}
