//! The reasons why a job can't be placed, and the message and the cure for each.

use cpusetctl_linux::{
    machine::{Machine, SlotKind, SlotMap},
    problem::ErrorKind,
    sets::{Cpus, Slots},
    text::counted,
};

use super::Holder;

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The job has no slot on this host.
    NoSlots,
    /// These slots have higher numbers than the node has units.
    NoSuchCpu(Slots),
    /// The CPUs of these slots are offline, absent or outside the parent cpuset.
    Unusable(Slots),
    /// The job has to have these CPUs, but the job `by` holds them.
    Held { cpus: Cpus, by: String, stuck: bool },
    /// Fewer units are free than the job still needs.
    TooFew { wanted: usize, free: usize },
    /// The parent cpuset allows no memory node that a job could use.
    NoMemory,
}

impl Refusal {
    pub(super) fn held(holder: &Holder, wanted: &Cpus) -> Self {
        Self::Held {
            cpus: holder.layout.cpus.intersection(wanted),
            by: holder.name.clone(),
            stuck: holder.stuck,
        }
    }

    pub fn explain(&self, host: &str, machine: &Machine, map: &SlotMap) -> anyhow::Error {
        let usable = Cpus::union_of(map.usable_units(machine).map(|(_, unit)| unit));
        let (count, noun) = (map.usable_units(machine).count(), map.noun());
        let or_reserve_fewer = if map.reserved.is_empty() {
            String::new()
        } else {
            format!(", or reserve fewer CPUs (now the list is {})", map.reserved)
        };
        let renumber = renumbering(host, "np", None, machine, map, |count| {
            format!("qmgr -c 'set node {host} np={count}'")
        });
        let set_np = format!("{renumber}{or_reserve_fewer}");
        match self {
            Self::NoSlots => ErrorKind::Input.error(
                format!("exec_host gives it no slot on {host}, and a cpuset can't be empty"),
                "name the host and its slots, as in n1/0-3",
            ),
            Self::NoSuchCpu(slots) => ErrorKind::Input.error(
                format!("slots {slots} have no CPU: {host} has {} for jobs ({usable}), but the server hands out more", counted(count, noun)),
                set_np,
            ),
            Self::Unusable(slots) => {
                let lacking = Cpus::union_of(slots.iter().filter_map(|slot| map.unit(slot))).without(&machine.usable);
                let offline = lacking.intersection(&machine.offline);
                let (state, cure) = match offline.first() {
                    Some(_) => ("offline", format!("bring them online with chcpu --enable {offline}, or {renumber}")),
                    None if lacking.intersects(&machine.online()) => (
                        "not allowed in the parent cpuset",
                        format!("widen the parent, or {renumber}"),
                    ),
                    None => ("absent", renumber),
                };
                ErrorKind::Input.error(format!("slots {slots} stand for CPUs {lacking}, which are {state}: {host} has {usable}"), cure)
            }
            Self::Held { cpus, by, stuck: true } => ErrorKind::Node.error(
                format!("CPUs {cpus} are held by job {by}, which has ended but is stuck: its processes can't be killed"),
                "free them (often a hung mount) and run cpusetctl reconcile, or drain the node and reboot it",
            ),
            Self::Held { cpus, by, stuck: false } => ErrorKind::Node.error(
                format!("CPUs {cpus} are held by {by} under other slots, and with publishing off no others can stand in"),
                "cpusetctl reconcile --move, or set publish = true",
            ),
            Self::TooFew { wanted, free } => ErrorKind::Node.error(
                format!("it needs {}, but only {free} of {host}'s {count} are free", counted(wanted, &format!("more {noun}"))),
                format!("cpusetctl reconcile if dead jobs hold the rest, else {set_np}"),
            ),
            Self::NoMemory => ErrorKind::Node.error(
                format!("no memory node of {host} is allowed for jobs"),
                "widen cpuset.mems of the parent cpuset",
            ),
        }
    }
}

/// The cure for a node on which some of the server's slots have no usable CPU. The cure names the
/// settings to change, if any, and the number of slots that the server should have for the node.
///
/// `attribute` is the server's name for that number, `np` or `ncpus`, and `listed` is its present value
/// if that is known. `command` returns the command that sets it to a given value.
pub fn renumbering(
    host: &str,
    attribute: &str,
    listed: Option<usize>,
    machine: &Machine,
    map: &SlotMap,
    command: impl Fn(usize) -> String,
) -> String {
    let not_for_jobs = machine
        .online()
        .without(&machine.usable)
        .union(&machine.system_cpus());
    let reserved = map.reserved.union(&not_for_jobs);
    let mut mended = SlotMap::new(machine, map.kind, &reserved);
    let mut changes = Vec::new();
    if reserved != map.reserved {
        changes.push(format!("reserved = \"{reserved}\""));
    }
    // The server numbers slots from 0 without gaps. If the usable slots have a gap, as the kernel's CPU
    // numbers can, then only logical numbering closes it.
    if mended
        .usable_units(machine)
        .zip(0..)
        .any(|((slot, _), rank)| slot != rank)
    {
        mended = SlotMap::new(machine, SlotKind::Logical, &reserved);
        changes.push("slots = \"logical\"".to_owned());
    }
    let count = mended.usable_units(machine).count();
    let command = command(count);
    let steps = match changes.is_empty() {
        true => command,
        false => format!("set {} and run {command}", changes.join(" and ")),
    };
    // If `np` is lowered while a job runs, Torque never frees that job's slots. So the node is drained first.
    if attribute == "np" && listed.is_none_or(|listed| count < listed) {
        format!(
            "first drain the node with pbsnodes -o {host} and wait for its jobs to end, or Torque loses their slots, then {steps} and pbsnodes -c {host}"
        )
    } else {
        steps
    }
}
