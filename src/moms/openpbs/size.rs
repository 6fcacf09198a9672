//! With the setting `node_resources`, works out the vnodes that this host reports. Pure.
//!
//! The names and figures are those that the stock hook reports, so that the scheduler sees no change
//! when a site takes over from it.

use cpusetctl_linux::machine::{Machine, SlotMap, gpu::Inventory};
use serde::{Deserialize, Serialize};

/// A node's memory differs by a few pages from boot to boot. So each vnode keeps this much back, and
/// then rounds down to whole megabytes.
const KEPT_BACK: u64 = 1 << 20;

/// What a vnode offers. Sizes are in megabytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vnode {
    pub name: String,
    pub ncpus: usize,
    pub ngpus: usize,
    pub mem: u64,
    /// Memory and swap together.
    pub vmem: u64,
    /// The pools of huge pages, which are not part of `mem`.
    pub hpmem: u64,
}

/// What the host has for jobs.
pub struct Hardware<'a> {
    pub machine: &'a Machine,
    pub map: &'a SlotMap,
    pub inventory: &'a Inventory,
    pub reserved_memory: u64,
    pub swap: u64,
}

impl Vnode {
    /// A vnode that offers nothing.
    pub fn empty(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }

    fn with_memory(self, bytes: u64, swap: u64, huge_bytes: u64) -> Self {
        let bytes = bytes.saturating_sub(KEPT_BACK);
        Self {
            mem: bytes >> 20,
            vmem: (bytes + swap) >> 20,
            hpmem: huge_bytes >> 20,
            ..self
        }
    }
}

/// The whole host as one vnode.
pub fn of_host(name: &str, hardware: &Hardware) -> Vnode {
    let Hardware {
        machine,
        map,
        inventory,
        ..
    } = hardware;
    let bytes = machine
        .ordinary_memory()
        .saturating_sub(hardware.reserved_memory);
    let huge_bytes = machine.ordinary_nodes().map(|node| node.huge_bytes).sum();
    let vnode = Vnode {
        ncpus: map.usable_units(machine).count(),
        ngpus: inventory.usable().len(),
        ..Vnode::empty(name)
    };
    vnode.with_memory(bytes, hardware.swap, huge_bytes)
}

/// The host's own vnode, which offers nothing, and a vnode `NAME[N]` for each NUMA node N that has
/// CPUs or memory for jobs.
pub fn of_numa_nodes(name: &str, hardware: &Hardware) -> Vec<Vnode> {
    let Hardware {
        machine,
        map,
        inventory,
        ..
    } = hardware;
    let nodes = machine.nodes.iter().filter(|node| !node.is_gpu);
    let mut nodes = Vec::from_iter(nodes.filter(|node| {
        node.usable
            || machine
                .domains
                .iter()
                .any(|it| it.home().first() == Some(node.id))
    }));
    // CPUs and GPUs whose NUMA node is unknown go to the first vnode.
    let ids = Vec::from_iter(nodes.iter().map(|node| node.id));
    let vnode_for = |node: Option<u32>| node.filter(|id| ids.contains(id)).or(ids.first().copied());
    let of_units = map.usable_units(machine).map(|(_, unit)| {
        vnode_for(
            machine
                .domains_of(unit)
                .find_map(|domain| domain.home().first()),
        )
    });
    let usable_gpus = inventory.usable();
    let of_gpus = usable_gpus
        .iter()
        .map(|number| vnode_for(inventory.gpus[&number].node));
    let (of_units, of_gpus) = (Vec::from_iter(of_units), Vec::from_iter(of_gpus));

    // The reserve is spread evenly. The smallest nodes come first, so that the larger ones make up
    // for any that lacks its part.
    nodes.sort_by_key(|node| (node.usable, node.bytes));
    let (mut reserve, mut vnodes) = (hardware.reserved_memory, Vec::new());
    for (done, node) in nodes.iter().enumerate() {
        let [bytes, huge_bytes] =
            [node.bytes, node.huge_bytes].map(|it| it * u64::from(node.usable));
        let part = (reserve / (nodes.len() - done) as u64).min(bytes);
        reserve -= part;
        let count = |homes: &[Option<u32>]| homes.iter().filter(|&&id| id == Some(node.id)).count();
        let vnode = Vnode {
            ncpus: count(&of_units),
            ngpus: count(&of_gpus),
            ..Vnode::empty(&format!("{name}[{}]", node.id))
        };
        let swap = hardware.swap / nodes.len() as u64;
        vnodes.push((node.id, vnode.with_memory(bytes - part, swap, huge_bytes)));
    }
    // The server lists vnodes in the order in which they were made, and the scheduler fills them so.
    vnodes.sort_by_key(|(id, _)| *id);
    let vnodes = vnodes.into_iter().map(|(_, vnode)| vnode);
    [Vnode::empty(name)].into_iter().chain(vnodes).collect()
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::machine::{self, SlotKind, gpu::Gpu};

    use super::*;

    /// The host's vnode and then its NUMA vnodes, each as `NAME NCPUS NGPUS MEM VMEM`.
    fn sizes(machine: &Machine, kind: SlotKind, reserved: &str, reserved_megabytes: u64) -> String {
        let gpu = |node| Gpu {
            node,
            devices: vec![(195, 0)],
            ..Gpu::default()
        };
        let gpus = [gpu(Some(8)), gpu(None), gpu(Some(8)), Gpu::default()];
        let hardware = Hardware {
            machine,
            map: &SlotMap::new(machine, kind, &reserved.parse().unwrap()),
            inventory: &Inventory {
                gpus: (0..).zip(gpus).collect(),
                ..Inventory::default()
            },
            reserved_memory: reserved_megabytes << 20,
            swap: 200 << 20,
        };
        let vnodes = [vec![of_host("n", &hardware)], of_numa_nodes("n", &hardware)].concat();
        let spell = |it: &Vnode| {
            format!(
                "{} {} {} {} {}",
                it.name, it.ncpus, it.ngpus, it.mem, it.vmem
            )
        };
        Vec::from_iter(vnodes.iter().map(spell)).join(", ")
    }

    #[test]
    fn vnodes_have_the_kernels_numbers_and_add_up_to_no_more_than_the_host() {
        let description = "pack:2 numa:1(indexes=0,8 memory=4GiB) core:4 pu:2";
        let mut machine = machine::from_description(description).unwrap();
        assert_eq!(
            sizes(&machine, SlotKind::Core, "0-1", 1024),
            "n 7 3 7167 7367, n 0 0 0 0, n[0] 3 1 3583 3683, n[8] 4 2 3583 3683"
        );
        (machine.nodes[1].bytes, machine.nodes[1].usable) = (0, false);
        assert_eq!(
            sizes(&machine, SlotKind::Logical, "", 1024),
            "n 16 3 3071 3271, n 0 0 0 0, n[0] 8 1 3071 3171, n[8] 8 2 0 100"
        );
    }
}
