//! Chooses memory nodes for CPUs that are already chosen.

use std::collections::BTreeMap;

use super::{Holder, Refusal};
use crate::{
    machine::Machine,
    sets::{Cpus, Mems},
};

/// The bytes that no job has asked for, on each node that can hold a job's ordinary memory.
pub type Room = BTreeMap<u32, u64>;

pub struct Chosen {
    pub mems: Mems,
    pub shares: BTreeMap<u32, u64>,
    pub note: Option<String>,
}

pub fn room(machine: &Machine, holders: &[Holder]) -> Room {
    let ordinary = machine
        .nodes
        .iter()
        .filter(|node| node.usable && !node.is_gpu);
    let mut room: Room = ordinary.map(|node| (node.id, node.bytes)).collect();
    for (node, bytes) in holders.iter().flat_map(|holder| &holder.layout.memory) {
        room.entry(*node)
            .and_modify(|left| *left = left.saturating_sub(*bytes));
    }
    room
}

/// A request that fits nowhere gets every node: refusing it is the scheduler's business.
pub fn choose(
    machine: &Machine,
    cpus: &Cpus,
    wanted: u64,
    room: &Room,
    all: bool,
) -> Result<Chosen, Refusal> {
    let home = Mems::union_of(machine.domains_of(cpus).map(|domain| &domain.nodes));
    let distance = |from: &Mems, to: u32| from.iter().map(|node| machine.distance(node, to)).min();
    let mut near = Mems::default();
    for domain in machine.domains_of(cpus) {
        let mut local: Mems = domain
            .nodes
            .iter()
            .filter(|node| room.contains_key(node))
            .collect();
        if local.is_empty() {
            let nearest = room
                .keys()
                .min_by_key(|&&node| distance(domain.home(), node));
            local = Mems::single(*nearest.ok_or(Refusal::NoMemory)?);
        }
        near = near.union(&local);
    }

    // First touch fills the near nodes together, and only then spills to the others.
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
            distance(&home, node).or(distance(&near, node)),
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

    // What fits nowhere is still promised, and later jobs have to reckon with it.
    let unplaced = wanted.saturating_sub(shares.values().sum());
    shares
        .values_mut()
        .take(1)
        .for_each(|bytes| *bytes += unplaced);
    let used: Mems = shares.keys().copied().collect();
    shares.retain(|_, bytes| *bytes > 0);
    let note = if all {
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
    // Any of the GPUs can be the job's, and CUDA fails to start without its GPU's memory node.
    let given = machine
        .nodes
        .iter()
        .filter(|node| node.usable && (all || node.is_gpu || used.contains(node.id)));
    Ok(Chosen {
        mems: given.map(|node| node.id).collect(),
        shares,
        note,
    })
}
