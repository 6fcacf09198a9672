//! Finds jobs whose memory limit differs from what their request or `default_memory` gives. A job
//! that was started without a limit is left without.

use anyhow::Result;
use cpusetctl_inspect::audit::{Finding, Kind, LimitOrigin};
use cpusetctl_linux::cgroup::MemoryLimit;
use cpusetctl_moms::{PbsMom, PbsNode};
use cpusetctl_node::{LocalJob, memory::limit};
use cpusetctl_pbs::Share;

use super::inspect::Inspection;

pub fn add_findings(node: &PbsNode, inspection: &mut Inspection) -> Result<()> {
    let (mut findings, mut capacity) = (Vec::new(), None);
    for job in &inspection.jobs {
        let given = job
            .record
            .as_ref()
            .and_then(|record| record.placement.memory_limit);
        let Some(given) = given.filter(|_| job.cgroup.is_some() && job.phase().is_settled()) else {
            continue;
        };
        let capacity = match capacity {
            Some(known) => known,
            None => *capacity.insert(
                limit::for_all_jobs(&node.store.machine()?, node.settings.memory()).unwrap_or(0),
            ),
        };
        let share = request(job, node.mom, inspection);
        let capacity = capacity.max(given.bytes);
        let may_swap = given.allows_any_swap();
        let requested = share.and_then(|share| {
            limit::of_request(share, may_swap, capacity, &inspection.host).ok()?
        });
        let wanted = requested.unwrap_or(given);
        let in_kernel = job.read_limits()?.memory;
        if !wanted.is_met_by(in_kernel) {
            let finding = Finding::new(Kind::Limit, &job.id, &inspection.host, None, None);
            findings.push(Finding {
                memory: Some((wanted, in_kernel)),
                memory_origin: Some(origin(wanted, share, job)),
                ..finding
            });
        }
    }
    inspection.audit.findings.extend(findings);
    Ok(())
}

/// Returns this host's share of the job's present request, which an operator can alter while the
/// job runs. Returns `None` if we can't see the request.
fn request(job: &LocalJob, mom: &dyn PbsMom, inspection: &Inspection) -> Option<Share> {
    let on_server = inspection.on_this_node(&job.id).map(|(job, _)| job.clone());
    let described = on_server.or_else(|| mom.job(&job.id))?;
    let host = described.exec_host.host(&inspection.host).ok()?;
    described.share_on(host).ok()
}

/// Says where the `wanted` limit comes from, for the finding's message.
fn origin(wanted: MemoryLimit, share: Option<Share>, job: &LocalJob) -> LimitOrigin {
    let record = job.record.as_ref();
    let at_start = record.and_then(|record| record.run.description.memory_request);
    let now = share.map(|share| share.resident());
    match now.filter(|&bytes| bytes > 0).or(at_start) {
        Some(bytes) if bytes == wanted.bytes => LimitOrigin::Request,
        None if now.is_some() || job.is_made_by_hand() => LimitOrigin::DefaultMemory,
        _ => LimitOrigin::Other,
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_node::{Phase, testing::job_in};

    use super::*;

    #[test]
    fn only_a_limit_that_the_job_has_asked_for_is_called_its_request() {
        let (bytes, swap) = (32 << 20, Some(0));
        for (stated, expected) in [
            (Some(bytes), LimitOrigin::Request),
            (Some(0), LimitOrigin::DefaultMemory),
            (Some(1 << 20), LimitOrigin::Other),
            (None, LimitOrigin::Other),
        ] {
            let share = stated.map(|mem| Share { mem, vmem: 0 });
            let job = job_in(Phase::Running, 1, "0");
            assert_eq!(origin(MemoryLimit { bytes, swap }, share, &job), expected);
        }
    }
}
