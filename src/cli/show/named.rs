//! Finds the jobs that are named on `show`'s command line, first on this node and then at the
//! server.

use anyhow::Result;
use cpusetctl_linux::problem::{ErrorKind, NodeFault, Subject};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::{Answer, ArrayId, Job, JobId, Server, ServerNode};

#[derive(Default)]
pub struct Named {
    pub here: Vec<LocalJob>,
    pub elsewhere: Vec<Job>,
    /// The error for the first job that couldn't be found.
    pub failure: Option<anyhow::Error>,
    missing: Vec<String>,
}

impl Named {
    pub fn find(node: &PbsNode, server: &Server, ids: &[JobId]) -> Result<Self> {
        let mut named = Self::default();
        for id in ids {
            named.add(node, server, id)?;
        }
        for job in node.mom.foreign_jobs(node)? {
            let is_it = |described: &mut Job| described.id == job.id && described.is_on_nodes();
            if named.elsewhere.extract_if(.., is_it).count() > 0 {
                named.here.push(job);
            }
        }
        named.here.sort_by_cached_key(|job| job.id.sort_key());
        named.here.dedup_by(|one, other| one.id == other.id);
        named.elsewhere.sort_by_cached_key(|job| job.id.sort_key());
        named.elsewhere.dedup_by(|one, other| one.id == other.id);
        let context = format!("job {}", named.missing.join(", "));
        named.failure = named.failure.map(|error| error.context(context));
        Ok(named)
    }

    fn add(&mut self, node: &PbsNode, server: &Server, id: &JobId) -> Result<()> {
        if let Some(job) = node.find(id)? {
            self.here.push(job);
            return Ok(());
        }
        let mut members = node.ids()?;
        members.retain(|member| id.includes(member));
        for member in &members {
            self.here.push(node.get(member)?);
        }
        match ask(server, id) {
            Ok(described) => {
                let is_elsewhere = |job: &Job| !members.iter().any(|here| here.matches(&job.id));
                self.elsewhere
                    .extend(described.into_iter().filter(is_elsewhere));
            }
            Err(_) if !members.is_empty() => {}
            Err(error) => {
                self.missing.push(id.to_string());
                self.failure.get_or_insert(error);
            }
        }
        Ok(())
    }
}

fn ask(server: &Server, id: &JobId) -> Result<Vec<Job>> {
    let unknown = |cause, cure| Subject::NoSuchJob.mark(ErrorKind::Input.error(cause, cure));
    if !server.is_installed() {
        return Err(unknown(
            "it is not on this node, and there is no qstat here to ask about others",
            "run this on one of its hosts, or set pbs_bin",
        ));
    }
    match server.jobs_named(id)? {
        Answer::Found(jobs) => Ok(jobs),
        Answer::Unknown => Err(unknown(
            "it is not on this node, and the server knows no such job, or has forgotten it",
            "check the id with qstat; for a job that has ended, see cpusetctl history --job",
        )),
        Answer::Refused => as_nodes_list_it(server, id),
    }
}

/// Pieces a job together from `pbsnodes`. By default, Torque's `qstat` shows users only their own
/// jobs, but anyone can list the nodes.
fn as_nodes_list_it(server: &Server, id: &JobId) -> Result<Vec<Job>> {
    let mut parts = Vec::new();
    let nodes = server.nodes()?;
    for node in &nodes {
        for (listed, _) in node.jobs.iter().filter(|(listed, _)| id.includes(listed)) {
            parts.extend(node.part_of(listed, "")?);
        }
    }
    parts.sort_by(|one, other| one.id.cmp(&other.id));
    parts.dedup_by(|part, job| {
        if part.id == job.id {
            job.exec_host.0.append(&mut part.exec_host.0);
        }
        part.id == job.id
    });
    if parts.is_empty() {
        // A node doesn't list a suspended job, but its report has the job's cpuset.
        let has_cpuset = |node: &&ServerNode| {
            let mut jobs = node.status.report.iter().flatten().flat_map(|it| &it.jobs);
            jobs.any(|job| id.includes(&job.id) && !job.flags.not_ready)
        };
        let state = match nodes.iter().find(has_cpuset) {
            Some(node) => format!("it is suspended on {}, or has just left it", node.name),
            None => "no node has it running".to_owned(),
        };
        return Err(NodeFault::Permission.mark(ErrorKind::Node.error(
            format!("{state}, and the server tells only its owner more"),
            "ask as its owner or as an operator",
        )));
    }
    Ok(parts)
}
