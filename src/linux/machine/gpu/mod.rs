//! Lists this node's GPUs, each with its number, NUMA node and devices.
//!
//! The facts come from `/proc` and `/sys`, and never from `/dev`, where a GPU's device files may
//! not exist until the GPU is first used.

use std::{collections::BTreeMap, fs, ops::Range, path::Path};

use anyhow::Result;

use crate::{
    problem::ErrorKind,
    sets::{Gpus, Mems, Minors},
    sys::files,
};

const NVIDIA_DRIVER: &str = "/proc/driver/nvidia";
const DRM_CLASS: &str = "/sys/class/drm";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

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

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    /// The GPU's PCI address.
    pub address: String,
    /// The GPU's NUMA node, or `None` if the firmware doesn't say.
    pub node: Option<u32>,
    /// The GPU's devices. Programs open the first device to compute. The list is empty if the GPU
    /// has no driver.
    pub devices: Vec<Device>,
    /// Whether NVIDIA's MIG has split the GPU into instances.
    pub is_split: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub gpus: BTreeMap<u32, Gpu>,
    /// The DRM minors of cards that only drive a screen, such as the BMC's. They are never hidden.
    pub screens: Minors,
}

impl Inventory {
    /// Finds and numbers the GPUs. If the `gpus` setting lists PCI `addresses`, a GPU's number is
    /// its position in that list. Otherwise NVIDIA's GPUs are numbered by their minor numbers.
    /// Without NVIDIA's driver, the cards that have a DRM render node are numbered in the order of
    /// their addresses.
    pub fn read(addresses: &[String]) -> Result<Self> {
        let (nvidia, drm) = (nvidia_minors()?, drm_minors()?);
        let renders = |minors: &Minors| minors.last() >= Some(RENDER_MINORS.start);
        let numbered: Vec<(u32, &String)> = if !addresses.is_empty() {
            (0..).zip(addresses).collect()
        } else if !nvidia.is_empty() {
            nvidia
                .iter()
                .map(|(address, &minor)| (minor, address))
                .collect()
        } else {
            let on_pci = drm
                .iter()
                .filter(|(address, minors)| is_address(address) && renders(minors));
            (0..).zip(on_pci.map(|(address, _)| address)).collect()
        };
        let mut gpus = BTreeMap::new();
        for (number, address) in numbered {
            let minor = nvidia.get(address).copied();
            let of_drm = drm.get(address).into_iter().flat_map(Minors::iter);
            let mut devices: Vec<_> = of_drm.map(|minor| (DRM, minor)).collect();
            devices.extend(minor.map(|minor| (NVIDIA, minor)));
            devices.reverse();
            let node = files::read(&Path::new(PCI_DEVICES).join(address).join("numa_node"))?;
            let gpu = Gpu {
                address: address.clone(),
                node: node.and_then(|node| node.trim().parse().ok()),
                devices,
                is_split: minor.map_or(Ok(false), has_mig_instances)?,
            };
            gpus.insert(number, gpu);
        }
        let screens = Minors::union_of(drm.values().filter(|minors| !renders(minors)));
        Ok(Self { gpus, screens })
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
            Some(gpu) if gpu.is_split => (
                format!("GPU {number} is split by MIG, whose instances can't be given to jobs"),
                "drain the node and remove them with nvidia-smi mig -dci and -dgi, or switch hide_gpus off",
            ),
            Some(_) => return Ok(()),
        };
        Err(ErrorKind::Input.error(cause, cure))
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
    /// GPUs, and all devices that could become a GPU's when a driver is loaded later.
    pub fn devices_to_deny(&self, own: &Gpus) -> Devices {
        let cards = CARD_MINORS.filter(|&minor| !self.screens.contains(minor));
        let possible = (NVIDIA_MINORS.map(|minor| (NVIDIA, minor)))
            .chain(cards.chain(RENDER_MINORS).map(|minor| (DRM, minor)))
            .chain(self.gpus.values().flat_map(|gpu| gpu.devices.clone()));
        let own = self.devices_of(own);
        let denied: Vec<_> = possible.filter(|device| !own.contains(device)).collect();
        let minors_of = |major| {
            let devices = denied.iter().filter(|device| device.0 == major);
            (major, devices.map(|device| device.1).collect())
        };
        [NVIDIA, DRM].map(minors_of).into()
    }
}

/// The minor number of each NVIDIA GPU, by its PCI address.
fn nvidia_minors() -> Result<BTreeMap<String, u32>> {
    let (directory, mut minors) = (Path::new(NVIDIA_DRIVER).join("gpus"), BTreeMap::new());
    for address in files::names(&directory)? {
        let text = files::read(&directory.join(&address).join("information"))?.unwrap_or_default();
        let minor = |line: &str| line.strip_prefix("Device Minor:")?.trim().parse().ok();
        minors.extend(
            text.lines()
                .find_map(minor)
                .map(|minor| (address.to_lowercase(), minor)),
        );
    }
    Ok(minors)
}

fn has_mig_instances(minor: u32) -> Result<bool> {
    let directory = Path::new(NVIDIA_DRIVER).join(format!("capabilities/gpu{minor}/mig"));
    Ok(files::names(&directory)?
        .iter()
        .any(|name| name.starts_with("gi")))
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

/// Whether the text looks like a PCI address, such as `0000:3b:00.0`.
pub fn is_address(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_hexdigit() || b":.".contains(&byte);
    text.bytes().all(is_allowed) && text.matches(':').count() == 2
}

/// Rewrites a PCI address in the kernel's form, `0000:3b:00.0`. Other tools write it differently:
/// `nvidia-smi` prints `00000000:3B:00.0`, `lspci` prints `3b:00.0`, and NVIDIA's driver logs
/// `0000:3b:00`.
pub fn normalize_address(text: &str) -> Option<String> {
    let (place, function) = text.split_once('.').unwrap_or((text, "0"));
    let parts: Vec<_> = place.split(':').collect();
    let (domain, bus, device) = match parts[..] {
        [domain, bus, device] => (domain, bus, device),
        [bus, device] if text.contains('.') => ("0", bus, device),
        _ => return None,
    };
    let number = |digits, most| u32::from_str_radix(digits, 16).ok().filter(|&n| n <= most);
    Some(format!(
        "{:04x}:{:02x}:{:02x}.{:x}",
        number(domain, u32::MAX)?,
        number(bus, 0xff)?,
        number(device, 0x1f)?,
        number(function, 7)?
    ))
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
}
