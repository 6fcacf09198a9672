//! Finds out what the server has given a job: no argument or variable of a hook holds that.

use std::path::Path;

use anyhow::Result;

use super::{Torque, job_files};
use crate::{
    PbsMom, PbsNode,
    lifecycle::{Basis, Grant, GrantedGpus},
    machine::gpu::Inventory,
    pbs::{
        Answer, Host, Job, JobId, MomHome,
        asked::{self, Way},
        server,
    },
    placement::Request,
    problem::{ErrorKind, NodeFault},
    sets::{Gpus, Mems},
    settings::{NodeAccess, Settings},
    store::Record,
    sys::{Deadline, files, syslog},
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

/// From the cheapest source that has it. `script` and `resources` are the prologue's arguments.
pub fn find(
    mom: &Torque,
    id: &JobId,
    script: Option<&Path>,
    resources: &str,
    deadline: Deadline,
) -> Result<Allocation> {
    // The file is missing on sisters, and for the first seconds of a one-node job.
    let from_file = script.and_then(|script| job_files::read(&script.with_extension("JB")));
    if let Some(job) = from_file.filter(|job| job.id == *id && !job.exec_host.0.is_empty()) {
        return Ok(Allocation {
            job,
            source: Source::JobFile,
        });
    }
    let server = mom.server(deadline);
    let not_yet = |cause: &str| {
        NodeFault::NotThisNode
            .mark(ErrorKind::Transient.error(cause, "check the job with qstat -f"))
    };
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
            let listing = server.node(&mom.settings.node_name()?)?;
            let Some(mut job) = listing.part_of(id, resources)? else {
                let name = listing.name;
                return Err(not_yet(&format!(
                    "qstat won't show it to this node, and pbsnodes doesn't list it on {name}"
                )));
            };
            let slots = slots_in_node_file(&mom.home, id);
            take_share_of_memory(&mut job, slots);
            if slots.is_some() {
                job.exec_gpus = Some(gpus_in_file(&mom.home, id)?);
            }
            Ok(Allocation {
                job,
                source: Source::Pbsnodes,
            })
        }
    }
}

/// `mem` is for the whole job, of which only this node's `part` is known.
fn take_share_of_memory(part: &mut Job, slots_in_node_file: Option<usize>) {
    // Torque grants `ncpus=4` a single slot.
    let asked = part.asked.as_ref().filter(|asked| asked.way != Way::Ncpus);
    let total = slots_in_node_file.or(asked.map(|asked| asked.cpus));
    part.memory.know_only_one_host(total);
}

/// `$PBS_NODEFILE` has a line for each slot. Only the job's first node has the file.
fn slots_in_node_file(mom: &MomHome, id: &JobId) -> Option<usize> {
    let text = files::read(&mom.path.join("aux").join(id.as_str())).ok()??;
    Some(text.lines().count()).filter(|&count| count > 0)
}

/// As `exec_gpus` spells them. `$PBS_GPUFILE` has lines such as `n1-gpu0`, on the first node.
fn gpus_in_file(mom: &MomHome, id: &JobId) -> Result<String> {
    let text = files::read(&mom.path.join(format!("aux/{id}gpu")))?.unwrap_or_default();
    let gpus = text.lines().filter_map(|line| line.rsplit_once("-gpu"));
    Ok(gpus
        .map(|(host, number)| format!("{host}-gpu/{number}+"))
        .collect())
}

/// Size comes from the allocation, never from what was asked for.
pub fn grant(job: &Job, host: &Host, settings: &Settings) -> Grant {
    let gpus = job.gpus_on(host);
    // Where nothing is published, there is no choice of CPUs for a GPU to sway.
    let swaying = gpus
        .as_ref()
        .filter(|gpus| settings.publishes() && !gpus.is_empty());
    let request = Request {
        slots: host.slots.clone(),
        exclusive: job.exclusive || settings.node_access == NodeAccess::SingleJob,
        memory: job.memory_on(host),
        near: swaying
            .map(|gpus| locate(&job.id, gpus, settings))
            .unwrap_or_default(),
    };
    Grant {
        holds_no_cpus: false,
        request,
        policy: settings.policy(),
        share: job.share_on(host),
        basis: Basis::Slots,
        gpus: gpus.map_or(GrantedGpus::Unknown, GrantedGpus::These),
    }
}

fn locate(id: &JobId, gpus: &Gpus, settings: &Settings) -> Mems {
    let inventory = Inventory::read(&settings.gpus).unwrap_or_default();
    for number in gpus.iter() {
        if inventory.nodes_of(&Gpus::single(number)).is_empty() {
            syslog::warning(&format!(
                "job {id}: placed without regard to GPU {number}: neither its driver nor the gpus setting leads to a NUMA node"
            ));
        }
    }
    inventory.nodes_of(gpus)
}

/// The line for the output of a job that has fewer CPUs than it asked for. `record` is its first
/// node's.
pub fn shortfall(
    node: &PbsNode,
    mom: &Torque,
    allocation: &Allocation,
    record: &Record,
) -> Option<String> {
    let (job, asked) = (&allocation.job, allocation.job.asked.as_ref()?.cpus);
    let mut granted = job.exec_host.total_slots();
    if asked > granted && allocation.source == Source::Pbsnodes {
        granted = granted.max(slots_in_node_file(&mom.home, &job.id).unwrap_or(0));
    }
    let on_whole_nodes = record.placement.layout.cpus.len() * job.exec_host.0.len();
    if asked <= granted || record.placement.exclusive && asked <= on_whole_nodes {
        return None;
    }
    let machine = node.store.machine().ok()?;
    let map = node.slot_map(&machine, true).ok()?;
    let request = asked::request_that_works(asked, map.usable_units(&machine).count());
    Some(format!(
        "cpusetctl: job {} asked for {asked} CPUs, but was granted {granted} and is confined to that. To get {asked}, submit it with: {request}",
        job.id
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::ServerNode;

    #[test]
    fn a_node_that_knows_only_its_own_slots_takes_only_their_share_of_the_memory() {
        let id: JobId = "1.srv".parse().unwrap();
        let listing = ServerNode {
            name: "n2".into(),
            jobs: vec![(id.clone(), "0-1".parse().unwrap())],
            ..ServerNode::default()
        };
        for (resources, in_node_file, gigabytes) in [
            ("nodes=2:ppn=2,mem=8gb", None, 4),
            ("nodes=1:ppn=6+n2:ppn=2,mem=8gb", None, 4),
            ("nodes=4:ppn=2,mem=8gb,pmem=3gb", None, 6),
            ("procs=8,mem=8gb", Some(2), 8),
            ("ncpus=8,mem=8gb", None, 8),
            ("mem=8gb", None, 8),
        ] {
            let mut job = listing.part_of(&id, resources).unwrap().unwrap();
            take_share_of_memory(&mut job, in_node_file);
            let host = &job.exec_host.0[0];
            assert_eq!(job.memory_on(host) >> 30, gigabytes, "{resources}");
        }
    }
}
