//! Chooses a job's memory nodes once its CPUs are known, and estimates how much it will use of each.

use std::collections::BTreeMap;

use cpusetctl_linux::{
    machine::Machine,
    sets::{Cpus, Mems},
};

use super::{Holder, Refusal};

/// For each memory node, the bytes that no job has asked for. Nodes that jobs may not use are left out,
/// and so are the nodes that are a GPU's own memory.
pub type Room = BTreeMap<u32, u64>;

pub struct MemoryChoice {
    pub mems: Mems,
    /// The bytes of the job's request that are expected on each node.
    pub shares: BTreeMap<u32, u64>,
    /// Why the job gets other nodes than those of its CPUs, if it does.
    pub note: Option<String>,
}

pub fn room(machine: &Machine, holders: &[Holder]) -> Room {
    let ordinary = machine.ordinary_nodes();
    let mut room: Room = ordinary.map(|node| (node.id, node.bytes)).collect();
    for (node, bytes) in holders.iter().flat_map(|holder| &holder.layout.memory) {
        room.entry(*node)
            .and_modify(|left| *left = left.saturating_sub(*bytes));
    }
    room
}

/// Chooses the nodes of `cpus`, and adds the nearest other nodes until there is room for `wanted` bytes.
/// With `all_nodes` the job may use every node, and the choice only serves to estimate its shares.
///
/// A request that is larger than all the room gets every node. Refusing such a job is up to the scheduler.
pub fn choose(
    machine: &Machine,
    cpus: &Cpus,
    wanted: u64,
    room: &Room,
    all_nodes: bool,
) -> Result<MemoryChoice, Refusal> {
    let home = Mems::union_of(machine.domains_of(cpus).map(|domain| &domain.nodes));
    let near = machine.nearest_memory(cpus).ok_or(Refusal::NoMemory)?;

    // The kernel puts a page on the node of the CPU that first touches it. So the near nodes fill up
    // together, and only then does the job's memory spill to the far nodes.
    let near_room = near
        .iter()
        .fold(0, |sum: u64, node| sum.saturating_add(room[&node]));
    let near_part = u128::from(wanted.min(near_room));
    let share = |node| (near_part * u128::from(room[&node]) / u128::from(near_room.max(1))) as u64;
    let mut shares: BTreeMap<u32, u64> = near.iter().map(|node| (node, share(node))).collect();
    let mut far: Vec<u32> = room
        .keys()
        .copied()
        .filter(|&node| !near.contains(node))
        .collect();
    far.sort_by_cached_key(|&node| {
        (
            (machine.least_distance(&home, node)).or(machine.least_distance(&near, node)),
            room[&node] == 0,
        )
    });
    let mut missing = wanted.saturating_sub(near_room);
    for node in far {
        if missing == 0 {
            break;
        }
        shares.insert(node, missing.min(room[&node]));
        missing = missing.saturating_sub(room[&node]);
    }

    // Bytes that fit on no node are booked on the first, so that the shares add up to the request.
    let unplaced = wanted.saturating_sub(shares.values().sum());
    shares
        .values_mut()
        .take(1)
        .for_each(|bytes| *bytes += unplaced);
    let used: Mems = shares.keys().copied().collect();
    shares.retain(|_, bytes| *bytes > 0);
    let note = if all_nodes {
        None
    } else if used != near {
        Some(format!(
            "memory nodes {} added to fit its memory",
            used.without(&near)
        ))
    } else {
        (!near.is_subset(&home))
            .then(|| format!("no local memory, so the nearest: {}", near.without(&home)))
    };
    // Every job gets all the nodes that are GPU memory. Any GPU can be the job's, and CUDA fails to
    // start without its GPU's node.
    let given = machine
        .nodes
        .iter()
        .filter(|node| node.usable && (all_nodes || node.is_gpu || used.contains(node.id)));
    Ok(MemoryChoice {
        mems: given.map(|node| node.id).collect(),
        shares,
        note,
    })
}
