//! The GPUs that jobs can be given, each with its number, NUMA node and devices. A MIG instance counts
//! as a GPU. This file does no I/O.

mod address;
mod cards;
mod mig;
mod survey;

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::{
    address::{is_address, normalize_address},
    cards::{Card, Cards, memory_nodes},
    mig::Instance,
    survey::{Partitions, Reading, Survey},
};
use crate::{
    problem::ErrorKind,
    sets::{Gpus, Mems, Minors},
};

/// The major numbers of NVIDIA's devices, and of DRM devices (`/dev/dri`).
const NVIDIA: u32 = 195;
const DRM: u32 = 226;
/// The minor numbers that can belong to a single GPU. NVIDIA's higher minors, such as that of
/// `/dev/nvidiactl`, are shared by all GPUs and stay open, as AMD's `/dev/kfd` does.
const NVIDIA_MINORS: Range<u32> = 0..32;
const CARD_MINORS: Range<u32> = 0..64;
const RENDER_MINORS: Range<u32> = 128..192;
/// A device that all our rules deny, unless a job has 32 GPUs. Testing it shows whether a cgroup
/// has such a rule.
pub const UNUSED_DEVICE: Device = (NVIDIA, NVIDIA_MINORS.end - 1);

/// The major and minor number of a character device.
pub type Device = (u32, u32);
/// A set of devices: the minor numbers for each major number.
pub type Devices = BTreeMap<u32, Minors>;

/// A whole GPU, or one MIG instance. Jobs' records hold this type, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The GPU's PCI address.
    pub address: String,
    /// The GPU's NUMA node, or `None` if the firmware doesn't say.
    pub node: Option<u32>,
    /// The GPU's devices. The list is empty if the GPU has no driver.
    pub devices: Vec<Device>,
    pub uuid: Option<String>,
    pub instance: Option<Instance>,
}

impl Gpu {
    /// Names the GPU by where it is, such as `0000:3b:00.0` or `0000:3b:00.0/gi1/ci0`.
    pub fn place(&self) -> String {
        place(&self.address, self.instance)
    }

    pub fn is_nvidias(&self) -> bool {
        self.devices.iter().any(|device| device.0 == NVIDIA)
    }

    /// The devices that a program opens to compute. A whole GPU's others are for graphics.
    pub fn devices_to_compute(&self) -> &[Device] {
        match self.instance {
            Some(_) => &self.devices,
            None => self.devices.get(..1).unwrap_or_default(),
        }
    }
}

fn place(address: &str, instance: Option<Instance>) -> String {
    match instance {
        Some(Instance { gpu, compute }) => format!("{address}/gi{gpu}/ci{compute}"),
        None => address.to_owned(),
    }
}

/// Why a GPU can't work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    Excluded,
    MigWithoutInstances,
}

