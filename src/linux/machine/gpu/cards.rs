//! Finds this node's GPUs as their drivers show them.
//!
//! The facts come from `/proc` and `/sys`, and never from `/dev`, where a GPU's device files may
//! not exist until the GPU is first used.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Result;

use super::{DRM, Devices, Gpu, NVIDIA, RENDER_MINORS, is_address, mig};
use crate::{
    sets::{Mems, Minors},
    sys::files,
};

pub(super) const NVIDIA_DRIVER: &str = "/proc/driver/nvidia";
pub(super) const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const DRM_CLASS: &str = "/sys/class/drm";

/// A GPU as a whole.
#[derive(Clone, Debug, Default)]
pub struct Card {
    pub whole: Gpu,
    /// NVIDIA's driver has set the GPU aside, and lets nobody open it.
    pub is_excluded: bool,
    /// The MIG instances that the GPU is split into.
    pub instances: Vec<Gpu>,
    /// For a GPU that is split: the devices of all instances that it has or could get.
    pub instance_devices: Devices,
}

#[derive(Clone, Debug, Default)]
pub struct Cards {
    pub by_number: BTreeMap<u32, Card>,
    /// The DRM minors of cards that only drive a screen, such as the BMC's.
    pub screens: Minors,
}

/// What NVIDIA's driver says about a GPU.
struct Information {
    minor: u32,
    uuid: Option<String>,
    is_excluded: bool,
}

impl Cards {
    /// Finds and numbers the GPUs. If the `gpus` setting lists PCI `addresses`, a GPU's number is
    /// its position in that list. Otherwise NVIDIA's GPUs are numbered by their minor numbers.
    /// Without NVIDIA's driver, the cards that have a DRM render node are numbered in the order of
    /// their addresses.
    pub fn read(addresses: &[String]) -> Result<Self> {
        let (nvidia, drm) = (nvidia_gpus()?, drm_minors()?);
        let renders = |minors: &Minors| minors.last() >= Some(RENDER_MINORS.start);
        let numbered: Vec<(u32, &String)> = if !addresses.is_empty() {
            (0..).zip(addresses).collect()
        } else if !nvidia.is_empty() {
            nvidia
                .iter()
                .map(|(address, it)| (it.minor, address))
                .collect()
        } else {
            let on_pci = drm
                .iter()
                .filter(|(address, minors)| is_address(address) && renders(minors));
            (0..).zip(on_pci.map(|(address, _)| address)).collect()
        };
        let mut by_number = BTreeMap::new();
        for (number, address) in numbered {
            by_number.insert(
                number,
                card(address, nvidia.get(address), drm.get(address))?,
            );
        }
        let screens = Minors::union_of(drm.values().filter(|minors| !renders(minors)));
        Ok(Self { by_number, screens })
    }

    /// Each GPU that NVIDIA's driver serves.
    pub fn of_nvidia(&self) -> impl Iterator<Item = &Card> {
        let cards = self.by_number.values();
        cards.filter(|card| card.whole.is_nvidias() && !card.is_excluded)
    }
}

fn card(address: &str, nvidia: Option<&Information>, drm: Option<&Minors>) -> Result<Card> {
    let of_drm = drm.into_iter().flat_map(Minors::iter);
    let mut devices: Vec<_> = of_drm.map(|minor| (DRM, minor)).collect();
    devices.extend(nvidia.map(|it| (NVIDIA, it.minor)));
    devices.reverse();
    let uuid = match nvidia {
        Some(it) => it.uuid.clone(),
        // This is how AMD's tools write it.
        None => pci_file(address, "unique_id").and_then(|id| uuid(&format!("GPU-{id}"))),
    };
    let whole = Gpu {
        address: address.to_owned(),
        node: pci_file(address, "numa_node").and_then(|node| node.parse().ok()),
        devices,
        uuid,
        instance: None,
    };
    let (instances, instance_devices) = match nvidia {
        Some(it) => mig::instances(&whole, it.minor)?,
        None => Default::default(),
    };
    Ok(Card {
        whole,
        is_excluded: nvidia.is_some_and(|it| it.is_excluded),
        instances,
        instance_devices,
    })
}

