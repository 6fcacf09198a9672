//! Reads all that the repairs are decided from.

use anyhow::{Context, Result};

use super::{
    inspect::{self, Inspection},
    plan::{Examined, Snapshot},
};
use crate::{
    audit::Kind,
    lifecycle::{
        Jobs, LocalJob, Mom, Phase,
        memory::fence,
        ownership,
        reap::{self, plan::Case},
        unconfined,
    },
    machine,
    placement::Mode,
    settings::Settings,
};

pub fn without_server(jobs: &Jobs, mom: &dyn Mom) -> Result<Snapshot> {
    // Where there are no cgroups, there are none to mend.
    let local = if jobs.hierarchy.is_some() {
        jobs.all()?
    } else {
        Vec::new()
    };
    snapshot(jobs, mom, local, Inspection::default())
}

pub fn with_server(jobs: &Jobs, mom: &dyn Mom, settings: &Settings) -> Result<Snapshot> {
    let inspection = inspect::inspect(jobs, mom, settings, &jobs.all()?, settings.start_deadline())
        .context("no job was judged, since the server can't be asked")?;
    let any_is_unconfined = inspection
        .audit
        .findings
        .iter()
        .any(|finding| finding.kind == Kind::Unconfined);
    let mut snapshot = snapshot(jobs, mom, inspection.jobs.clone(), inspection)?;
    snapshot.fenced = fence::left_over(jobs, settings, &snapshot.inspection.jobs)?;
    if any_is_unconfined && mom.is_wired() && settings.mode != Mode::Observe {
        // Only root can list the mom's jobs, and a dry run needn't be root's.
        snapshot.ticketless = unconfined::ticketless(jobs, mom).unwrap_or_default();
    }
    Ok(snapshot)
}

fn snapshot(
    jobs: &Jobs,
    mom: &dyn Mom,
    local: Vec<LocalJob>,
    inspection: Inspection,
) -> Result<Snapshot> {
    let moms_jobs = mom.home().job_files();
    let mut examined = Vec::new();
    for job in local {
        let is_unrecorded = job.phase() == Phase::Unrecorded;
        let mom_has_it = moms_jobs
            .as_ref()
            .map(|moms_jobs| moms_jobs.include(&job.id));
        examined.push(Examined {
            limits: job.read_limits()?,
            has_only_moms_fork: is_unrecorded && ownership::has_only_moms_fork(mom.home(), &job),
            moms_copy: if is_unrecorded {
                mom.job(&job.id)
            } else {
                None
            },
            case: Case {
                answer: inspection.answers.get(&job.id).cloned(),
                is_listed: inspection
                    .listing
                    .as_ref()
                    .map(|listing| listing.lists(&job.id)),
                ..reap::open_case(jobs, mom, job, mom_has_it)?
            },
        });
    }
    Ok(Snapshot {
        jobs: examined,
        inspection,
        online_cpus: machine::online_cpus()?,
        ticketless: Vec::new(),
        fenced: Vec::new(),
        policy: mom.policy(),
        habits: mom.habits(),
    })
}
