//! What observe mode finds out about a job: what the job would have got on this host if it had been
//! confined, and what the mom saw it use. `cpusetctl history --harm` compares the two.

use anyhow::Result;
use cpusetctl_linux::text;
use serde::{Deserialize, Serialize};

use super::{
    measure::{self, MomsAccount},
    writer,
};
use crate::{
    Grant, JobId, LocalJob, Node,
    cgroup::{Controller, Usage},
    machine::{self, meminfo},
    memory::limit,
    store::Record,
    sys::Deadline,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Forecast {
    /// Why the job would not have been started here.
    pub refusal: Option<String>,
    /// Only the job's first host knows this.
    pub shortfall: Option<Shortfall>,
    /// How many hardware threads the job would have had here.
    pub threads: Option<usize>,
    /// The bytes of memory and swap together at which the job would have been killed here.
    pub memory_limit: Option<u64>,
    /// Known once the job has ended.
    pub used: MomsUsage,
}

/// The server has granted a job fewer CPUs than it asked for, as Torque does for `ncpus=4`. Both
/// figures are for the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub asked: usize,
    pub granted: usize,
}

/// What the mom has counted on this host. A job without a cgroup has no other figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MomsUsage {
    pub cpu_seconds: Option<f64>,
    /// The highest of the mom's samples, in bytes. It counts a page once for each process that has it.
    pub memory: Option<u64>,
}

impl Forecast {
    /// Decides as a start would on an empty node, and changes nothing. Also returns the job's
    /// layout in words. An error is what would have failed the start.
    pub fn of(node: &Node, grant: &Grant, host: &str) -> Result<(Self, String)> {
        let hierarchy = node.hierarchy()?;
        let mut rules = node.settings.memory();
        rules.limits &= !hierarchy.has_separate_controllers()
            || node.mom.other_manager(Controller::Memory).is_none();
        if rules.need_the_controller() {
            hierarchy.check_has_memory()?;
        }
        let machine = machine::this_machine()?;
        let map = node.slot_map(&machine, false)?;
        let layout = cpusetctl_place::place(&machine, &map, grant.policy, &grant.request, &[])
            .map_err(|refusal| refusal.explain(host, &machine, &map))?
            .layout;
        let capacity = limit::for_all_jobs(&machine, rules)?;
        let all_cpus = map.usable_units(&machine).count();
        let limit = limit::for_new_run(grant, rules, capacity, all_cpus, host)?;
        let swap = meminfo::swap_total()?;
        let forecast = Self {
            threads: Some(layout.cpus.len()),
            memory_limit: limit.map(|limit| limit.bytes + limit.swap.unwrap_or(0).min(swap)),
            ..Self::default()
        };
        Ok((
            forecast,
            format!("cpus {} mems {}", layout.cpus, layout.mems),
        ))
    }

    pub fn refused(error: &anyhow::Error) -> Self {
        Self {
            refusal: Some(text::cause(error)),
            ..Self::default()
        }
    }
}

/// Adds an observed run to the history, for a mom whose observed jobs have no record in the store.
/// `record` is made up for the purpose.
pub fn add_to_history(node: &Node, id: &JobId, record: Record, mom: &MomsAccount) -> Result<()> {
    let job = LocalJob::new(id.clone(), Some(record), None, None);
    let run = measure::line(node, &job, Usage::default(), mom);
    writer::append(node, &run, job.uid())?.wait(Deadline::after(writer::PATIENCE));
    Ok(())
}
