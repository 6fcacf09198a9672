//! How much of a NUMA node's memory is in use, and can't be reclaimed for a job.

use anyhow::Result;

use crate::sys::files;

/// In bytes. A kernel without NUMA has no such file, and no second node to choose.
pub fn unreclaimable(node: u32) -> Result<u64> {
    let text = files::read(format!("/sys/devices/system/node/node{node}/meminfo").as_ref())?;
    Ok(parse(&text.unwrap_or_default()))
}

/// By subtraction, so that huge pages, tmpfs and drivers' memory all count.
fn parse(meminfo: &str) -> u64 {
    let kilobytes = |name: &str| {
        meminfo
            .split_once(name)
            .and_then(|(_, rest)| rest.split_ascii_whitespace().next()?.parse::<u64>().ok())
            .unwrap_or(0)
    };
    let reclaimable = [" Active(file):", " Inactive(file):", " SReclaimable:"].map(kilobytes);
    kilobytes(" MemUsed:").saturating_sub(reclaimable.iter().sum()) * 1024
}

#[cfg(test)]
mod tests {
    #[test]
    fn page_cache_and_reclaimable_slab_do_not_count() {
        let meminfo = "Node 0 MemUsed:  900 kB\nNode 0 Active(anon): 50 kB\nNode 0 Active(file): 100 kB\n\
                       Node 0 Inactive(file): 200 kB\nNode 0 SReclaimable: 30 kB\n";
        assert_eq!(super::parse(meminfo), 570 * 1024);
    }
}
