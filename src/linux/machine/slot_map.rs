//! Which CPUs each of the server's slot numbers stands for.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Machine;
use crate::sets::Cpus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlotKind {
    /// Slot N is kernel CPU N
    Os,
    /// Slot N is hardware thread N in hwloc's order
    Logical,
    /// Slot N is core N in hwloc's order, with all its threads
    Core,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotMap {
    pub kind: SlotKind,
    /// The CPUs that are kept for the system. No slot stands for them.
    pub reserved: Cpus,
    /// The CPUs of each slot, indexed by slot number. Each such set is called a unit. With
    /// `SlotKind::Os`, a unit can be a CPU that is offline or doesn't exist.
    pub units: Vec<Cpus>,
}

impl SlotMap {
    pub fn new(machine: &Machine, kind: SlotKind, reserved: &Cpus) -> Self {
        let units: Vec<Cpus> = match kind {
            SlotKind::Os => {
                let highest = machine.online().union(&machine.offline).last().unwrap_or(0);
                (0..=highest).map(Cpus::single).collect()
            }
            SlotKind::Logical => machine
                .threads
                .iter()
                .map(|thread| Cpus::single(thread.cpu))
                .collect(),
            SlotKind::Core => machine.cores().collect(),
        };
        let units = units
            .iter()
            .map(|unit| unit.without(reserved))
            .filter(|unit| !unit.is_empty());
        Self {
            kind,
            reserved: reserved.clone(),
            units: units.collect(),
        }
    }

    pub fn unit(&self, slot: u32) -> Option<&Cpus> {
        self.units.get(slot as usize)
    }

    /// The units that a job can be given, each with its slot number.
    pub fn usable_units<'a>(
        &'a self,
        machine: &'a Machine,
    ) -> impl Iterator<Item = (u32, &'a Cpus)> {
        (0..)
            .zip(&self.units)
            .filter(|(_, unit)| unit.is_subset(&machine.usable))
    }

    /// `cpus`, together with the rest of each unit that they are part of.
    pub fn whole_units(&self, cpus: &Cpus) -> Cpus {
        let touched = self.units.iter().filter(|unit| unit.intersects(cpus));
        Cpus::union_of(touched.chain([cpus]))
    }

    /// The word for units in a message, as in "4 cores" or "4 CPUs".
    pub fn noun(&self) -> &'static str {
        if self.kind == SlotKind::Core {
            "cores"
        } else {
            "CPUs"
        }
    }
}
