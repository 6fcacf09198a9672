//! Finds memory limits that are not the request. A job that was started without one is left so.

use anyhow::Result;

use super::inspect::Inspection;
use crate::{
    audit::{Finding, Kind},
    cgroup::MemoryLimit,
    lifecycle::{Jobs, LocalJob, Mom, memory::limit},
    settings::Settings,
};

pub fn add_findings(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    inspection: &mut Inspection,
) -> Result<()> {
    let (mut findings, mut capacity) = (Vec::new(), None);
    for job in &inspection.jobs {
        let given = job.record.as_ref().and_then(|record| record.memory_limit);
        let Some(given) = given.filter(|_| job.cgroup.is_some() && job.phase().is_settled()) else {
            continue;
        };
        let capacity = match capacity {
            Some(known) => known,
            None => *capacity
                .insert(limit::for_all_jobs(&jobs.store.machine()?, settings.memory).unwrap_or(0)),
        };
        let wanted = requested(job, mom, inspection, capacity.max(given.bytes)).unwrap_or(given);
        let in_kernel = job.read_limits()?.memory;
        if !wanted.is_met_by(in_kernel) {
            let finding = Finding::new(Kind::Limit, &job.id, &inspection.host, None, None);
            findings.push(Finding {
                memory: Some((wanted, in_kernel)),
                ..finding
            });
        }
    }
    inspection.audit.findings.extend(findings);
    Ok(())
}

/// An operator can alter the request of a job that runs. `None` if it states none, or can't be seen
/// or met.
fn requested(
    job: &LocalJob,
    mom: &dyn Mom,
    inspection: &Inspection,
    capacity: u64,
) -> Option<MemoryLimit> {
    let on_server = inspection.on_this_node(&job.id).map(|(job, _)| job.clone());
    let described = on_server.or_else(|| mom.job(&job.id))?;
    let share = described
        .share_on(described.exec_host.host(&inspection.host).ok()?)
        .ok()?;
    limit::of_request(share, capacity, &inspection.host).ok()?
}
