//! With the setting `gpu_usage`, sets a job's `gpupercent` and `gpumemmaxpercent`.
//!
//! Both are sums over the job's GPUs, as `cpupercent` is over its CPUs. The job's first node adds up
//! those of all hosts. The names and their meaning are those of sites' own hooks.

use cpusetctl_linux::sys::files;
use cpusetctl_node::{history::Line, store::Record};
use cpusetctl_pbs::MomHome;

pub const RESOURCES: [&str; 2] = ["gpupercent", "gpumemmaxpercent"];

/// Whether the mom knows the resources. A hook fails if it sets one that the mom doesn't know.
pub fn are_defined(mom: &MomHome) -> bool {
    let definitions = files::read(&mom.private().join("hooks/resourcedef"));
    let definitions = definitions.ok().flatten().unwrap_or_default();
    let is_defined = |name| {
        definitions
            .lines()
            .any(|line| line.split_whitespace().next() == Some(name))
    };
    RESOURCES.into_iter().all(is_defined)
}

/// The lines that set those of the two figures that are known.
pub fn lines(run: &Line, record: Option<&Record>) -> String {
    let count = run.gpus.as_ref().map_or(0, |gpus| gpus.len()) as f64;
    let fill = record.and_then(|record| record.gpu_usage?.fill_peak);
    let figures = RESOURCES
        .into_iter()
        .zip([run.gpu_utilization.map(|part| part * count), fill]);
    let line =
        |(name, part): (_, Option<f64>)| Some(format!("{} {name} {:.0}\n", run.id, part? * 100.0));
    figures.filter_map(line).collect()
}
