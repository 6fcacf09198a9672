//! Finds the NUMA node of a GPU from its number in `exec_gpus`.
//!
//! That number is the minor of `/dev/nvidiaN`, which is not hwloc's order, so the way leads
//! through the PCI address.

use std::{fs, path::Path};

use anyhow::{Context, Result};

const DRIVER_GPUS: &str = "/proc/driver/nvidia/gpus";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// `addresses` is the `gpus` setting, which replaces the driver's numbering if it is given.
pub fn numa_node(number: u32, addresses: &[String]) -> Result<u32> {
    let address = if addresses.is_empty() {
        address_of_minor(number).with_context(|| {
            format!("{DRIVER_GPUS} has no device with that minor; list the PCI addresses in the gpus setting")
        })?
    } else {
        addresses
            .get(number as usize)
            .context("the gpus setting has too few addresses")?
            .clone()
    };
    let path = Path::new(PCI_DEVICES).join(&address).join("numa_node");
    let node =
        fs::read_to_string(&path).with_context(|| format!("can't read {}", path.display()))?;
    node.trim()
        .parse()
        .ok()
        .with_context(|| format!("the firmware gives no NUMA node for {address}"))
}

fn address_of_minor(minor: u32) -> Option<String> {
    fs::read_dir(DRIVER_GPUS).ok()?.flatten().find_map(|gpu| {
        let information = fs::read_to_string(gpu.path().join("information")).ok()?;
        let found = information
            .lines()
            .find_map(|line| line.strip_prefix("Device Minor:"))?;
        (found.trim().parse() == Ok(minor))
            .then(|| gpu.file_name().to_string_lossy().to_lowercase())
    })
}
