//! Finds out which slots the server has given a job. Torque passes them to a hook neither as an
//! argument nor as a variable.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{
    machine::gpu::{Cards, Inventory},
    problem::{ErrorKind, NodeFault},
    sets::{Gpus, Mems},
    sys::{Deadline, files, syslog},
};
use cpusetctl_node::{
    Basis, Grant, GrantedGpus, Node, history::forecast::Shortfall, store::Record,
};
use cpusetctl_pbs::{
    Answer, Host, Job, JobId, MomHome, ServerNode,
    asked::{self, Way},
    server,
};
use cpusetctl_place::{MemoryNodes, Request};
use cpusetctl_settings::NodeAccess;

use super::job_files;
use crate::PbsNode;

/// A sister of a job on more hosts than this tries to do without `qstat`. The server's answer to
/// `qstat` names every host, so its work for all the sisters would be quadratic.
const MANY_HOSTS: usize = 16;
/// The mom gives a prologue at most 2,048 characters of the job's request, and silently leaves out
/// each resource that doesn't fit. A request below this length has lost no size of memory.
const SURELY_WHOLE_REQUEST: usize = 1_900;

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

impl Allocation {
    /// How many hosts the job has. If the source shows only this host, the others are taken to have
    /// as many slots as this one.
    pub fn likely_hosts(&self) -> usize {
        let (hosts, asked) = (&self.job.exec_host, self.job.asked.as_ref());
        match asked.filter(|_| self.source == Source::Pbsnodes) {
            Some(asked) => asked.cpus.div_ceil(hosts.total_slots().max(1)),
            None => hosts.0.len(),
        }
    }
}

/// Tries the sources from the cheapest to the dearest: the mom's file, `qstat`, and then
/// `pbsnodes`. `script` and `resources` are arguments of the prologue.
pub fn find(
    node: &PbsNode,
    id: &JobId,
    script: Option<&Path>,
    resources: &str,
    is_sister: bool,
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
    let mut listing = None;
    if is_sister && asked::most_hosts(resources) > MANY_HOSTS {
        let listing = listing.insert(server.node(&node.host)?);
        if let Some(part) = part_in(listing, node, id, resources)?
            && part.likely_hosts() > MANY_HOSTS
            && resources.len() < SURELY_WHOLE_REQUEST
            && tells_all(listing, &part.job, || has_everything(node, &part.job))
        {
            return Ok(part);
        }
    }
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
            let listing = listing.map_or_else(|| server.node(&node.host), Ok)?;
            part_in(&listing, node, id, resources)?.ok_or_else(|| {
                not_yet(&format!(
                    "qstat won't show it to this node, and pbsnodes doesn't list it on {}",
                    listing.name
                ))
            })
        }
    }
}

/// This node's part of the job, if `pbsnodes` lists the job here.
fn part_in(
    listing: &ServerNode,
    node: &PbsNode,
    id: &JobId,
    resources: &str,
) -> Result<Option<Allocation>> {
    let Some(mut job) = listing.part_of(id, resources)? else {
        return Ok(None);
    };
    let slots = slots_in_node_file(node.mom.home(), id);
    take_share_of_memory(&mut job, slots);
    if slots.is_some() {
        job.exec_gpus = Some(gpus_in_file(node.mom.home(), id)?);
    }
    let source = Source::Pbsnodes;
    Ok(Some(Allocation { job, source }))
}

/// Whether `qstat` would add nothing to `part` that changes what the job gets on this node.
///
/// `pbsnodes` doesn't show a job's GPUs. Nor does it tell an exclusive job from one that just fills
/// the node's slots, which matters unless the job has everything either way.
fn tells_all(listing: &ServerNode, part: &Job, has_everything: impl Fn() -> bool) -> bool {
    let may_be_exclusive = listing.jobs.len() == 1 && listing.state.contains("job-exclusive");
    part.share_on(&part.exec_host.0[0]).is_ok()
        && (part.exec_gpus.is_some() || listing.gpus == 0)
        && (!may_be_exclusive || has_everything())
}

