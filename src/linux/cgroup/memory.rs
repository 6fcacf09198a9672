//! The memory controller: a cgroup's limit, and what it has used.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, ensure};
use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use super::{Cgroup, Version, directory::counter};
use crate::{machine::meminfo, sys::Deadline, text::size};

/// The largest page size of any common kernel. The kernel rounds a limit down to whole pages, so a
/// limit that is read back can be lower by up to this much.
const LARGEST_PAGE: u64 = 64 << 10;
/// Any limit from this size up means "no limit". v1 shows that as a number close to `i64::MAX`.
const NO_LIMIT_FROM: u64 = 1 << 62;
/// v1's limit on memory and swap together.
const V1_WITH_SWAP: &str = "memory.memsw.limit_in_bytes";
/// v2's limit on swap alone.
const V2_SWAP: &str = "memory.swap.max";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryLimit {
    pub bytes: u64,
    /// The swap that is allowed in addition to `bytes`. `None` if the kernel doesn't count swap.
    pub swap: Option<u64>,
}

/// A cgroup's use of memory, in bytes. A figure is `None` if the kernel doesn't report it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUsage {
    /// The memory in use now, without the page cache.
    pub used: Option<u64>,
    /// The most memory that was ever in use, including the page cache.
    pub peak: Option<u64>,
    /// A low estimate of how much of `peak` the processes themselves held, without the page cache.
    pub peak_less_cache: Option<u64>,
    /// The page cache now.
    pub cache: Option<u64>,
    /// The most that was ever in swap. On v2 before Linux 6.5, this is only an upper bound.
    pub swap_peak: Option<u64>,
    /// The part of `used` that is shared memory or files in tmpfs. These can outlive the job.
    pub shared: Option<u64>,
    /// How many processes the kernel has killed for lack of memory, whether the cgroup's limit or
    /// the host ran out.
    pub oom_kills: Option<u64>,
    /// Whether the cgroup has run out of memory at its own limit. v1 doesn't report that.
    pub has_met_its_limit: Option<bool>,
}

impl MemoryUsage {
    /// An upper bound on what the job has ever held, in memory and swap together.
    pub fn most(self) -> Option<u64> {
        Some(self.peak?.saturating_add(self.swap_peak.unwrap_or(0)))
    }
}

impl MemoryLimit {
    /// The value of `swap` for a job that may swap without bound.
    pub const ANY_SWAP: u64 = u64::MAX;

    pub fn allows_any_swap(self) -> bool {
        self.swap >= Some(NO_LIMIT_FROM)
    }

