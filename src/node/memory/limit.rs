//! Decides a job's memory limit. This file does no I/O.

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    text::size,
};
use cpusetctl_settings::{DefaultMemory, MemoryRules};

use crate::{Grant, Share, cgroup::MemoryLimit, machine::Machine};

/// The smallest limit that we set. A smaller limit can kill a job's shell before it runs anything.
pub const FLOOR: u64 = 32 << 20;

/// The bytes that all jobs together may have: the node's memory less `reserved_memory`.
pub fn for_all_jobs(machine: &Machine, rules: MemoryRules) -> Result<u64> {
    let total = machine.ordinary_memory();
    let left = total.saturating_sub(rules.reserved);
    if left < FLOOR && rules.reserved > 0 {
        return Err(ErrorKind::Input.error(
            format!(
                "reserved_memory is {}, which leaves jobs nothing of this node's {}",
                size(rules.reserved),
                size(total)
            ),
            "lower reserved_memory",
        ));
    }
    Ok(left)
}

/// The limit of a new run, if the settings limit memory. The limit is the job's share, or the
/// settings' default if the job has asked for no memory. The node has `all_cpus` CPUs for jobs.
pub(crate) fn for_new_run(
    grant: &Grant,
    rules: MemoryRules,
    capacity: u64,
    all_cpus: usize,
    host: &str,
) -> Result<Option<MemoryLimit>> {
    if !rules.limits {
        return Ok(None);
    }
    let share = grant.share.as_ref().map_err(|unknown| unknown.explain())?;
    let has_whole_node = grant.request.exclusive && !grant.holds_no_cpus;
    let cpus = (!has_whole_node).then_some(grant.request.slots.len());
    let requested = of_request(*share, rules.may_swap, capacity, host)?;
    Ok(requested.or_else(|| by_default(rules, capacity, cpus, all_cpus)))
}

/// The limit for a job that has asked for `share`, or `None` if the job has asked for no memory.
/// `capacity` is from `for_all_jobs`.
///
/// A job that states `vmem` may swap what that adds to its `mem`. Any other job may swap without
/// bound if it `may_swap`, and otherwise not at all.
pub fn of_request(
    share: Share,
    may_swap: bool,
    capacity: u64,
    host: &str,
) -> Result<Option<MemoryLimit>> {
    if share.mem > capacity {
        return Err(NodeFault::NotThisNode.mark(ErrorKind::Input.error(
            format!("it asks for {} of memory on {host}, which has {}mb for jobs", size(share.mem), capacity >> 20),
            "ask for less or for a larger node; or have an admin lower reserved_memory, or the memory that the scheduler counts on here",
        )));
    }
    let bytes = share.resident().min(capacity).max(FLOOR);
    let swap = match share {
        Share { vmem: 0, .. } => swap_without_vmem(may_swap),
        Share { mem: 0, .. } => 0,
        Share { vmem, .. } => vmem.saturating_sub(bytes),
    };
    Ok((share.resident() > 0).then_some(MemoryLimit {
        bytes,
        swap: Some(swap),
    }))
}

fn swap_without_vmem(may_swap: bool) -> u64 {
    if may_swap { MemoryLimit::ANY_SWAP } else { 0 }
}

/// The limit for a job that has asked for no memory. The node has `all_cpus` CPUs for jobs, and the
/// job has `cpus` of them. `None` stands for a job that has the node to itself, and so all its memory.
pub(crate) fn by_default(
    rules: MemoryRules,
    capacity: u64,
    cpus: Option<usize>,
    all_cpus: usize,
) -> Option<MemoryLimit> {
    let bytes = match (rules.default, cpus) {
        (DefaultMemory::None, _) => return None,
        (_, None) => capacity,
        (DefaultMemory::Share, Some(cpus)) => {
            (u128::from(capacity) * cpus as u128 / all_cpus.max(1) as u128) as u64
        }
        (DefaultMemory::EachCpu(bytes), Some(cpus)) => bytes.saturating_mul(cpus as u64),
    };
    Some(MemoryLimit {
        bytes: bytes.min(capacity).max(FLOOR),
        swap: Some(swap_without_vmem(rules.may_swap)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MACHINE;

    fn in_megabytes(limit: Option<MemoryLimit>) -> Option<(u64, u64)> {
        limit.map(|limit| (limit.bytes >> 20, limit.swap.unwrap() >> 20))
    }

    #[test]
    fn a_limit_is_the_request_and_swap_is_what_vmem_adds_to_it() {
        let limit = |mem: u64, vmem: u64| {
            of_request(
                Share {
                    mem: mem << 20,
                    vmem: vmem << 20,
                },
                false,
                1000 << 20,
                "n1",
            )
        };
        for (mem, vmem, expected) in [
            (0, 0, None),
            (100, 0, Some((100, 0))),
            (100, 300, Some((100, 200))),
            (100, 50, Some((100, 0))),
            (0, 300, Some((300, 0))),
            (0, 5000, Some((1000, 0))),
            (1000, 0, Some((1000, 0))),
            (1, 0, Some((32, 0))),
            (1, 100, Some((32, 68))),
        ] {
            assert_eq!(
                in_megabytes(limit(mem, vmem).unwrap()),
                expected,
                "{mem} {vmem}"
            );
        }
        let refusal = limit(1001, 0).unwrap_err().to_string();
        assert!(
            refusal.contains("1001mb of memory on n1, which has 1000mb"),
            "{refusal}"
        );
    }

    #[test]
    fn a_default_goes_by_the_jobs_cpus_and_stays_within_the_node() {
        use DefaultMemory::{EachCpu, Share};
        for (default, cpus, expected) in [
            (DefaultMemory::None, Some(2), None),
            (DefaultMemory::None, None, None),
            (Share, Some(2), Some(250)),
            (Share, Some(8), Some(1000)),
            (EachCpu(200 << 20), Some(2), Some(400)),
            (EachCpu(200 << 20), Some(8), Some(1000)),
            (EachCpu(1), Some(2), Some(32)),
            (EachCpu(1), None, Some(1000)),
        ] {
            let rules = MemoryRules {
                default,
                ..MemoryRules::default()
            };
            let limit = in_megabytes(by_default(rules, 1000 << 20, cpus, 8));
            assert_eq!(limit, expected.map(|bytes| (bytes, 0)), "{default:?}");
        }
    }

    #[test]
    fn allow_swap_lets_a_job_swap_unless_it_states_vmem() {
        let any = MemoryLimit::ANY_SWAP;
        for (mem, vmem, swap) in [(FLOOR, 0, any), (FLOOR, FLOOR + 5, 5), (0, FLOOR, 0)] {
            let limit = of_request(Share { mem, vmem }, true, 1 << 30, "n1").unwrap();
            assert_eq!(limit.unwrap().swap, Some(swap), "{mem} {vmem}");
        }
        let rules = MemoryRules {
            default: DefaultMemory::Share,
            may_swap: true,
            ..MemoryRules::default()
        };
        assert_eq!(
            by_default(rules, 1 << 30, Some(1), 2).unwrap().swap,
            Some(any)
        );
    }

    #[test]
    fn the_reserve_is_kept_from_all_jobs_and_must_leave_them_something() {
        let left = |reserved| {
            for_all_jobs(
                &MACHINE,
                MemoryRules {
                    reserved,
                    ..MemoryRules::default()
                },
            )
            .ok()
        };
        assert_eq!(
            [left(0), left(1 << 30), left(16 << 30)],
            [Some(16 << 30), Some(15 << 30), None]
        );
    }
}
