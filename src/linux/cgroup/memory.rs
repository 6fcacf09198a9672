//! The memory controller: a cgroup's limit, and what it has used.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, ensure};
use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use super::{Cgroup, Version, directory::counter};
use crate::{machine::meminfo, sys::Deadline, text::size};

/// The kernel rounds a limit down to whole pages, and no common kernel has larger ones.
const LARGEST_PAGE: u64 = 64 << 10;
/// v1 spells "no limit" as the largest signed number of whole pages.
const NO_LIMIT_FROM: u64 = 1 << 62;
/// Memory and swap together.
const V1_WITH_SWAP: &str = "memory.memsw.limit_in_bytes";
const V2_SWAP: &str = "memory.swap.max";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryLimit {
    pub bytes: u64,
    /// On top of `bytes`. `None` where the kernel doesn't count swap.
    pub swap: Option<u64>,
}

/// In bytes. `None` is what the kernel doesn't tell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUsage {
    /// Now, without the page cache.
    pub used: Option<u64>,
    /// With the page cache.
    pub peak: Option<u64>,
    /// What the processes are likely to have had at that peak, erring on the low side.
    pub peak_less_cache: Option<u64>,
    /// The page cache now.
    pub cache: Option<u64>,
    /// The most that was in swap. On v2 before Linux 6.5, it is the most that can have been there.
    pub swap_peak: Option<u64>,
    /// The part of `used` that is files in tmpfs and shared memory, which can outlive a job.
    pub shared: Option<u64>,
    /// Processes that were killed for any lack of memory.
    pub oom_kills: Option<u64>,
    /// It has run into its own limit. v1 doesn't tell.
    pub has_met_its_limit: Option<bool>,
}

impl MemoryUsage {
    /// The job has never held more, in memory and swap together.
    pub fn most(self) -> Option<u64> {
        Some(self.peak?.saturating_add(self.swap_peak.unwrap_or(0)))
    }
}

impl MemoryLimit {
    pub fn is_met_by(self, in_kernel: Option<Self>) -> bool {
        let is_alike = |one: u64, other: u64| one.abs_diff(other) < LARGEST_PAGE;
        in_kernel.is_some_and(|given| {
            let swaps = self.swap.zip(given.swap);
            is_alike(self.bytes, given.bytes)
                && swaps.is_none_or(|(one, other)| is_alike(one, other))
        })
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&size(self.bytes))?;
        match self.swap {
            None | Some(0) => Ok(()),
            Some(NO_LIMIT_FROM..) => out.write_str(" and any swap"),
            Some(swap) => write!(out, " and {} of swap", size(swap)),
        }
    }
}

fn limit_file(cgroup: &Cgroup) -> &'static str {
    match cgroup.version {
        Version::V2 => "memory.max",
        _ => "memory.limit_in_bytes",
    }
}

fn read_bytes_limit(cgroup: &Cgroup) -> Result<Option<u64>> {
    let bytes = cgroup.read_number(limit_file(cgroup))?;
    Ok(bytes.filter(|&bytes| bytes < NO_LIMIT_FROM))
}

/// `None` if it has none.
pub fn limit(cgroup: &Cgroup) -> Result<Option<MemoryLimit>> {
    let Some(bytes) = read_bytes_limit(cgroup)? else {
        return Ok(None);
    };
    let swap = match cgroup.version {
        Version::V2 => cgroup.read_number(V2_SWAP)?,
        _ => (cgroup.read_number(V1_WITH_SWAP)?).map(|both| both.saturating_sub(bytes)),
    };
    Ok(Some(MemoryLimit { bytes, swap }))
}