    /// Whether the kernel's limit equals this limit, allowing for rounding to whole pages.
    pub fn is_met_by(self, in_kernel: Option<Self>) -> bool {
        let is_alike = |one: u64, other: u64| {
            one.abs_diff(other) < LARGEST_PAGE || one.min(other) >= NO_LIMIT_FROM
        };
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

/// The cgroup's own memory limit, or `None` if it has no limit.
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
        cgroup.write_if_exists(V2_SWAP, &swap.to_string())?;
    } else if let Some(both_so_far) = cgroup.read_number(V1_WITH_SWAP)? {
        let both = bytes.saturating_add(swap);
        let set_both = || cgroup.write(V1_WITH_SWAP, &both.to_string());
        // v1 refuses a limit on memory that is above the limit on memory and swap together. So the
        // order of the writes depends on whether the limits go up or down.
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

/// Whether the limit on all jobs together, which is set on `parent`, is `bytes`. `None` means no
/// limit.
pub fn has_joint_limit(parent: &Cgroup, bytes: Option<u64>) -> Result<bool> {
    Ok(match (bytes, read_bytes_limit(parent)?) {
        (Some(wanted), Some(given)) => wanted.abs_diff(given) < LARGEST_PAGE,
        (wanted, given) => wanted == given,
    })
}

/// Sets the limit on all the jobs in `parent` together, or lifts it for `None`. Swap gets no limit.
///
/// To meet a lower limit the kernel first drops file cache. On v1 that can wait for a disk.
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
    // v1 refuses a limit above the one on memory and swap together, which OpenPBS's stock hook may
    // have left on this parent.
    let with_swap = parent.read_number(V1_WITH_SWAP)?;
    if with_swap.is_some_and(|both| both < bytes.unwrap_or(NO_LIMIT_FROM)) {
        parent.write(V1_WITH_SWAP, none)?;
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

/// Makes a cgroup's limit and usage cover its children. Before Linux 5.11, v1 does that only when
/// asked.
pub(super) fn count_children(parent: &Cgroup) -> Result<()> {
    parent.write_if_exists("memory.use_hierarchy", "1")
}

/// The cgroup's memory that isn't file cache, so the kernel can't simply drop it. With a limit
/// below this, v2 would kill a process, and v1 would refuse the limit.
pub fn unreclaimable(cgroup: &Cgroup) -> Result<u64> {
    let (charged, stat) = (charged(cgroup)?, Stat::read(cgroup)?);
    Ok(charged.saturating_sub(stat.cache().unwrap_or(0)))
}

/// All the memory that the kernel counts against the cgroup, including file cache.
fn charged(cgroup: &Cgroup) -> Result<u64> {
    let file = match cgroup.version {
        Version::V2 => "memory.current",
        _ => "memory.usage_in_bytes",
    };
    Ok(cgroup.read_number(file)?.unwrap_or(0))
}

/// Drops the file cache of a cgroup that has no processes.
///
/// The kernel drops cache to meet a lower limit. So this lowers the limit in steps, and checks the
/// deadline between the steps. That works on every kernel, whereas only recent ones have
/// `memory.reclaim`.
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
        // On v1 the write fails if the kernel can't free enough. That matters only if nothing was
        // freed.
        let written = cgroup.write(file, &before.saturating_sub(cache.min(STEP)).to_string());
        if charged(cgroup)? >= before {
            // Nothing was freed. Pages that are waiting to be written to disk can be freed later,
            // so wait for those. Any other pages are in use by someone else, so give up.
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
        peak_less_cache: peak.and_then(|peak| stat.without_cache(peak, page_size())),
        cache: stat.cache(),
        swap_peak,
        shared,
        oom_kills: counter(&events, "oom_kill"),
        has_met_its_limit: counter(&events, "oom").map(|count| count > 0),
    })
}

/// An upper bound on the peak of swap, which v2 doesn't report before Linux 6.5. A page can only
/// have been in swap if the kernel has reclaimed it, and the kernel counts reclaimed pages.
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

/// Divides `used` bytes, the processes' own and shared memory, among the memory nodes that hold
/// them.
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

/// How much of the cgroup's file cache and shared memory is mapped by any process, even by a
/// process in another cgroup.
pub(super) fn mapped(cgroup: &Cgroup) -> Result<u64> {
    let name = match cgroup.version {
        Version::V2 => "file_mapped",
        _ => "mapped_file",
    };
    Ok(Stat::read(cgroup)?.get(name).unwrap_or(0))
}

/// How the lines of `memory.numa_stat` that we want begin. The first entry is v1's, and the other
/// two are v2's.
const USED_LINES: [&str; 3] = ["hierarchical_anon=", "anon ", "shmem "];
const CACHE_LINES: [&str; 3] = ["hierarchical_file=", "active_file ", "inactive_file "];

/// Divides `used` among the memory nodes, in proportion to the figures in the `wanted` lines. Using
/// proportions makes the unit irrelevant: v1 counts pages, and v2 counts bytes.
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

/// On v1, whether this cgroup or any cgroup above it has a memory limit.
pub(super) fn is_under_a_limit(cgroup: &Cgroup) -> Result<bool> {
    let bytes = counter(&cgroup.read("memory.stat")?, "hierarchical_memory_limit");
    Ok(bytes.is_some_and(|bytes| bytes < NO_LIMIT_FROM))
}

/// Whether the cgroup has the memory controller's files.
pub fn is_enabled(cgroup: &Cgroup) -> bool {
    cgroup.path_of(limit_file(cgroup)).exists()
}

/// Whether the kernel counts and limits swap. Don't ask this of v2's root, which never has the
/// file.
pub fn counts_swap(cgroup: &Cgroup) -> bool {
    [V2_SWAP, V1_WITH_SWAP]
        .iter()
        .any(|file| cgroup.path_of(file).exists())
}

/// The figures in `memory.stat`, including those of the cgroup's descendants.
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

    /// The file cache that the kernel can drop. Files in tmpfs are not part of it.
    fn cache(&self) -> Option<u64> {
        Some(self.get("active_file")? + self.get("inactive_file")?)
    }

    /// Subtracts from `peak` all the file cache that may have been part of it. That is the cache
    /// that is still here, and the cache that has since been reclaimed, or whose file was deleted.
    fn without_cache(&self, peak: u64, page: u64) -> Option<u64> {
        // The kernel counts events in pages. No common machine has huge pages below 2 MiB, so this
        // size errs on the low side.
        let huge_page = 2 << 20;
        let bytes = |event, each: u64| self.get(event).unwrap_or(0).saturating_mul(each);
        let (cache, faulted) = (self.cache()?, bytes("pgfault", page));
        Some(if self.get("pgpgin").is_some() {
            // v1 counts every page that was ever charged. A page that came without a page fault was
            // file cache.
            peak.saturating_sub(cache.max(bytes("pgpgin", page).saturating_sub(faulted)))
        } else {
            // v2 counts the pages that were reclaimed. Also, the processes can't have held more
            // pages than they faulted in.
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
                stat.without_cache(1000 << 12, 1 << 12),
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
