//! Checks that no job on this node would make a start fail, or needs a repair.

use std::collections::BTreeSet;

use anyhow::Result;
use cpusetctl_inspect::audit::Kind;
use cpusetctl_moms::PbsNode;
use cpusetctl_node::{LocalJob, Phase, ownership};
use cpusetctl_place::Mode;

use super::{Doctor, Status, Verdict, advice, fault, fine, skipped};
use crate::reconcile::{fences, inspect};

pub fn check(doctor: &Doctor) -> Result<Verdict> {
    let Doctor { node, deadline, .. } = *doctor;
    let local = node.all()?;
    ownership::check_sole_mom(node, &local)?;
    if let Some(stuck) = local.iter().find(|job| job.phase() == Phase::Stuck) {
        return fault(
            format!("job {} is stuck, and holds its CPUs", stuck.id),
            Kind::Stuck.cure(),
        );
    }
    let mut conflicts = conflicts(node, &local)?;
    conflicts.sort_by_key(|verdict| verdict.status != Status::Fault);
    if let Some(verdict) = conflicts.into_iter().next() {
        return Ok(verdict);
    }

    // If the server can't be asked, the check "node name" reports that.
    let inspected = inspect::inspect(node, &local, deadline);
    let is_checked = inspected.is_ok();
    let findings = inspected.unwrap_or_default().audit.findings;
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
        None if unconfined.is_empty() && !is_checked => skipped(format!(
            "at least {} here, which can't be compared with the server's",
            local.len()
        )),
        None if unconfined.is_empty() => fine(format!("{} here", local.len())),
        None if node.settings.mode == Mode::Observe => {
            fine(format!("{} observed", unconfined.len()))
        }
        None => advice(
            format!(
                "jobs without a cpuset, as from before setup: {}",
                unconfined.len()
            ),
            "cpusetctl reconcile --move",
        ),
    }
}

/// Finds the running jobs that are at odds with the present settings. A job keeps what it started
/// with when the settings change.
pub fn conflicts(node: &PbsNode, local: &[LocalJob]) -> Result<Vec<Verdict>> {
    let (reserved, parent) = (node.reserved()?, node.parent());
    let mut verdicts = Vec::new();
    for job in local {
        let (id, Some(record)) = (&job.id, &job.record) else {
            continue;
        };
        let cpus = node.holder(job)?.layout.cpus;
        let is_off_its_slots =
            !record.placement.exclusive && !cpus.is_subset(&record.placement.slots.as_cpus());
        if node.mom.policy().must_be_literal() && is_off_its_slots && !job.is_made_by_hand() {
            verdicts.push(Verdict::of(fault(
                format!("job {id} holds CPUs {cpus} under other slots, so a job that is given those can't start"),
                "cpusetctl reconcile --move, or set publish = true",
            )));
        }
        if job.cgroup.is_some() && cpus.intersects(&reserved) {
            verdicts.push(advice(
                format!(
                    "job {id} stays on the reserved CPUs {}",
                    cpus.intersection(&reserved)
                ),
                "wait for its end, or requeue it",
            )?);
        }
        if let (Some(own), Some(parent)) = (&record.placement.cgroup, &parent)
            && !record.run.was_already_running
            && !own.starts_with(&parent.name)
        {
            verdicts.push(advice(
                format!("job {id} stays in {}, outside cgroup_parent", own.display()),
                "change cgroup_parent on an empty node",
            )?);
        }
    }
    for (job, _) in fences::left_over(node, local)? {
        verdicts.push(advice(
            format!(
                "job {} is still fenced to some memory nodes, so it or a neighbour is killed if they fill up",
                job.id
            ),
            "first check that no job waits for a hung disk or uses numactl --membind, then run cpusetctl reconcile --move",
        )?);
    }
    Ok(verdicts)
}