impl Flaw {
    /// The cause and its cure, for the GPU at `address`.
    pub fn explain(self, address: &str) -> (String, String) {
        match self {
            Self::Excluded => (
                format!("the driver excludes the GPU at {address}"),
                format!(
                    "take the UUID that /proc/driver/nvidia/gpus/{address}/information has out of NVreg_ExcludedGpus in /etc/modprobe.d, rebuild the initramfs and reboot"
                ),
            ),
            Self::MigWithoutInstances => (
                format!("the GPU at {address} is in MIG mode and has no compute instance"),
                format!(
                    "make instances at every boot, with nvidia-smi mig -i {address} -cgi PROFILE -C; or leave the mode, with nvidia-smi mig -i {address} -dgi, nvidia-smi -i {address} -mig 0 and a reset of the GPU or a reboot"
                ),
            ),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub gpus: BTreeMap<u32, Gpu>,
    /// The GPUs that can't work, by their addresses. They have no numbers.
    pub left_out: BTreeMap<String, Flaw>,
    /// The numbers aren't those of `Cards`, and so not those that Torque or the driver would use.
    pub is_renumbered: bool,
    /// The DRM minors of cards that only drive a screen, such as the BMC's. They are never hidden.
    pub screens: Minors,
    /// By the address of each GPU that is split: the devices of all its possible instances.
    pub instance_devices: BTreeMap<String, Devices>,
}

impl Inventory {
    /// The `gpus` setting can name a PCI address that has no GPU, and this leaves those out.
    pub fn count_with_driver(&self) -> usize {
        let gpus = self.gpus.values();
        gpus.filter(|gpu| !gpu.devices.is_empty()).count()
    }

    /// Each card as one GPU, under its own number.
    pub fn of_whole(cards: Cards) -> Self {
        let gpus = cards.by_number.into_iter();
        Self {
            gpus: gpus.map(|(number, card)| (number, card.whole)).collect(),
            screens: cards.screens,
            ..Self::default()
        }
    }

    /// The GPUs for jobs. A server hands out the numbers from 0 up to its count. So if a card is split
    /// or left out, all GPUs are numbered anew, from 0 and in the cards' order.
    ///
    /// An admin can split an idle card while jobs run on others. `held` are the GPUs in those jobs'
    /// records, and they keep their numbers.
    pub fn for_jobs(cards: Cards, partitions: &Partitions, held: &BTreeMap<u32, Gpu>) -> Self {
        let (mut inventory, mut found) = (Self::default(), Vec::new());
        for (number, card) in cards.by_number {
            let address = card.whole.address.clone();
            if card.is_excluded {
                inventory.left_out.insert(address, Flaw::Excluded);
            } else if !card.instances.is_empty() {
                found.extend(card.instances.into_iter().map(|gpu| (number, gpu)));
                inventory
                    .instance_devices
                    .insert(address, card.instance_devices);
            } else if partitions.in_mig_mode.contains(&address) {
                inventory
                    .left_out
                    .insert(address, Flaw::MigWithoutInstances);
            } else {
                found.push((number, card.whole));
            }
        }
        let held_as = |gpu: &Gpu| {
            let same = held.iter().find(|(_, it)| it.place() == gpu.place());
            same.map(|(&number, _)| number)
        };
        let is_renumbered = !(inventory.left_out.is_empty()
            && inventory.instance_devices.is_empty())
            || found
                .iter()
                .any(|(number, gpu)| held_as(gpu) != held.contains_key(number).then_some(*number));
        let mut free = (0..).filter(|number| !held.contains_key(number));
        for (of_card, mut gpu) in found {
            let anew = || free.next().filter(|_| is_renumbered);
            let number = held_as(&gpu).or_else(anew).unwrap_or(of_card);
            gpu.uuid = (gpu.uuid.take()).or_else(|| partitions.uuids.get(&gpu.place()).cloned());
            inventory.gpus.insert(number, gpu);
        }
        Self {
            is_renumbered,
            screens: cards.screens,
            ..inventory
        }
    }

    /// Those of the GPUs that are in `numbers`.
    pub fn select(&self, numbers: &Gpus) -> BTreeMap<u32, Gpu> {
        let gpu = |number| Some((number, self.gpus.get(&number)?.clone()));
        numbers.iter().filter_map(gpu).collect()
    }

    /// The GPUs that a job can be given.
    pub fn usable(&self) -> Gpus {
        let numbers = self.gpus.keys().copied();
        numbers
            .filter(|&number| self.check(number).is_ok())
            .collect()
    }

    /// Fails, with the reason, if a job can't be given this GPU.
    pub fn check(&self, number: u32) -> Result<()> {
        let all: Gpus = self.gpus.keys().copied().collect();
        let (cause, cure) = match self.gpus.get(&number) {
            None if all.is_empty() => (
                format!("there is no GPU {number}, nor any other"),
                "load the GPUs' driver, or have the server count none on this node",
            ),
            None => (
                format!("there is no GPU {number}, only {all}"),
                "drain the node and lower the number of GPUs that the server counts on this node, or list all their PCI addresses in the gpus setting",
            ),
            Some(gpu) if gpu.devices.is_empty() => (
                format!("GPU {number}, at {}, has no driver", gpu.address),
                "load it, or correct the gpus setting",
            ),
            Some(_) => return Ok(()),
        };
        let flaws = self
            .left_out
            .iter()
            .map(|(address, flaw)| format!("; {}", flaw.explain(address).0));
        Err(ErrorKind::Input.error(cause + &flaws.collect::<String>(), cure))
    }

    /// The NUMA nodes of these GPUs, as far as the firmware reports them.
    pub fn nodes_of(&self, gpus: &Gpus) -> Mems {
        gpus.iter()
            .filter_map(|number| self.gpus.get(&number)?.node)
            .collect()
    }

    pub fn devices_of(&self, gpus: &Gpus) -> Vec<Device> {
        let found = gpus.iter().filter_map(|number| self.gpus.get(&number));
        found.flat_map(|gpu| gpu.devices.clone()).collect()
    }

    /// The devices to deny to a job that has the GPUs in `own`. These are the devices of all other
    /// GPUs, and all devices that could become a GPU's when a driver is loaded or an instance is made.
    /// A future instance on another card needs no rule, since that card's own device is denied.
    pub fn devices_to_deny(&self, own: &Gpus) -> Devices {
        let cards = CARD_MINORS.filter(|&minor| !self.screens.contains(minor));
        let own_cards = self.select(own).into_values().map(|gpu| gpu.address);
        let of_own_cards = own_cards
            .filter_map(|address| self.instance_devices.get(&address))
            .flatten();
        let possible = (NVIDIA_MINORS.map(|minor| (NVIDIA, minor)))
            .chain(cards.chain(RENDER_MINORS).map(|minor| (DRM, minor)))
            .chain(self.gpus.values().flat_map(|gpu| gpu.devices.clone()))
            .chain(
                of_own_cards
                    .flat_map(|(&major, minors)| minors.iter().map(move |minor| (major, minor))),
            );
        let (own, mut denied) = (self.devices_of(own), BTreeMap::<u32, Vec<u32>>::new());
        for (major, minor) in possible.filter(|device| !own.contains(device)) {
            denied.entry(major).or_default().push(minor);
        }
        let as_set = |(major, minors)| (major, Minors::from_iter(minors));
        denied.into_iter().map(as_set).collect()
    }
}

impl Inventory {
    /// An inventory with one NVIDIA GPU on each of these NUMA nodes.
    pub fn on_nodes(nodes: &[u32]) -> Self {
        let gpu = |(number, &node)| {
            let devices = vec![(NVIDIA, number)];
            (
                number,
                Gpu {
                    node: Some(node),
                    devices,
                    ..Gpu::default()
                },
            )
        };
        Self {
            gpus: (0..).zip(nodes).map(gpu).collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_is_denied_that_can_be_a_gpu_but_the_jobs_own_and_screens() {
        let mut inventory = Inventory {
            screens: Minors::single(0),
            ..Inventory::on_nodes(&[0, 1])
        };
        inventory
            .gpus
            .get_mut(&1)
            .unwrap()
            .devices
            .extend([(DRM, 129), (DRM, 2)]);
        let denied = inventory.devices_to_deny(&Gpus::single(1));
        assert_eq!(
            [&NVIDIA, &DRM].map(|major| denied[major].to_string()),
            ["0,2-31", "1,3-63,128,130-191"]
        );
    }

    /// Cards `a`, `b`, … with the numbers 0, 2, …. `x` is excluded, `m` in MIG mode without instances,
    /// and a digit is a card with that many instances.
    fn inventory(kinds: &str, held: &BTreeMap<u32, Gpu>) -> Inventory {
        let (mut cards, mut partitions) = (Cards::default(), Partitions::default());
        for ((index, kind), address) in (0..).zip(kinds.chars()).zip('a'..) {
            let whole = Gpu {
                address: address.into(),
                devices: vec![(NVIDIA, index)],
                ..Gpu::default()
            };
            let instance = |gpu| Gpu {
                instance: Some(Instance { gpu, compute: 0 }),
                devices: vec![
                    (240, index * 20 + gpu * 2 + 1),
                    (240, index * 20 + gpu * 2),
                    (NVIDIA, index),
                ],
                ..whole.clone()
            };
            let card = Card {
                is_excluded: kind == 'x',
                instances: (0..kind.to_digit(10).unwrap_or(0)).map(instance).collect(),
                instance_devices: [(240, (index * 20..index * 20 + 20).collect())].into(),
                whole,
            };
            partitions
                .in_mig_mode
                .extend((kind != '-').then(|| address.into()));
            cards.by_number.insert(index * 2, card);
        }
        Inventory::for_jobs(cards, &partitions, held)
    }

    fn spell(inventory: &Inventory) -> String {
        let gpus = inventory
            .gpus
            .iter()
            .map(|(number, gpu)| format!("{number}={}", gpu.place()));
        Vec::from_iter(gpus).join(" ").replace("/ci0", "")
    }

    #[test]
    fn instances_count_as_gpus_and_a_gpu_that_cant_work_leaves_no_gap() {
        for (kinds, expected, left_out) in [
            ("---", "0=a 2=b 4=c", 0),
            ("-2-", "0=a 1=b/gi0 2=b/gi1 3=c", 0),
            ("x-m-", "0=b 1=d", 2),
        ] {
            let found = inventory(kinds, &BTreeMap::new());
            assert_eq!(
                (&*spell(&found), found.left_out.len()),
                (expected, left_out)
            );
        }
        let refusal = inventory("x-", &BTreeMap::new()).check(1).unwrap_err();
        assert!(format!("{refusal:#}").contains("excludes the GPU at a"));
    }

    #[test]
    fn a_running_jobs_gpu_keeps_its_number_when_another_card_changes() {
        for (before, own, after, expected) in [
            ("m--", "0", "2--", "0=b 1=a/gi0 2=a/gi1 3=c"),
            ("2--", "3", "---", "0=a 1=b 3=c"),
            ("---", "2", "---", "0=a 2=b 4=c"),
            ("1--", "0", "---", "1=a 2=b 3=c"),
        ] {
            let held = inventory(before, &BTreeMap::new()).select(&own.parse().unwrap());
            assert_eq!(
                spell(&inventory(after, &held)),
                expected,
                "{before} {after}"
            );
        }
    }

    #[test]
    fn an_instance_opens_its_card_and_no_other_instance_that_is_there_or_can_come() {
        let denied = inventory("22", &BTreeMap::new()).devices_to_deny(&Gpus::single(1));
        assert_eq!(
            [&NVIDIA, &240].map(|major| denied[major].to_string()),
            ["1-31", "0-1,4-23"]
        );
    }
}
