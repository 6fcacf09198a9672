//! Chooses memory nodes for CPUs that are already chosen.

use std::collections::BTreeMap;

use super::{Holder, Layout, Refusal};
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

/// The layouts, by their index, whose memory nodes are promised twice over, each with the nodes
/// that it needs.
///
/// Pages go to whoever touches them first, so any job that may use one of a job's nodes can put its
/// whole request there. The kernel then kills for memory, however much the other nodes have free.
pub fn widen(machine: &Machine, layouts: &[&Layout]) -> Vec<(usize, Mems)> {
    let capacity = room(machine, &[]);
    let ordinary: Mems = capacity.keys().copied().collect();
    let nodes_of = |layout: &Layout| layout.mems.intersection(&ordinary);
    // Jobs with the same nodes fare alike: by those, the nodes that they get and the sum of their
    // requests.
    let mut groups = BTreeMap::<Mems, (Mems, u128)>::new();
    for layout in layouts
        .iter()
        .filter(|layout| layout.mems.intersects(&ordinary))
    {
        groups
            .entry(nodes_of(layout))
            .or_insert((nodes_of(layout), 0))
            .1 += u128::from(layout.promised());
    }
    let is_short = |groups: &BTreeMap<Mems, (Mems, u128)>, nodes: &Mems| {
        let rivals = groups
            .values()
            .filter(|(others, _)| others.intersects(nodes));
        let bytes = nodes.iter().map(|node| u128::from(capacity[&node]));
        *nodes != ordinary && rivals.map(|(_, promised)| promised).sum::<u128>() > bytes.sum()
    };
    while let Some((home, (nodes, promised))) = groups
        .iter()
        .find(|(_, (nodes, _))| is_short(&groups, nodes))
    {
        let distance = |&to: &u32| home.iter().map(|from| machine.distance(from, to)).min();
        let wider = nodes
            .iter()
            .chain(ordinary.without(nodes).iter().min_by_key(distance))
            .collect();
        groups.insert(home.clone(), (wider, *promised));
    }
    let wider = |(index, layout): (usize, &&Layout)| {
        let (nodes, _) = groups.get(&nodes_of(layout))?;
        (!nodes.is_subset(&layout.mems)).then(|| (index, layout.mems.union(nodes)))
    };
    layouts.iter().enumerate().filter_map(wider).collect()
}

/// Ranks a job for the OOM killer, which takes the process whose size plus this many thousandths of
/// the memory in question is largest. Taking the request off leaves how far a job is over it.
///
/// The kernel's log names a victim's user and score but not its cpuset, so the score differs from
/// those of the user's other jobs, which are `taken`, as far as a few steps allow.
pub fn oom_score_adj(machine: &Machine, promised: u64, taken: &[u16]) -> u16 {
    const HIGHEST: u16 = 1000;
    const STEPS: u16 = 16;
    /// Above a daemon's 0, and within the twentieth of each node that no job is promised.
    const LOWEST: u16 = 50;
    let smallest_node = room(machine, &[]).into_values().min().unwrap_or(0).max(1);
    let request = (u128::from(promised) * 1000 / u128::from(smallest_node)).min(1000) as u16;
    let wanted = if promised == 0 {
        HIGHEST
    } else {
        (HIGHEST - STEPS).saturating_sub(request).max(LOWEST)
    };
    (0..STEPS)
        .map(|step| wanted - step)
        .find(|score| !taken.contains(score))
        .unwrap_or(wanted)
}
