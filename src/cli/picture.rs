//! Draws a node's CPUs, with a row for each NUMA node. A CPU that a job holds is shown as that
//! job's letter.

use std::collections::BTreeMap;

use anyhow::Result;
use cpusetctl_linux::{machine::Machine, sets::Cpus};

use super::output::{self, ALARM, Ink};

const LETTERS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
const COLOURS: [&str; 6] = ["30;42", "30;43", "30;46", "97;45", "97;44", "30;47"];
const CPUS_IN_A_ROW: usize = 64;

/// The coloured letter of the job with that index. The table below the picture uses the same
/// letter.
pub fn mark(ink: Ink, job: usize) -> String {
    ink.paint(
        COLOURS[job % COLOURS.len()],
        &char::from(LETTERS[job % LETTERS.len()]).to_string(),
    )
}

/// Draws the picture. `jobs` has each job's CPUs.
///
/// - `kept_back` are CPUs that no job can have. They are drawn as `-`, like unusable CPUs.
/// - `doubtful` are CPUs of which some are free, but we don't know which. They are drawn as `?`.
/// - `busy` adds a row of digits, the tenths of its time that each CPU has worked.
pub fn draw(
    ink: Ink,
    machine: &Machine,
    jobs: &[&Cpus],
    kept_back: &Cpus,
    doubtful: &Cpus,
    busy: Option<&BTreeMap<u32, f64>>,
) -> Result<String> {
    let sign = |cpu: u32| {
        let mut holders = (0..jobs.len()).filter(|&job| jobs[job].contains(cpu));
        match (holders.next(), holders.next()) {
            (Some(job), None) => mark(ink, job),
            (Some(_), Some(_)) => ink.paint(ALARM, "*"),
            (None, _) if kept_back.contains(cpu) || !machine.usable.contains(cpu) => "-".to_owned(),
            (None, _) if doubtful.contains(cpu) => "?".to_owned(),
            (None, _) => ".".to_owned(),
        }
    };
    let mut rows = Vec::new();
    for domain in &machine.domains {
        for (index, cpus) in domain
            .cpus
            .iter()
            .collect::<Vec<_>>()
            .chunks(CPUS_IN_A_ROW)
            .enumerate()
        {
            let name = if index == 0 {
                format!("NUMA {}", output::cell(&domain.nodes))
            } else {
                String::new()
            };
            let numbers: Cpus = cpus.iter().copied().collect();
            rows.push(vec![
                name,
                cpus.iter().map(|&cpu| sign(cpu)).collect(),
                format!("CPUs {numbers}"),
            ]);
            if let Some(busy) = busy {
                let tenths = |cpu| match busy.get(cpu) {
                    Some(part) => ((part * 10.0) as u8).min(9).to_string(),
                    None => "-".to_owned(),
                };
                rows.push(vec![
                    String::new(),
                    cpus.iter().map(tenths).collect(),
                    "busy, from 0 to 9".to_owned(),
                ]);
            }
        }
    }
    let mut picture = output::table("", rows)?;
    if !machine.offline.is_empty() {
        picture += &format!("offline: CPUs {}\n", machine.offline);
    }
    Ok(picture)
}
