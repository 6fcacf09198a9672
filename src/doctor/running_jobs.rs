//! Whether a job that is here would make a start fail, or needs a repair.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Doctor, Verdict, advice, fault, fine};
use crate::{
    audit::Kind,
    lifecycle::{LocalJob, Phase, ownership, reconcile::inspect},
    placement::Mode,
};

pub fn check(doctor: &Doctor) -> Result<Verdict> {
    let Doctor {
        jobs,
        mom,
        settings,
        deadline,
        ..
    } = *doctor;
    let local = jobs.all()?;
    ownership::check_sole_mom(jobs, mom.home(), &local)?;
    if let Some(stuck) = local.iter().find(|job| job.phase() == Phase::Stuck) {
        return fault(
            format!("job {} is stuck, and holds its CPUs", stuck.id),
            Kind::Stuck.cure(),
        );
    }
    if mom.policy().must_be_literal() {
        local
            .iter()
            .try_for_each(|job| check_is_on_its_slots(doctor, job))?;
    }

    // The check "node name" says if the server can't be asked.
    let findings = inspect::inspect(jobs, mom, settings, &local, true, deadline)
        .unwrap_or_default()
        .audit
        .findings;
    let ids_with = |kind| {
        findings
            .iter()
            .filter(move |finding| finding.kind == kind)
            .map(|finding| finding.job.as_str())
    };
    let unready: Vec<_> = ids_with(Kind::Unready).collect();
    if !unready.is_empty() {
        return fault(
            format!("{}: {}", unready.join(" "), Kind::Unready.meaning()),
            "cpusetctl reconcile",
        );
    }
    let recorded = local.iter().filter(|job| job.is_recorded_as_unconfined());
    let unconfined: BTreeSet<_> = ids_with(Kind::Unconfined)
        .chain(recorded.map(|job| job.id.as_str()))
        .collect();
    match findings
        .iter()
        .find(|finding| finding.kind != Kind::Unconfined)
    {
        Some(finding) => advice(
            format!("job {}: {}", finding.job, finding.kind.meaning()),
            "cpusetctl audit",
        ),
        None if unconfined.is_empty() => fine(format!("{} here", local.len())),
        None if settings.mode == Mode::Observe => fine(format!("{} observed", unconfined.len())),
        None => advice(
            format!(
                "jobs without a cpuset, as from before setup: {}",
                unconfined.len()
            ),
            "cpusetctl reconcile --move",
        ),
    }
}

fn check_is_on_its_slots(doctor: &Doctor, job: &LocalJob) -> Result<()> {
    let Some(record) = job.record.as_ref().filter(|record| !record.exclusive) else {
        return Ok(());
    };
    let cpus = doctor.jobs.holder(job)?.layout.cpus;
    if cpus.is_subset(&record.slots.literally()) {
        return Ok(());
    }
    fault(
        format!(
            "job {} holds CPUs {cpus} under other slots, so a job that is given those can't start",
            job.id
        ),
        "cpusetctl reconcile --move, or set publish = true",
    )
}
