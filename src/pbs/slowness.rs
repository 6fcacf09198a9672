//! Says in one sentence why a run was slow on a host, where its figures make that plain. Pure.

use cpusetctl_node::history::Line;

/// A run that is shorter than this is mostly start-up.
pub const SHORTEST_JUDGED_SECONDS: f64 = 5.0;
/// A job with less memory than this fits into the CPUs' caches, wherever its pages are.
const NOTABLE_BYTES: u64 = 64 << 20;

/// The parts of the run's time in which it waited for a CPU, for memory and for a disk.
pub fn shares(run: &Line) -> [Option<f64>; 3] {
    let seconds = run.seconds().filter(|&seconds| seconds > 0.0);
    [
        run.cpu_stall_seconds,
        run.memory_stall_seconds,
        run.io_stall_seconds,
    ]
    .map(|stalled| Some((stalled? / seconds?).min(1.0)))
}

/// Memory comes first. A job that is short of it reads the same pages again and again, and so also
/// waits for a disk.
pub fn why(run: &Line) -> Option<String> {
    let seconds = run
        .seconds()
        .filter(|&seconds| seconds >= SHORTEST_JUDGED_SECONDS)?;
    let [cpu, memory, io] = shares(run);
    let spent = |share: Option<f64>, least, cause| {
        let percent = share.filter(|&share| share >= least)? * 100.0;
        Some(format!(
            "it spent {percent:.0} % of its time waiting for {cause}"
        ))
    };
    let hits = run.memory_limit_hits.filter(|&hits| hits > 0);
    let for_memory = match hits {
        Some(_) => "memory at its limit; ask for more",
        None => {
            "memory, of which the host was short; tell an admin, if the job kept to its request"
        }
    };
    // Without the kernel's times, all that shows is a job that keeps hitting its limit. One that only
    // streams through a large file does that too.
    let at_limit = || {
        let hits = hits.filter(|&hits| memory.is_none() && hits as f64 >= 10.0 * seconds)?;
        Some(format!(
            "it hit its memory limit {hits} times, and can have been waiting for memory; if it uses its data more than once, ask for more"
        ))
    };
    // A job without CPUs is meant to wait for them.
    let cpu = cpu.filter(|_| run.cpu_count != Some(0));
    let remote = || {
        let is_large = run.memory_peak_without_cache >= Some(NOTABLE_BYTES);
        let percent = run
            .remote_memory_share
            .filter(|&share| is_large && share >= 0.5)?
            * 100.0;
        Some(format!(
            "{percent:.0} % of its memory was on other NUMA nodes than its CPUs, which is slower"
        ))
    };
    spent(memory, 0.1, for_memory)
        .or_else(at_limit)
        .or_else(|| spent(io, 0.3, "a disk"))
        .or_else(|| {
            spent(
                cpu,
                0.3,
                "a CPU; start fewer threads, or spread them with cpusetctl bind",
            )
        })
        .or_else(remote)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_cause_is_named_and_memory_comes_before_the_disk_that_it_keeps_busy() {
        for (seconds, [cpu, memory, io], hits, remote, words) in [
            (
                100,
                [1, 40, 45],
                900,
                0.0,
                "40 % of its time waiting for memory at its limit; ask for more",
            ),
            (100, [1, 40, 45], 0, 0.0, "the host was short"),
            (
                100,
                [1, 2, 45],
                900,
                0.0,
                "45 % of its time waiting for a disk",
            ),
            (
                100,
                [140, 0, 0],
                0,
                0.9,
                "100 % of its time waiting for a CPU",
            ),
            (100, [1, 0, 0], 0, 0.9, "90 % of its memory"),
            (
                100,
                [-1, -1, -1],
                5000,
                0.0,
                "hit its memory limit 5000 times",
            ),
            (100, [-1, -1, -1], 50, 0.0, ""),
            (100, [20, 5, 20], 5000, 0.3, ""),
            (2, [2, 2, 2], 900, 1.0, ""),
        ] {
            let known = |seconds: i32| (seconds >= 0).then_some(seconds.into());
            let run = Line {
                walltime: known(seconds),
                cpu_stall_seconds: known(cpu),
                memory_stall_seconds: known(memory),
                io_stall_seconds: known(io),
                memory_limit_hits: Some(hits),
                remote_memory_share: Some(remote),
                memory_peak_without_cache: Some(1 << 30),
                ..Line::default()
            };
            let found = why(&run).unwrap_or_default();
            assert!(
                found.contains(words) && found.is_empty() == words.is_empty(),
                "{words}: {found}"
            );
        }
    }
}