/// One of a PCI device's files in sysfs. Some of them can't be read while the device sleeps.
pub(super) fn pci_file(address: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(Path::new(PCI_DEVICES).join(address).join(name)).ok()?;
    Some(text.trim().to_owned())
}

/// `text`, if it can be a UUID. NVIDIA's driver prints question marks for one that it hasn't read yet.
pub(super) fn uuid(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_plain && (5..=64).contains(&text.len())).then(|| text.to_owned())
}

/// NVIDIA's GPUs, by their PCI addresses.
fn nvidia_gpus() -> Result<BTreeMap<String, Information>> {
    let (directory, mut gpus) = (Path::new(NVIDIA_DRIVER).join("gpus"), BTreeMap::new());
    for address in files::names(&directory)? {
        let text = files::read(&directory.join(&address).join("information"))?.unwrap_or_default();
        gpus.extend(parse_information(&text).map(|it| (address.to_lowercase(), it)));
    }
    Ok(gpus)
}

fn parse_information(text: &str) -> Option<Information> {
    let value = |name| {
        Some(
            text.lines()
                .find_map(|line| line.strip_prefix(name))?
                .trim(),
        )
    };
    Some(Information {
        minor: value("Device Minor:")?.parse().ok()?,
        uuid: value("GPU UUID:").and_then(uuid),
        // Drivers before 470 have the second name.
        is_excluded: value("GPU Excluded:").or(value("Blacklisted:")) == Some("Yes"),
    })
}

/// The NUMA nodes that are the memory of NVIDIA's GPUs, as on Grace Hopper. The firmware gives each
/// such node a device in place of CPUs. hwloc goes by a file of the driver, which can't be read while a
/// GPU has MIG instances.
pub fn memory_nodes() -> Mems {
    let nodes_with = |name| {
        let text = fs::read_to_string(format!("/sys/devices/system/node/{name}")).ok()?;
        text.trim().parse::<Mems>().ok()
    };
    let of_devices =
        nodes_with("has_generic_initiator").filter(|_| Path::new(NVIDIA_DRIVER).exists());
    of_devices
        .unwrap_or_default()
        .without(&nodes_with("has_cpu").unwrap_or_default())
}

/// The DRM minor numbers of each card, by its PCI address. A card that isn't on a PCI bus is listed
/// under its path in sysfs.
fn drm_minors() -> Result<BTreeMap<String, Minors>> {
    let mut by_device = BTreeMap::<String, Minors>::new();
    for name in files::names(Path::new(DRM_CLASS))? {
        let number = name.strip_prefix("card").or(name.strip_prefix("renderD"));
        if let Some(minor) = number.and_then(|number| number.parse().ok())
            && let Ok(path) = fs::canonicalize(Path::new(DRM_CLASS).join(name).join("device"))
        {
            let path = path.to_string_lossy();
            let device = path
                .rsplit('/')
                .find(|part| is_address(part))
                .unwrap_or(&path);
            let minors = by_device.entry(device.to_owned()).or_default();
            *minors = minors.union(&Minors::single(minor));
        }
    }
    Ok(by_device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_file_gives_the_minor_the_uuid_once_it_is_known_and_an_exclusion() {
        let file = |uuid, last| {
            format!("Model: \t\t NVIDIA A100\nGPU UUID: \t {uuid}\nDevice Minor: \t 3\n{last}\n")
        };
        for (uuid, last, expected) in [
            (
                "GPU-5d5ba0d6-d33d",
                "GPU Excluded:\t No",
                (Some("GPU-5d5ba0d6-d33d"), false),
            ),
            ("GPU-????????-????", "GPU Excluded:\t Yes", (None, true)),
            ("GPU-a b", "Blacklisted:\t Yes", (None, true)),
        ] {
            let found = parse_information(&file(uuid, last)).unwrap();
            assert_eq!(
                (found.minor, (found.uuid.as_deref(), found.is_excluded)),
                (3, expected)
            );
        }
    }
}
