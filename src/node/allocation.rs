//! Finds out what the server has given a job: no argument or variable of a hook holds that.

use std::path::Path;

use anyhow::Result;

use super::{Node, Record};
use crate::{
    machine::gpu,
    pbs::{Answer, ExecHost, Host, Job, JobId, Mom, ServerNode, asked, server},
    placement::Request,
    problem::{Blame, Lasting},
    settings::{NodeAccess, Settings},
    sys::{files, syslog},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The mom's copy, which has no comment.
    JobFile,
    Qstat,
    /// Only this node's part of the job.
    Pbsnodes,
}

pub struct Allocation {
    pub job: Job,
    pub source: Source,
}

/// From the cheapest source that has it. `resources` is the hook's fifth argument.
pub fn find(node: &Node, id: &JobId, script: Option<&Path>, resources: &str) -> Result<Allocation> {
    // The file is missing on sisters, and for the first seconds of a one-node job.
    let from_file = script.and_then(|script| Mom::read_job_file(&script.with_extension("JB")));
    if let Some(job) = from_file.filter(|job| job.id == *id && !job.exec_host.0.is_empty()) {
        return Ok(Allocation {
            job,
            source: Source::JobFile,
        });
    }
    let server = node.server();
    let not_yet =
        |cause: &str| Lasting::No.mark(Blame::Passing.error(cause, "check the job with qstat -f"));
    match server.job(id)? {
        Answer::Found(job) if job.exec_host.0.is_empty() => {
            Err(not_yet("the server shows no exec_host for it"))
        }
        Answer::Found(job) => Ok(Allocation {
            job,
            source: Source::Qstat,
        }),
        Answer::Unknown => Err(server::unknown_job()),
        // By default, root on a node may not see users' jobs.
        Answer::Refused => {
            let here = server.node(&node.settings.node_name()?)?;
            let job = as_listed(&here, id, resources)?.ok_or_else(|| {
                not_yet(&format!(
                    "qstat won't show it to this node, and pbsnodes doesn't list it on {}",
                    here.name
                ))
            })?;
            Ok(Allocation {
                job,
                source: Source::Pbsnodes,
            })
        }
    }
}

/// The job's part on the node that `pbsnodes` has described, if it is listed there.
pub fn as_listed(here: &ServerNode, id: &JobId, resources: &str) -> Result<Option<Job>> {
    let Some((_, slots)) = here.jobs.iter().find(|(other, _)| other.matches(id)) else {
        return Ok(None);
    };
    let pairs = resources
        .split(',')
        .filter_map(|resource| resource.split_once('='));
    let listed = pairs.map(|(name, value)| (format!("Resource_List.{name}"), value));
    let mut job =
        Job::from_attributes(listed.chain([("Job_Id".to_owned(), id.as_str())]).collect())?;
    let host = Host {
        name: here.name.clone(),
        slots: slots.clone(),
        entry: 0,
        entries: 1,
        count: slots.len(),
    };
    job.exec_host = ExecHost(vec![host]);
    job.exclusive = here.has_exclusive_job();
    Ok(Some(job))
}

/// Size comes from the allocation, never from what was asked for.
pub fn request(job: &Job, host: &Host, settings: &Settings) -> Request {
    let locate = |number| {
        let unplaced = |error: &_| {
            syslog::warning(&format!(
                "job {}: placed without regard to GPU {number}: {error:#}",
                job.id
            ))
        };
        gpu::numa_node(number, &settings.gpus)
            .inspect_err(unplaced)
            .ok()
    };
    // In exact mode there is nothing to choose.
    let gpus = if settings.publishes() {
        job.gpus_on(host)
    } else {
        Vec::new()
    };
    Request {
        // OpenPBS's numbers are no cores: see `openpbs::request`.
        slots: if job.is_openpbs {
            (0..host.count.max(1) as u32).collect()
        } else {
            host.slots.clone()
        },
        exclusive: job.exclusive
            || job.is_openpbs && host.count == 0
            || settings.node_access == NodeAccess::SingleJob,
        memory: job.memory_on(host),
        near: gpus.into_iter().filter_map(locate).collect(),
    }
}

/// The line for the output of a job that has fewer CPUs than it asked for. `record` is its first node's.
pub fn shortfall(node: &Node, allocation: &Allocation, record: &Record) -> Option<String> {
    let (job, asked) = (&allocation.job, allocation.job.asked.as_ref()?.cpus);
    let mut granted = job.exec_host.total_slots();
    if asked > granted && allocation.source == Source::Pbsnodes {
        // That shows only this node's part. The node file has a line for each slot on any.
        granted = files::read(&node.mom.home.join("aux").join(job.id.as_str()))
            .ok()?
            .map_or(0, |text| text.lines().count())
            .max(granted);
    }
    if asked <= granted
        || record.exclusive && asked <= record.layout.cpus.len() * job.exec_host.0.len()
    {
        return None;
    }
    let machine = super::state::machine().ok()?;
    let request = asked::request_that_works(
        asked,
        node.slot_map(&machine, true)
            .ok()?
            .usable_units(&machine)
            .count(),
    );
    Some(format!(
        "cpusetctl: job {} asked for {asked} CPUs, but was granted {granted} and is confined to that. To get {asked}, submit it with: {request}",
        job.id
    ))
}
