//! `cpusetctl plan --ranks`: the shares that `bind` would give the ranks of a planned job.

use anyhow::Result;
use cpusetctl_linux::{
    machine::Machine,
    sets::{Cpus, Mems},
};
use serde::Serialize;

use super::{
    output::{self, Ink, cell},
    picture,
};
use crate::bind::{
    gpus::{self, Offered},
    shares::{self, Division},
};

#[derive(Serialize)]
pub struct Row {
    rank: usize,
    cpus: Cpus,
    /// The memory nodes that are nearest to the rank's CPUs.
    mems: Mems,
    /// `None` if the job has no GPUs.
    gpus: Option<String>,
}

/// Divides a job's `cpus` and `mems`. The job has a GPU on each of `gpu_nodes`, numbered from 0.
pub fn rows(
    machine: &Machine,
    (cpus, mems): (&Cpus, &Mems),
    gpu_nodes: &[u32],
    division: Division,
) -> Result<Vec<Row>> {
    let mut machine = machine.clone();
    machine.restrict(cpus, mems);
    let shares = shares::divide(
        &machine,
        cpus,
        &gpu_nodes.iter().copied().collect(),
        division,
    )?;
    let offer = |(number, node): (u32, u32)| Offered {
        number: Some(number),
        name: number.to_string(),
        uuid: None,
        node: Some(node),
    };
    let offered: Vec<_> = (0..).zip(gpu_nodes.iter().copied()).map(offer).collect();
    let dealt = gpus::deal(&machine, &shares, &offered);
    let rows = (shares.into_iter().zip(dealt).enumerate()).map(|(rank, (cpus, own))| Row {
        rank,
        mems: machine.nearest_memory(&cpus).unwrap_or_default(),
        cpus,
        gpus: (!own.is_empty()).then(|| gpus::label(&own)),
    });
    Ok(rows.collect())
}

/// Draws one job's ranks, and lists them. `cpus` are the job's.
pub fn draw(ink: Ink, machine: &Machine, cpus: &Cpus, rows: &[Row]) -> Result<String> {
    let shares: Vec<_> = rows.iter().map(|row| &row.cpus).collect();
    let others = machine.online().without(cpus);
    let picture = picture::draw(ink, machine, &shares, &others, &Cpus::default(), None)?;
    let lines = rows.iter().map(|row| {
        vec![
            picture::mark(ink, row.rank),
            row.rank.to_string(),
            cell(&row.cpus),
            cell(&row.mems),
            cell(&row.gpus.as_deref().unwrap_or("")),
        ]
    });
    let table = output::table("\tRANK\tCPUS\tMEMS\tGPUS", lines)?;
    let (idle, cores) = shares::count_idle_cores(machine, cpus, &shares);
    let note = match idle >= rows.len() {
        true => format!(
            "note: {idle} of its {cores} cores stay idle. With --threads {}, and without --smt, each rank gets more, but some may straddle caches or NUMA nodes.\n",
            cores / rows.len()
        ),
        false => String::new(),
    };
    Ok(format!("{picture}\n{table}{note}"))
}
