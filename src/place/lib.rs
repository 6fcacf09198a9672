//! Decides a job's CPUs and memory nodes. Pure: machine, request and what is held give a layout.

// ALIASES
#[allow(unused_imports)]
use cpusetctl_linux::{cgroup, machine, problem, sets, sys, text, ticket};
#[allow(unused_imports)]
extern crate self as placement;
// END

mod align;
mod memory;
mod node_search;
mod packing;
mod refusal;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use refusal::{Refusal, renumbering};

use crate::{
    machine::{Machine, SlotMap},
    sets::{Cpus, Mems, Slots},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// A job gets the CPUs of its slots
    Exact,
    /// A job gets as many as it has slots, on the fewest NUMA nodes
    Align,
    /// Log what exact would do, and confine nothing
    Observe,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: Mode,
    /// The layout will be published, so a free unit can stand in for one that is held.
    pub may_deviate: bool,
    pub mems: MemoryNodes,
}

impl Policy {
    /// Whether a job's CPUs have to be its `exec_host` numbers, since nothing else is shown.
    pub fn must_be_literal(self) -> bool {
        self.mode == Mode::Exact && !self.may_deviate
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MemoryNodes {
    /// A fence: the nodes of the job's CPUs, and more if its request needs them.
    Local,
    /// Every node. A settings file can also have this as `auto`.
    #[value(alias = "auto")]
    All,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub slots: Slots,
    pub exclusive: bool,
    /// In bytes, on this host; 0 if the job states none.
    pub memory: u64,
    /// The NUMA nodes that its GPUs are attached to, or that its OpenPBS vnodes stand for.
    pub near: Mems,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub cpus: Cpus,
    pub mems: Mems,
    /// Which slot has which unit. Empty for an exclusive job, and where the slots are unknown.
    pub units: BTreeMap<u32, Cpus>,
    /// The bytes of the job's memory request that are expected on each memory node.
    pub memory: BTreeMap<u32, u64>,
}

impl Layout {
    /// The job's whole request on this host, in bytes.
    pub fn promised(&self) -> u64 {
        self.memory
            .values()
            .fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }
}

/// A job that is on the node already.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub name: String,
    pub layout: Layout,
    /// The holder has every slot, so the server has let the new job share with it.
    pub exclusive: bool,
    /// The holder has ended but can't be killed. Its slots are no longer its own, but its CPUs are.
    pub stuck: bool,
}

impl Holder {
    /// Whether the server has given the new job something that this one holds, which it does only
    /// if this one is suspended or dead.
    pub fn competes_with(&self, request: &Request, map: &SlotMap, mode: Mode) -> bool {
        let has_its_unit = |slot| {
            map.unit(slot)
                .is_some_and(|unit| unit.intersects(&self.layout.cpus))
        };
        // In align mode units and slots part ways, but a holder without units has only its CPUs to
        // go by.
        let goes_by_cpus = mode != Mode::Align || self.layout.units.is_empty();
        self.exclusive
            || request.exclusive
            || request.slots.iter().any(|slot| {
                self.layout.units.contains_key(&slot) || goes_by_cpus && has_its_unit(slot)
            })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub layout: Layout,
    /// The reason for the choice, in a line.
    pub why: String,
}

pub fn place(
    machine: &Machine,
    map: &SlotMap,
    policy: Policy,
    request: &Request,
    holders: &[Holder],
) -> Result<Placed, Refusal> {
    if request.slots.is_empty() {
        return Err(Refusal::NoSlots);
    }
    let beyond: Slots = request
        .slots
        .iter()
        .filter(|&slot| map.unit(slot).is_none())
        .collect();
    if !beyond.is_empty() {
        return Err(Refusal::NoSuchCpu(beyond));
    }
    let room = memory::room(machine, holders);
    let (units, cpus, mut why) = if request.exclusive {
        let cpus = whole_node(machine, map, holders)?;
        (
            BTreeMap::new(),
            cpus,
            "the job has the node to itself".to_owned(),
        )
    } else {
        let (units, why) = choose_units(machine, map, policy, request, holders, &room)?;
        let cpus = Cpus::union_of(units.values());
        (units, cpus, why)
    };
    let all_mems = request.exclusive || policy.mems == MemoryNodes::All;
    let chosen = memory::choose(machine, &cpus, request.memory, &room, all_mems)?;
    if let Some(note) = chosen.note {
        why = format!("{why}; {note}");
    }
    let layout = Layout {
        cpus,
        mems: chosen.mems,
        units,
        memory: chosen.shares,
    };
    Ok(Placed { layout, why })
}

fn whole_node(machine: &Machine, map: &SlotMap, holders: &[Holder]) -> Result<Cpus, Refusal> {
    let cpus = machine.usable.without(&map.reserved);
    if cpus.is_empty() {
        return Err(Refusal::TooFew { wanted: 1, free: 0 });
    }
    match holders
        .iter()
        .find(|holder| holder.stuck && holder.layout.cpus.intersects(&cpus))
    {
        Some(holder) => Err(Refusal::held(holder, &cpus)),
        None => Ok(cpus),
    }
}

fn choose_units(
    machine: &Machine,
    map: &SlotMap,
    policy: Policy,
    request: &Request,
    holders: &[Holder],
    room: &memory::Room,
) -> Result<(BTreeMap<u32, Cpus>, String), Refusal> {
    let blocking: Vec<_> = holders
        .iter()
        .filter(|holder| holder.stuck || !holder.exclusive)
        .collect();
    let held = Cpus::union_of(blocking.iter().map(|holder| &holder.layout.cpus));
    let mut units = shared_units(machine, map, policy, &request.slots, &blocking);
    let shared: Slots = units.keys().copied().collect();
    let mut open: Vec<u32> = request.slots.without(&shared).iter().collect();
    let mut reasons = Vec::new();

    if policy.mode != Mode::Align {
        let own = |slot: &u32| &map.units[*slot as usize];
        let unusable: Slots = open
            .iter()
            .copied()
            .filter(|slot| !own(slot).is_subset(&machine.usable))
            .collect();
        if !unusable.is_empty() {
            return Err(Refusal::Unusable(unusable));
        }
        let wanted = Cpus::union_of(open.iter().map(own));
        if let Some(holder) = blocking
            .iter()
            .find(|holder| holder.layout.cpus.intersects(&wanted))
        {
            if !policy.may_deviate {
                return Err(Refusal::held(holder, &wanted));
            }
            reasons.push(format!(
                "CPUs {} are held, so others stand in",
                wanted.intersection(&held)
            ));
        } else {
            reasons.push(format!("the {} of its slots", map.noun()));
        }
        let free = open.extract_if(.., |slot| !own(slot).intersects(&held));
        units.extend(free.map(|slot| (slot, own(&slot).clone())));
    }

    if !open.is_empty() {
        let settled = Cpus::union_of(units.values());
        let taken = held.union(&settled);
        let free: Vec<&Cpus> = map
            .usable_units(machine)
            .map(|(_, unit)| unit)
            .filter(|unit| !unit.intersects(&taken))
            .collect();
        if free.len() < open.len() {
            return Err(Refusal::TooFew {
                wanted: open.len(),
                free: free.len(),
            });
        }
        let wish = align::Wish {
            count: open.len(),
            settled: &settled,
            busy: &held.without(&settled),
            request,
            room,
        };
        let choice = align::choose(machine, &free, &wish);
        units.extend(open.into_iter().zip(choice.units.into_iter().cloned()));
        reasons.push(choice.why);
    }
    if !shared.is_empty() {
        reasons.push(format!(
            "slots {shared} keep the CPUs of the job that also holds them"
        ));
    }
    Ok((units, reasons.join("; ")))
}

/// The server gives a suspended job's slots away. The newcomer takes the same units, so that every
/// slot keeps one unit and both jobs still fit when the first is resumed.
fn shared_units(
    machine: &Machine,
    map: &SlotMap,
    policy: Policy,
    slots: &Slots,
    holders: &[&Holder],
) -> BTreeMap<u32, Cpus> {
    let mut units = BTreeMap::new();
    let mut taken = Cpus::union_of(
        holders
            .iter()
            .filter(|holder| holder.stuck)
            .map(|holder| &holder.layout.cpus),
    );
    for (&slot, unit) in holders.iter().flat_map(|holder| &holder.layout.units) {
        if !slots.contains(slot) || units.contains_key(&slot) || unit.intersects(&taken) {
            continue;
        }
        // A unit from before `slots` or `reserved` was changed is no unit now.
        let is_unit =
            map.unit(slot) == Some(unit) || policy.may_deviate && map.units.contains(unit);
        if is_unit && unit.is_subset(&machine.usable) {
            taken = taken.union(unit);
            units.insert(slot, unit.clone());
        }
    }
    units
}