/// Sets a job's limit and reads it back.
pub(super) fn set_limit(cgroup: &Cgroup, wanted: MemoryLimit) -> Result<()> {
    let (bytes, swap) = (wanted.bytes, wanted.swap.unwrap_or(0));
    let set_bytes = || cgroup.write(limit_file(cgroup), &bytes.to_string());
    if cgroup.version == Version::V2 {
        set_bytes()?;
        cgroup.write_if_offered(V2_SWAP, &swap.to_string())?;
    } else if let Some(both_so_far) = cgroup.read_number(V1_WITH_SWAP)? {
        let both = bytes.saturating_add(swap);
        let set_both = || cgroup.write(V1_WITH_SWAP, &both.to_string());
        // At no moment may the limit on memory be above that on both.
        if both > both_so_far {
            set_both().and_then(|()| set_bytes())?;
        } else {
            set_bytes().and_then(|()| set_both())?;
        }
    } else {
        set_bytes()?;
        if swap == 0 {
            cgroup.write("memory.swappiness", "0")?;
        }
    }
    ensure!(
        wanted.is_met_by(limit(cgroup)?),
        "{} didn't keep its memory limit of {bytes} bytes",
        cgroup.path().display()
    );
    Ok(())
}

/// Whether all the jobs in `parent` together have that limit, or none.
pub fn has_joint_limit(parent: &Cgroup, bytes: Option<u64>) -> Result<bool> {
    Ok(match (bytes, read_bytes_limit(parent)?) {
        (Some(wanted), Some(given)) => wanted.abs_diff(given) < LARGEST_PAGE,
        (wanted, given) => wanted == given,
    })
}

/// Limits all the jobs in `parent` together, or lifts that limit. Their swap stays as it is. A lower
/// limit makes the kernel drop cache first, which on v1 can wait for a disk.
pub fn set_joint_limit(parent: &Cgroup, bytes: Option<u64>) -> Result<()> {
    let none = if parent.version == Version::V2 {
        "max"
    } else {
        "-1"
    };
    if !parent.exists() {
        parent.make_with_parents()?;
        count_children(parent)?;
    }
    let text = bytes.map_or(none.to_owned(), |bytes| bytes.to_string());
    parent.write(limit_file(parent), &text)?;
    ensure!(
        has_joint_limit(parent, bytes)?,
        "{} didn't keep its memory limit",
        parent.path().display()
    );
    Ok(())
}

/// Before Linux 5.11, v1 counts a child's pages against its parent only when asked.
pub(super) fn count_children(parent: &Cgroup) -> Result<()> {
    parent.write_if_offered("memory.use_hierarchy", "1")
}

/// A limit below this would kill on v2, and be refused on v1.
pub fn unreclaimable(cgroup: &Cgroup) -> Result<u64> {
    let (charged, stat) = (charged(cgroup)?, Stat::read(cgroup)?);
    Ok(charged.saturating_sub(stat.cache().unwrap_or(0)))
}

fn charged(cgroup: &Cgroup) -> Result<u64> {
    let file = match cgroup.version {
        Version::V2 => "memory.current",
        _ => "memory.usage_in_bytes",
    };
    Ok(cgroup.read_number(file)?.unwrap_or(0))
}

/// For a cgroup without processes. The kernel drops cache to meet a lower limit, so this lowers one
/// in steps, and looks at the time between them. Unlike `memory.reclaim`, every kernel has that.
pub(super) fn drop_cache(cgroup: &Cgroup, deadline: Deadline) -> Result<()> {
    const STEP: u64 = 256 << 20;
    const LEFTOVER: u64 = 1 << 20;
    let (file, dirty, writeback) = match cgroup.version {
        Version::V2 => ("memory.high", "file_dirty", "file_writeback"),
        _ => (limit_file(cgroup), "dirty", "writeback"),
    };
    loop {
        let (before, stat) = (charged(cgroup)?, Stat::read(cgroup)?);
        let cache = stat.cache().unwrap_or(0);
        if cache <= LEFTOVER {
            return Ok(());
        }
        ensure!(
            !deadline.has_passed(),
            "time ran out with {} left",
            size(cache)
        );
        // v1 gives an error where it falls short.
        let written = cgroup.write(file, &before.saturating_sub(cache.min(STEP)).to_string());
        if charged(cgroup)? >= before {
            // Pages that wait for their disk can go later. Any others are in use by someone else.
            if stat.get(dirty).max(stat.get(writeback)) <= Some(0) {
                return written;
            }
            deadline.pause();
        }
    }
}

