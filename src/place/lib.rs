//! Decides a job's CPUs and memory nodes. Does no I/O: the machine, the job's request and the other
//! jobs' layouts are all that `place` goes by, and the same input always gives the same layout.
//!
//! Three words recur here:
//! - A *slot* is one of the numbers that the server hands out, such as the 3 in `n1/3`.
//! - A *unit* is the CPUs that one slot stands for: one CPU, or with `slots = "core"` a core's threads.
//! - A *domain* is the CPUs of one NUMA node, together with the memory nodes that are local to them.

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

use cpusetctl_linux::{
    machine::{Machine, SlotMap},
    sets::{Cpus, Mems, Slots},
};

// The comments on these variants are printed by `--help`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// A job gets the CPUs of its slots
    Exact,
    /// A job gets as many as it has slots, on the fewest NUMA nodes
    Align,
    /// Log what exact would do, and confine nothing
    Observe,
}

/// The settings that placement goes by.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: Mode,
    /// Whether a job may get a free unit in place of a unit that another job holds. That is allowed
    /// only if the layout is published, because otherwise qstat would show the wrong CPUs.
    pub may_deviate: bool,
    pub mems: MemoryNodes,
    pub threads: ThreadsPerCore,
}

impl Policy {
    /// Whether a job's CPUs have to be the numbers in its `exec_host`, because the server shows no
    /// other layout.
    pub fn must_be_literal(self) -> bool {
        self.mode == Mode::Exact && !self.may_deviate
    }
}

/// The setting `mems`: which memory nodes a job may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MemoryNodes {
    /// The nodes of the job's CPUs, and more if its request needs them. The manual calls this the fence.
    Local,
    /// Every node. A settings file may also call this `auto`.
    #[value(alias = "auto")]
    All,
}

/// The setting `threads_per_core`. It makes a difference only where a unit is a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadsPerCore {
    All,
    /// A job gets the first thread of each of its cores. No job gets the other threads.
    One,
}

/// What the server has granted a job on this host.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub slots: Slots,
    /// Whether the job gets the whole node, whatever its slots are.
    pub exclusive: bool,
    /// The bytes of memory that the job asks for on this host, or 0 if it doesn't say.
    pub memory: u64,
    /// The NUMA nodes that the job should be near: those of its GPUs, or of its OpenPBS vnodes.
    pub near: Mems,
    /// How many of the slots the server has granted in each domain, by the domain's index. Only
    /// OpenPBS's NUMA vnodes say that.
    pub in_domains: BTreeMap<usize, usize>,
}

/// Where a job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub cpus: Cpus,
    pub mems: Mems,
    /// The unit that each of the job's slots got. This is empty for an exclusive job, and for a job
    /// whose slots are unknown. A unit is listed whole, even if `cpus` has only its first thread.
    pub units: BTreeMap<u32, Cpus>,
    /// The bytes of the job's memory request that are expected on each memory node.
    pub memory: BTreeMap<u32, u64>,
}

impl Layout {
    /// The bytes of memory that the job asked for on this host.
    pub fn promised(&self) -> u64 {
        self.memory
            .values()
            .fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }
}

/// A job that is on the node already, and so holds CPUs and memory.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    /// What a message calls the job.
    pub name: String,
    pub layout: Layout,
    /// The job has the whole node. If the server sends another job all the same, it means the two to
    /// share, so this job's CPUs don't count as taken.
    pub exclusive: bool,
    /// The job has ended, but its processes can't be killed. The server may give its slots to a new
    /// job, but no new job may get its CPUs.
    pub stuck: bool,
}

