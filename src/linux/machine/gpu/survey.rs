//! Asks what only NVIDIA's library knows, and what each GPU is doing. A static program can't load that
//! library, so this runs `nvidia-smi`. AMD's driver has its figures in sysfs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    Cards, Gpu, Instance,
    cards::{PCI_DEVICES, pci_file, uuid},
    normalize_address, place,
};
use crate::sys::{Deadline, child, files};

const QUERY: &str = "--query-gpu=pci.bus_id,uuid,mig.mode.current,utilization.gpu,memory.used,memory.total,power.draw";
const MEBIBYTE: f64 = (1 << 20) as f64;

/// What `nvidia-smi` has said about the GPUs and their partitions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partitions {
    /// The addresses of the GPUs in MIG mode.
    pub in_mig_mode: BTreeSet<String>,
    /// The UUID of each GPU and instance, by its `Gpu::place`.
    pub uuids: BTreeMap<String, String>,
}

/// What a GPU is doing at one moment. A MIG instance tells only its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    /// The part of the last moments in which a program ran on the GPU.
    pub utilization: Option<f64>,
    pub used_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    pub watts: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Survey {
    pub partitions: Partitions,
    /// The readings, by `Gpu::place`.
    pub readings: BTreeMap<String, Reading>,
}

impl Survey {
    /// Surveys NVIDIA's GPUs. That takes one call of `nvidia-smi`, and more only with MIG instances.
    pub fn of_nvidia(cards: &Cards, limit: Duration) -> Result<Self> {
        let (mut survey, deadline) = (Self::default(), Deadline::after(limit));
        if cards.of_nvidia().next().is_none() {
            return Ok(survey);
        }
        survey.add_gpus(&smi(&[QUERY, "--format=csv,noheader,nounits"], deadline)?);
        ensure!(!survey.readings.is_empty(), "nvidia-smi lists no GPU");
        let split = Vec::from_iter(cards.of_nvidia().filter(|card| !card.instances.is_empty()));
        if !split.is_empty() {
            let list = smi(&["-L"], deadline)?;
            for address in split.iter().map(|card| &card.whole.address) {
                let xml = smi(&["-q", "-x", "-i", address], deadline)?;
                survey.add_instances(address, &xml, &list);
            }
        }
        Ok(survey)
    }

    /// Reads the answer to `QUERY`. A figure that a GPU lacks is a text such as `[N/A]`.
    pub fn add_gpus(&mut self, table: &str) {
        for line in table.lines() {
            let fields = Vec::from_iter(line.split(',').map(str::trim));
            if let [address, id, mode, busy, used, total, watts] = fields[..]
                && let Some(address) = normalize_address(address)
            {
                let reading = Reading {
                    utilization: number(busy).map(|percent| percent / 100.0),
                    used_bytes: bytes(used),
                    total_bytes: bytes(total),
                    watts: number(watts),
                };
                self.add(address.clone(), Some(id), reading);
                self.partitions
                    .in_mig_mode
                    .extend((mode == "Enabled").then_some(address));
            }
        }
    }

    /// Adds the instances of one GPU. Its `xml` gives each instance's ids and index. `list` has a
    /// line `GPU 0: … (UUID: GPU-…)` for each GPU, and below it `MIG 1g.5gb Device 0: (UUID: MIG-…)`
    /// for the instance with each index.
    pub fn add_instances(&mut self, address: &str, xml: &str, list: &str) {
        let parent = self
            .partitions
            .uuids
            .get(address)
            .cloned()
            .unwrap_or_default();
        let lines = list
            .lines()
            .skip_while(|line| !line.contains(&format!("(UUID: {parent})")));
        let lines = Vec::from_iter(lines.skip(1).take_while(|line| !line.starts_with("GPU")));
        for device in xml.split("<mig_device>").skip(1) {
            // The first `used` and `total` of a device are those of its `fb_memory_usage`.
            let element = |name| between(device, &format!("<{name}>"), "<").unwrap_or_default();
            let [index, gpu, compute] = ["index", "gpu_instance_id", "compute_instance_id"]
                .map(|name| element(name).parse::<u32>());
            let (Ok(index), Ok(gpu), Ok(compute)) = (index, gpu, compute) else {
                continue;
            };
            let is_its = |line: &&&str| between(line, "Device", ":") == Some(&index.to_string());
            let id = lines
                .iter()
                .find(is_its)
                .and_then(|line| between(line, "(UUID:", ")"));
            let reading = Reading {
                used_bytes: bytes(element("used")),
                total_bytes: bytes(element("total")),
                ..Reading::default()
            };
            self.add(place(address, Some(Instance { gpu, compute })), id, reading);
        }
    }

    fn add(&mut self, place: String, id: Option<&str>, reading: Reading) {
        self.partitions
            .uuids
            .extend(id.and_then(uuid).map(|id| (place.clone(), id)));
        self.readings.insert(place, reading);
    }