pub fn usage(cgroup: &Cgroup) -> Result<MemoryUsage> {
    let (peak, events, anonymous) = match cgroup.version {
        Version::V2 => ("memory.peak", "memory.events", "anon"),
        _ => ("memory.max_usage_in_bytes", "memory.oom_control", "rss"),
    };
    let (stat, events) = (Stat::read(cgroup)?, cgroup.read(events)?);
    let (shared, peak) = (stat.get("shmem"), cgroup.read_number(peak)?);
    let swap_peak = if cgroup.version != Version::V2 {
        let both = cgroup.read_number("memory.memsw.max_usage_in_bytes")?;
        both.zip(peak).map(|(both, peak)| both.saturating_sub(peak))
    } else if let Some(bytes) = cgroup.read_number("memory.swap.peak")? {
        Some(bytes)
    } else {
        Some(most_ever_swapped(cgroup, &stat)?)
    };
    Ok(MemoryUsage {
        used: stat.get(anonymous).map(|bytes| bytes + shared.unwrap_or(0)),
        peak,
        peak_less_cache: peak.and_then(|peak| stat.less_cache(peak, page_size())),
        cache: stat.cache(),
        swap_peak,
        shared,
        oom_kills: counter(&events, "oom_kill"),
        has_met_its_limit: counter(&events, "oom").map(|count| count > 0),
    })
}

/// v2 has no peak of swap before Linux 6.5. But only pages that were reclaimed can have been there.
fn most_ever_swapped(cgroup: &Cgroup, stat: &Stat) -> Result<u64> {
    let reclaimed = stat.get("pgsteal").unwrap_or(0);
    if reclaimed == 0 {
        return Ok(0);
    }
    let allowed = cgroup.read_number(V2_SWAP)?.unwrap_or(u64::MAX);
    let bytes = reclaimed.saturating_mul(page_size());
    Ok(bytes.min(allowed).min(meminfo::swap_total()?))
}

fn page_size() -> u64 {
    let size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
    size.map_or(LARGEST_PAGE, |size| size as u64)
}

/// How `used` bytes of processes' memory and shared memory are spread over the nodes.
pub(super) fn by_node(cgroup: &Cgroup, used: u64) -> Result<BTreeMap<u32, u64>> {
    Ok(spread(&cgroup.read("memory.numa_stat")?, USED_LINES, used))
}

pub(super) fn cache_by_node(cgroup: &Cgroup, cache: u64) -> Result<BTreeMap<u32, u64>> {
    Ok(spread(
        &cgroup.read("memory.numa_stat")?,
        CACHE_LINES,
        cache,
    ))
}

/// How much of its file cache and shared memory some process has mapped, in whichever cgroup.
pub(super) fn mapped(cgroup: &Cgroup) -> Result<u64> {
    let name = match cgroup.version {
        Version::V2 => "file_mapped",
        _ => "mapped_file",
    };
    Ok(Stat::read(cgroup)?.get(name).unwrap_or(0))
}

/// How those lines of `memory.numa_stat` start, on v1 and on v2.
const USED_LINES: [&str; 3] = ["hierarchical_anon=", "anon ", "shmem "];
const CACHE_LINES: [&str; 3] = ["hierarchical_file=", "active_file ", "inactive_file "];

/// v1 counts pages and v2 bytes, so the figures in the `wanted` lines serve as the weights of `used`.
fn spread(numa_stat: &str, wanted: [&str; 3], used: u64) -> BTreeMap<u32, u64> {
    let mut weights = BTreeMap::<u32, u128>::new();
    for line in numa_stat.lines() {
        if wanted.iter().any(|start| line.starts_with(start)) {
            for (node, amount) in line
                .split(" N")
                .filter_map(|field| field.trim().split_once('='))
            {
                if let (Ok(node), Ok(amount @ 1..)) = (node.parse(), amount.parse::<u128>()) {
                    *weights.entry(node).or_default() += amount;
                }
            }
        }
    }
    let total: u128 = weights.values().sum();
    let share = |(node, weight)| (node, (u128::from(used) * weight / total) as u64);
    weights.into_iter().map(share).collect()
}

/// On v1: whether it or a cgroup above it has a limit.
pub(super) fn is_under_a_limit(cgroup: &Cgroup) -> Result<bool> {
    let bytes = counter(&cgroup.read("memory.stat")?, "hierarchical_memory_limit");
    Ok(bytes.is_some_and(|bytes| bytes < NO_LIMIT_FROM))
}

