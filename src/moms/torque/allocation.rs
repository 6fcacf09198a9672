//! Finds out which slots the server has given a job. Torque passes them to a hook neither as an
//! argument nor as a variable.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{
    machine::gpu::Inventory,
    problem::{ErrorKind, NodeFault},
    sets::{Gpus, Mems},
    sys::{Deadline, files, syslog},
};
use cpusetctl_node::{Basis, Grant, GrantedGpus, store::Record};
use cpusetctl_pbs::{
    Answer, Host, Job, JobId, MomHome,
    asked::{self, Way},
    server,
};
use cpusetctl_place::Request;
use cpusetctl_settings::{NodeAccess, Settings};

use super::job_files;
use crate::PbsNode;

/// Where the description of a job came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The mom's `.JB` file, which lacks the job's comment.
    JobFile,
    Qstat,
    /// `pbsnodes`, which shows only this node's part of the job.
    Pbsnodes,
}

pub struct Allocation {
    pub job: Job,
    pub source: Source,
}

/// Tries the sources from the cheapest to the dearest: the mom's file, `qstat`, and then
/// `pbsnodes`. `script` and `resources` are arguments of the prologue.
pub fn find(
    node: &PbsNode,
    id: &JobId,
    script: Option<&Path>,
    resources: &str,
    deadline: Deadline,
) -> Result<Allocation> {
    // The file is missing on a job's sisters, which are all its nodes but the first. It is also
    // missing for the first seconds of a one-node job.
    let from_file = script.and_then(|script| job_files::read(&script.with_extension("JB")));
    if let Some(job) = from_file.filter(|job| job.id == *id && !job.exec_host.0.is_empty()) {
        return Ok(Allocation {
            job,
            source: Source::JobFile,
        });
    }
    let server = node.mom.server(deadline);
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
        // By default, the server doesn't show users' jobs to root on a node.
        Answer::Refused => {
            let listing = server.node(&node.host)?;
            let Some(mut job) = listing.part_of(id, resources)? else {
                let name = listing.name;
                return Err(not_yet(&format!(
                    "qstat won't show it to this node, and pbsnodes doesn't list it on {name}"
                )));
            };
            let slots = slots_in_node_file(node.mom.home(), id);
            take_share_of_memory(&mut job, slots);
            if slots.is_some() {
                job.exec_gpus = Some(gpus_in_file(node.mom.home(), id)?);
            }
            Ok(Allocation {
                job,
                source: Source::Pbsnodes,
            })
        }
    }
}

/// Torque's `mem` is for the whole job, but `part` has only this node's slots. So this node's share
/// needs the job's total of slots, from the node file or else from the request.
fn take_share_of_memory(part: &mut Job, slots_in_node_file: Option<usize>) {
    // A request such as `ncpus=4` doesn't tell the total, because Torque grants it a single slot.
    let asked = part.asked.as_ref().filter(|asked| asked.way != Way::Ncpus);
    let total = slots_in_node_file.or(asked.map(|asked| asked.cpus));
    part.memory.know_only_one_host(total);
}

/// Counts the lines of `$PBS_NODEFILE`, which has a line for each slot. Only the job's first node
/// has the file.
fn slots_in_node_file(mom: &MomHome, id: &JobId) -> Option<usize> {
    let text = files::read(&mom.path.join("aux").join(id.as_str())).ok()??;
    Some(text.lines().count()).filter(|&count| count > 0)
}

/// Reads the job's GPUs from `$PBS_GPUFILE`, which only the first node has. A line such as
/// `n1-gpu0` becomes `n1-gpu/0`, as in `exec_gpus`.
fn gpus_in_file(mom: &MomHome, id: &JobId) -> Result<String> {
    let text = files::read(&mom.path.join(format!("aux/{id}gpu")))?.unwrap_or_default();
    let gpus = text.lines().filter_map(|line| line.rsplit_once("-gpu"));
    Ok(gpus
        .map(|(host, number)| format!("{host}-gpu/{number}+"))
        .collect())
}

/// Returns what the job holds on `host`. The number of CPUs comes from the slots that were granted,
/// never from what the job asked for.
pub fn grant(job: &Job, host: &Host, settings: &Settings) -> Grant {
    let gpus = job.gpus_on(host);
    // Without publishing, the slots fix the job's CPUs, so it doesn't matter where its GPUs are.
    let gpus_to_be_near = gpus
        .as_ref()
        .filter(|gpus| settings.publishes() && !gpus.is_empty());
    let request = Request {
        slots: host.slots.clone(),
        exclusive: job.exclusive || settings.node_access == NodeAccess::SingleJob,
        memory: job.memory_on(host),
        near: gpus_to_be_near
            .map(|gpus| numa_nodes_of(&job.id, gpus, settings))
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

/// Returns the NUMA nodes of the job's GPUs, and logs each GPU whose node is unknown.
fn numa_nodes_of(id: &JobId, gpus: &Gpus, settings: &Settings) -> Mems {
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

/// Returns a line for the job's output if the job was granted fewer CPUs than it asked for.
/// `record` is the record on the job's first node.
pub fn shortfall(node: &PbsNode, allocation: &Allocation, record: &Record) -> Option<String> {
    let (job, asked) = (&allocation.job, allocation.job.asked.as_ref()?.cpus);
    let mut granted = job.exec_host.total_slots();
    if asked > granted && allocation.source == Source::Pbsnodes {
        granted = granted.max(slots_in_node_file(node.mom.home(), &job.id).unwrap_or(0));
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
    use cpusetctl_pbs::ServerNode;

    use super::*;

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
