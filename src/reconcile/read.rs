//! Reads the `Snapshot` from which `plan.rs` decides the repairs.

use anyhow::{Context, Result};
use cpusetctl_inspect::audit::Kind;
use cpusetctl_linux::machine;
use cpusetctl_moms::{PbsNode, unconfined};
use cpusetctl_node::{
    LocalJob, Phase, ownership,
    reap::{self, plan::Case},
};
use cpusetctl_place::Mode;

use super::{
    inspect::{self, Inspection},
    plan::{Examined, Snapshot},
};
use crate::reconcile::fences;

pub fn without_server(node: &PbsNode) -> Result<Snapshot> {
    // A node without cgroups has none to repair.
    let local = if node.cgroups.is_some() {
        node.all()?
    } else {
        Vec::new()
    };
    snapshot(node, local, Inspection::default())
}

pub fn with_server(node: &PbsNode) -> Result<Snapshot> {
    let inspection = inspect::inspect(node, &node.all()?, node.settings.start_deadline())
        .context("no job was judged, since the server can't be asked")?;
    let any_is_unconfined = inspection
        .audit
        .findings
        .iter()
        .any(|finding| finding.kind == Kind::Unconfined);
    let mut snapshot = snapshot(node, inspection.jobs.clone(), inspection)?;
    snapshot.fenced = fences::left_over(node, &snapshot.inspection.jobs)?;
    if any_is_unconfined && node.mom.is_wired() && node.settings.mode != Mode::Observe {
        // An error is ignored, because only root can list the mom's jobs and any user may do a dry
        // run.
        snapshot.ticketless = unconfined::ticketless(node).unwrap_or_default();
    }
    Ok(snapshot)
}

fn snapshot(node: &PbsNode, local: Vec<LocalJob>, inspection: Inspection) -> Result<Snapshot> {
    let moms_jobs = node.mom.home().job_files();
    let mut examined = Vec::new();
    for job in local {
        let is_unrecorded = job.phase() == Phase::Unrecorded;
        let mom_has_it = moms_jobs
            .as_ref()
            .map(|moms_jobs| moms_jobs.include(&job.id));
        let answer = inspection.answers.get(&job.id).cloned();
        let host = job
            .record
            .as_ref()
            .map_or(&node.host, |record| &record.run.host);
        examined.push(Examined {
            limits: job.read_limits()?,
            has_only_moms_fork: is_unrecorded
                && ownership::has_only_moms_fork(node.mom.home(), &job),
            moms_copy: if is_unrecorded {
                node.mom.job(&job.id)
            } else {
                None
            },
            case: Case {
                answer: answer.map(|answer| answer.map(|described| described.seen_from(host))),
                is_listed: inspection
                    .listing
                    .as_ref()
                    .map(|listing| listing.lists(&job.id)),
                ..reap::open_case(node, job, mom_has_it)?
            },
        });
    }
    Ok(Snapshot {
        jobs: examined,
        inspection,
        online_cpus: machine::online_cpus()?,
        ticketless: Vec::new(),
        fenced: Vec::new(),
        policy: node.mom.policy(),
        behaviour: node.mom.behaviour(),
    })
}