/// Whether the job's slots give it all the CPUs and memory nodes that an exclusive job would get.
fn has_everything(node: &PbsNode, part: &Job) -> bool {
    node.settings.mems == MemoryNodes::All
        && count_units(node) == Some(part.exec_host.total_slots())
}

/// How many slots the node has CPUs for.
fn count_units(node: &PbsNode) -> Option<usize> {
    let machine = node.store.machine().ok()?;
    let map = node.slot_map(&machine, true).ok()?;
    Some(map.usable_units(&machine).count())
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
pub fn grant(job: &Job, host: &Host, node: &Node) -> Grant {
    let settings = node.settings;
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
            .map(|gpus| numa_nodes_of(&job.id, gpus, node))
            .unwrap_or_default(),
        ..Request::default()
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
fn numa_nodes_of(id: &JobId, gpus: &Gpus, node: &Node) -> Mems {
    // Without `hide_gpus`, the server's numbers are those of whole GPUs.
    let inventory = match node.settings.hide_gpus {
        true => node.gpus().cloned(),
        false => Cards::read(&node.settings.gpus).map(Inventory::of_whole),
    };
    let inventory = inventory.unwrap_or_default();
    for number in gpus.iter() {
        if inventory.nodes_of(&Gpus::single(number)).is_empty() {
            syslog::warning(&format!(
                "job {id}: placed without regard to GPU {number}: neither its driver nor the gpus setting leads to a NUMA node"
            ));
        }
    }
    inventory.nodes_of(gpus)
}

/// Finds out whether the job was granted fewer CPUs than it asked for. This runs on the job's first
/// node, where the job has `threads` CPUs. An exclusive job is taken to have as many on each host.
pub fn shortfall(
    node: &PbsNode,
    allocation: &Allocation,
    threads: usize,
    is_exclusive: bool,
) -> Option<Shortfall> {
    let (job, asked) = (&allocation.job, allocation.job.asked.as_ref()?.cpus);
    let mut granted = job.exec_host.total_slots();
    if asked > granted && allocation.source == Source::Pbsnodes {
        granted = granted.max(slots_in_node_file(node.mom.home(), &job.id).unwrap_or(0));
    }
    let has_enough = asked <= granted || is_exclusive && asked <= threads * job.exec_host.0.len();
    (!has_enough).then_some(Shortfall { asked, granted })
}

/// Returns a line for the job's output if the job was granted fewer CPUs than it asked for.
/// `record` is the record on the job's first node.
pub fn tell_of_shortfall(
    node: &PbsNode,
    allocation: &Allocation,
    record: &Record,
) -> Option<String> {
    let (threads, is_exclusive) = (
        record.placement.layout.cpus.len(),
        record.placement.exclusive,
    );
    let Shortfall { asked, granted } = shortfall(node, allocation, threads, is_exclusive)?;
    let request = asked::request_that_works(asked, count_units(node)?);
    Some(format!(
        "cpusetctl: job {} asked for {asked} CPUs, but was granted {granted} and is confined to that. To get {asked}, submit it with: {request}",
        allocation.job.id
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pbsnodes_is_enough_unless_it_hides_gpus_memory_or_exclusivity() {
        let id: JobId = "1.srv".parse().unwrap();
        for (resources, state, gpus, has_everything, is_enough) in [
            ("nodes=99:ppn=2,mem=8gb", "free", 4, false, true),
            ("nodes=99:ppn=2", "job-exclusive", 0, true, true),
            ("nodes=99:ppn=2", "job-exclusive", 0, false, false),
            ("nodes=99:ppn=2:gpus=1", "free", 4, true, false),
            ("nodes=99:ppn=2+99:ppn=1,mem=8gb", "free", 0, true, false),
        ] {
            let listing = ServerNode {
                name: "n2".into(),
                jobs: vec![(id.clone(), "0-1".parse().unwrap())],
                state: state.into(),
                gpus,
                ..ServerNode::default()
            };
            let mut part = listing.part_of(&id, resources).unwrap().unwrap();
            take_share_of_memory(&mut part, None);
            let told = tells_all(&listing, &part, || has_everything);
            assert_eq!(told, is_enough, "{resources} on a node that is {state}");
        }
    }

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