impl Holder {
    /// Whether the server has given the new job something that this job holds. The server does so only
    /// if this job is suspended or dead.
    pub fn competes_with(&self, request: &Request, map: &SlotMap, mode: Mode) -> bool {
        let has_its_unit = |slot| {
            map.unit(slot)
                .is_some_and(|unit| unit.intersects(&self.layout.cpus))
        };
        // In align mode a slot has no fixed CPUs, so only slots are compared. The exception is a job
        // whose slots are unknown, which can only be compared by its CPUs.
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
    /// The reason for the choice, as one line for people to read.
    pub why: String,
}

/// Chooses the CPUs of a new job, and then its memory nodes. `holders` are the node's other jobs.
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
    let without_unit: Slots = request
        .slots
        .iter()
        .filter(|&slot| map.unit(slot).is_none())
        .collect();
    if !without_unit.is_empty() {
        return Err(Refusal::NoSuchCpu(without_unit));
    }
    let room = memory::room(machine, holders);
    let (units, mut cpus, mut why) = if request.exclusive {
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
    if policy.threads == ThreadsPerCore::One {
        let first_of = |unit: &Cpus| unit.intersection(&cpus).first();
        cpus = map.units.iter().filter_map(first_of).collect();
    }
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

/// The CPUs of an exclusive job: all that aren't reserved. Only a stuck job can be in the way.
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

/// Finds a unit for each of the job's slots, and returns them with the reason for the choice.
///
/// 1. A slot that another job holds too keeps the unit that it has in that job.
/// 2. Unless the mode is align, each other slot gets its own unit, if that unit is free.
/// 3. The slots that the server has granted in a domain get units there, if enough are free.
/// 4. The slots that are left get the free units that `align` finds best.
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
    let mut unplaced: Vec<u32> = request.slots.without(&shared).iter().collect();
    let mut reasons = Vec::new();

    if policy.mode != Mode::Align {
        let own_unit = |slot: &u32| &map.units[*slot as usize];
        let unusable: Slots = unplaced
            .iter()
            .copied()
            .filter(|slot| !own_unit(slot).is_subset(&machine.usable))
            .collect();
        if !unusable.is_empty() {
            return Err(Refusal::Unusable(unusable));
        }
        let wanted = Cpus::union_of(unplaced.iter().map(own_unit));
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
        let free = unplaced.extract_if(.., |slot| !own_unit(slot).intersects(&held));
        units.extend(free.map(|slot| (slot, own_unit(&slot).clone())));
    }

    let (wanted, in_domains) = (unplaced.len(), request.in_domains.iter());
    let in_domains = in_domains.map(|(&domain, &count)| (machine.domains.get(domain), count));
    for (domain, count) in in_domains.chain([(None, usize::MAX)]) {
        let count = count.min(unplaced.len());
        if count == 0 {
            continue;
        }
        let already_placed = Cpus::union_of(units.values());
        let taken = held.union(&already_placed);
        let is_in_domain = |unit: &Cpus| domain.is_none_or(|domain| unit.is_subset(&domain.cpus));
        let free: Vec<&Cpus> = map
            .usable_units(machine)
            .map(|(_, unit)| unit)
            .filter(|unit| !unit.intersects(&taken) && is_in_domain(unit))
            .collect();
        if free.len() < count && domain.is_some() {
            continue;
        }
        if free.len() < count {
            return Err(Refusal::TooFew {
                wanted,
                free: wanted - count + free.len(),
            });
        }
        let needs = align::Needs {
            count,
            already_placed: &already_placed,
            busy: &held.without(&already_placed),
            request,
            room,
        };
        let choice = align::choose(machine, &free, &needs);
        units.extend(
            unplaced
                .drain(..count)
                .zip(choice.units.into_iter().cloned()),
        );
        reasons.push(match domain {
            Some(_) => "on the NUMA nodes of its vnodes".to_owned(),
            None => choice.why,
        });
    }
    reasons.dedup();
    if !shared.is_empty() {
        reasons.push(format!(
            "slots {shared} keep the CPUs of the job that also holds them"
        ));
    }
    Ok((units, reasons.join("; ")))
}

/// The units of those of `slots` that another job holds too.
///
/// The server gives a suspended job's slots to a new job. The new job takes the same units as the
/// suspended job. Each slot then still has only one unit, so there are enough units for all slots
/// when the suspended job is resumed.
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
        // If `slots` or `reserved` has changed since the other job started, its unit may no longer be valid.
        let is_still_valid =
            map.unit(slot) == Some(unit) || policy.may_deviate && map.units.contains(unit);
        if is_still_valid && unit.is_subset(&machine.usable) {
            taken = taken.union(unit);
            units.insert(slot, unit.clone());
        }
    }
    units
}