pub fn is_enabled(cgroup: &Cgroup) -> bool {
    cgroup.path_of(limit_file(cgroup)).exists()
}

/// For any cgroup but v2's root.
pub fn counts_swap(cgroup: &Cgroup) -> bool {
    [V2_SWAP, V1_WITH_SWAP]
        .iter()
        .any(|file| cgroup.path_of(file).exists())
}

/// `memory.stat`, with the figures of the cgroups below included.
struct Stat {
    text: String,
    prefix: &'static str,
}

impl Stat {
    fn read(cgroup: &Cgroup) -> Result<Self> {
        Ok(Self {
            text: cgroup.read("memory.stat")?,
            prefix: if cgroup.version == Version::V2 {
                ""
            } else {
                "total_"
            },
        })
    }

    fn get(&self, name: &str) -> Option<u64> {
        counter(&self.text, &format!("{}{name}", self.prefix))
    }

    /// Files in tmpfs are not on these lists.
    fn cache(&self) -> Option<u64> {
        Some(self.get("active_file")? + self.get("inactive_file")?)
    }

    /// `peak` less all the cache that can have been part of it: the cache that is still here, and
    /// the cache that has gone since, because it was reclaimed or its file was deleted.
    fn less_cache(&self, peak: u64, page: u64) -> Option<u64> {
        // Events are counted in pages. No common machine has smaller huge pages than these.
        let huge_page = 2 << 20;
        let bytes = |event, each: u64| self.get(event).unwrap_or(0).saturating_mul(each);
        let (cache, faulted) = (self.cache()?, bytes("pgfault", page));
        Some(if self.get("pgpgin").is_some() {
            // v1 counts every page that was charged. Those that came without a fault were cache.
            peak.saturating_sub(cache.max(bytes("pgpgin", page).saturating_sub(faulted)))
        } else {
            // v2 counts what was reclaimed. And processes can't have had more than they faulted in.
            let touched = faulted.saturating_add(bytes("thp_fault_alloc", huge_page));
            let all_cache = cache.saturating_add(bytes("pgsteal", page));
            peak.saturating_sub(all_cache).min(touched)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_spread_over_its_nodes_from_either_versions_figures() {
        let v1 =
            "anon=9 N0=9 N8=0\nhierarchical_file=7 N0=7 N8=0\nhierarchical_anon=4 N0=1 N1=0 N8=3\n";
        let v2 = "anon N0=4096 N8=4096\nfile N0=99999 N8=8192\nshmem N0=0 N8=8192\nanon_thp N0=5\n";
        for text in [v1, v2] {
            assert_eq!(spread(text, USED_LINES, 400), [(0, 100), (8, 300)].into());
        }
        assert!(spread("", USED_LINES, 400).is_empty());
    }

    #[test]
    fn cache_that_was_reclaimed_or_deleted_is_not_taken_for_the_processes_memory() {
        // The peak is 1,000 pages, and 100 are still cached.
        for (events, pages) in [
            ("pgfault 5000\npgsteal 0", 900),
            ("pgfault 5000\npgsteal 600", 300),
            ("pgfault 50\npgsteal 0", 50),
            ("pgfault 50\nthp_fault_alloc 1", 562),
            ("pgpgin 1000\npgfault 950", 900),
            ("pgpgin 1000\npgfault 50", 50),
        ] {
            let stat = Stat {
                text: format!("active_file 0\ninactive_file 409600\n{events}\n"),
                prefix: "",
            };
            assert_eq!(
                stat.less_cache(1000 << 12, 1 << 12),
                Some(pages << 12),
                "{events}"
            );
        }
    }

    #[test]
    fn a_limit_is_met_to_the_page_and_with_its_swap_where_that_is_counted() {
        let limit = |bytes, swap| MemoryLimit { bytes, swap };
        let wanted = limit(100_000_000, Some(0));
        for (in_kernel, is_met) in [
            (Some(limit(99_999_744, Some(0))), true),
            (Some(limit(99_999_744, None)), true),
            (Some(limit(99_999_744, Some(u64::MAX))), false),
            (Some(limit(99_000_000, Some(0))), false),
            (None, false),
        ] {
            assert_eq!(wanted.is_met_by(in_kernel), is_met, "{in_kernel:?}");
        }
    }
}
