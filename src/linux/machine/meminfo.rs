//! How the memory of a NUMA node, or of the whole host, is being used now.

use anyhow::Result;
use procfs::Meminfo;

use crate::sys::files;

/// The memory of one NUMA node, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeMemory {
    pub free: u64,
    /// The file cache that the kernel can drop. Files in tmpfs are not part of it.
    pub file_cache: u64,
    pub reclaimable_slab: u64,
}

impl NodeMemory {
    /// Returns `None` on a kernel without NUMA. There is then only one node, so placement has no
    /// choice to make.
    pub fn read(node: u32) -> Result<Option<Self>> {
        let text = files::read(format!("/sys/devices/system/node/node{node}/meminfo").as_ref())?;
        Ok(text.as_deref().map(Self::parse))
    }

    fn parse(meminfo: &str) -> Self {
        Self {
            free: bytes(meminfo, " MemFree:"),
            file_cache: bytes(meminfo, " Active(file):") + bytes(meminfo, " Inactive(file):"),
            reclaimable_slab: bytes(meminfo, " SReclaimable:"),
        }
    }

    /// The memory that a job can get on this node without the kernel killing anything.
    pub fn available(self) -> u64 {
        self.free + self.file_cache + self.reclaimable_slab
    }
}

/// The size of all the host's swap devices together.
pub fn swap_total() -> Result<u64> {
    Ok(host_meminfo()?.map_or(0, |meminfo| meminfo.swap_total))
}

/// A text that changes whenever the host's pools of huge pages change in size.
pub fn huge_page_pools() -> Result<String> {
    // `hugetlb` covers huge pages of all sizes, but is missing before Linux 4.16. `hugepages_total`
    // covers only the default size.
    let pools = host_meminfo()?.map(|meminfo| (meminfo.hugepages_total, meminfo.hugetlb));
    Ok(format!("{pools:?}"))
}

fn host_meminfo() -> Result<Option<Meminfo>> {
    files::read_procfs("/proc/meminfo".as_ref())
}

/// Finds a figure in a NUMA node's `meminfo`. That file is in sysfs, and has another format than
/// `/proc/meminfo`.
fn bytes(meminfo: &str, name: &str) -> u64 {
    let kilobytes = meminfo
        .split_once(name)
        .and_then(|(_, rest)| rest.split_ascii_whitespace().next()?.parse::<u64>().ok());
    kilobytes.unwrap_or(0) * 1024
}

#[cfg(test)]
mod tests {
    #[test]
    fn file_cache_and_reclaimable_slab_are_available_and_tmpfs_is_not() {
        let meminfo = "Node 0 MemFree:  900 kB\nNode 0 Shmem: 50 kB\nNode 0 Active(file): 100 kB\n\
                       Node 0 Inactive(file): 200 kB\nNode 0 SReclaimable: 30 kB\n";
        assert_eq!(super::NodeMemory::parse(meminfo).available(), 1230 * 1024);
    }
}
