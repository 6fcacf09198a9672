//! This node's kernel state, in the form that other nodes get it in.

use anyhow::Result;

use super::{Node, Resident};
use crate::{
    cgroup::Cpuset,
    machine,
    pbs::report::{Flags, Report, Reported},
    sets::Cpus,
    sys::process,
};

impl Node {
    pub fn report(&self) -> Result<Report> {
        self.report_on(&self.residents()?)
    }

    pub fn report_on(&self, residents: &[Resident]) -> Result<Report> {
        let mut jobs = residents.iter().map(reported).collect::<Result<Vec<_>>>()?;
        jobs.sort_by_cached_key(|job| job.id.sort_key());

        Ok(Report {
            time: process::now(),
            cpus: self.cpus_for_jobs()?,
            jobs,
        })
    }

    /// What an exclusive job gets.
    fn cpus_for_jobs(&self) -> Result<Cpus> {
        let online = machine::online_cpus()?;
        let parent = self
            .parent()
            .map(|parent| parent.effective())
            .transpose()?
            .unwrap_or_default()
            .cpus;
        Ok(if parent.is_empty() { online } else { parent }.without(&self.settings.reserved))
    }
}

fn reported(resident: &Resident) -> Result<Reported> {
    let extent = resident
        .cpuset
        .as_ref()
        .map(Cpuset::effective)
        .transpose()?
        .unwrap_or_default();
    let record = resident.record.as_ref();
    let flags = Flags {
        published: record.is_some_and(|record| record.published),
        exclusive: record.is_some_and(|record| record.exclusive),
        unconfined: resident.passes_unconfined(),
        stuck: resident.is_stuck(),
        not_ready: record.is_some() && !resident.is_ready(),
    };
    Ok(Reported {
        id: resident.id.clone(),
        cpus: extent.cpus,
        mems: extent.mems,
        flags,
    })
}