    /// What one GPU is doing. NVIDIA's are in the survey, and any other is read now.
    pub fn reading(&self, gpu: &Gpu) -> Reading {
        match gpu.is_nvidias() {
            true => self.readings.get(&gpu.place()).copied().unwrap_or_default(),
            false => of_amd(&gpu.address),
        }
    }
}

fn of_amd(address: &str) -> Reading {
    let figure = |name: &str| number(&pci_file(address, name)?);
    let monitors = files::names(&Path::new(PCI_DEVICES).join(address).join("hwmon"));
    // Each model has one of the two.
    let microwatts = monitors.unwrap_or_default().iter().find_map(|monitor| {
        let power = |name| figure(&format!("hwmon/{monitor}/power1_{name}"));
        power("average").or_else(|| power("input"))
    });
    Reading {
        utilization: figure("gpu_busy_percent").map(|percent| percent / 100.0),
        used_bytes: figure("mem_info_vram_used").map(|bytes| bytes as u64),
        total_bytes: figure("mem_info_vram_total").map(|bytes| bytes as u64),
        watts: microwatts.map(|microwatts| microwatts / 1e6),
    }
}

/// What `nvidia-smi` prints. It exits with an error if one GPU is broken, and still lists the others.
fn smi(arguments: &[&str], deadline: Deadline) -> Result<String> {
    Ok(child::run(Command::new("nvidia-smi").args(arguments), deadline)?.output)
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split_once(after)?.0.trim())
}

fn number(text: &str) -> Option<f64> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

fn bytes(mebibytes: &str) -> Option<u64> {
    Some((number(mebibytes.trim_end_matches(" MiB"))? * MEBIBYTE) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "00000000:07:00.0, GPU-aa, Disabled, 83, 1024, 40960, 251.50\n\
        Unable to determine the device handle for GPU0000:0F:00.0: Unknown Error\n\
        00000000:C7:00.0, GPU-bb, Enabled, [N/A], [Insufficient Permissions], [N/A], 60.00\n\
        00000000:C8:00.0, GPU-cc, Enabled, [N/A], 0, 40960, [Not Supported]\n";

    fn survey() -> Survey {
        let mut survey = Survey::default();
        survey.add_gpus(TABLE);
        survey
    }

    #[test]
    fn a_broken_gpu_and_a_figure_that_a_gpu_lacks_cost_nothing_else() {
        let survey = survey();
        let expected = Reading {
            utilization: Some(0.83),
            used_bytes: Some(1 << 30),
            total_bytes: Some(40 << 30),
            watts: Some(251.5),
        };
        assert_eq!(survey.readings["0000:07:00.0"], expected);
        let only_power = Reading {
            watts: Some(60.0),
            ..Reading::default()
        };
        assert_eq!(survey.readings["0000:c7:00.0"], only_power);
        assert_eq!(
            Vec::from_iter(survey.partitions.in_mig_mode),
            ["0000:c7:00.0", "0000:c8:00.0"]
        );
    }

    #[test]
    fn an_instance_gets_the_uuid_that_has_its_index_under_its_own_gpu() {
        let list = "GPU 0: A100 (UUID: GPU-bb)\n  MIG 3g.20gb     Device  0: (UUID: MIG-b0)\n  MIG 1g.5gb      Device  1: (UUID: MIG-b1)\n\
            GPU 1: A100 (UUID: GPU-cc)\n  MIG 3g.20gb     Device  0: (UUID: MIG-c0)\n";
        let device = |index, gpu| {
            format!(
                "<mig_device>\n<index>{index}</index>\n<gpu_instance_id>{gpu}</gpu_instance_id>\n<compute_instance_id>0</compute_instance_id>\n\
            <fb_memory_usage><total>4864 MiB</total><reserved>0 MiB</reserved><used>{gpu} MiB</used></fb_memory_usage>\n\
            <bar1_memory_usage><total>8191 MiB</total><used>77 MiB</used></bar1_memory_usage></mig_device>"
            )
        };
        let mut survey = survey();
        survey.add_instances("0000:c7:00.0", &(device(0, 9) + &device(1, 2)), list);
        survey.add_instances("0000:c8:00.0", &(device(0, 2) + &device(1, 3)), list);
        let of_instances = survey
            .partitions
            .uuids
            .iter()
            .filter(|(place, _)| place.contains('/'));
        assert_eq!(
            Vec::from_iter(of_instances.map(|(place, id)| format!("{place} {id}"))),
            [
                "0000:c7:00.0/gi2/ci0 MIG-b1",
                "0000:c7:00.0/gi9/ci0 MIG-b0",
                "0000:c8:00.0/gi2/ci0 MIG-c0"
            ]
        );
        let reading = survey.readings["0000:c7:00.0/gi9/ci0"];
        assert_eq!(
            (reading.used_bytes, reading.total_bytes),
            (Some(9 << 20), Some(4864 << 20))
        );
    }
}
