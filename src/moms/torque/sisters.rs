//! Learns which CPUs a job has on its other hosts. Each node tells that in its report.
//!
//! A few sisters are asked with `momctl`. Many can't be, because this node would run out of ports
//! (see `pbs/momctl.rs`). So the reports of a wide job are read from the server, to which each mom
//! sends its own. `momctl` then asks only the sisters that are late.

use std::{collections::HashMap, thread, time::Duration};

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sys::{background::Background, syslog},
    text,
};
use cpusetctl_pbs::{
    Job, JobId, Server, ServerNode,
    comment::Entry,
    momctl::{Address, MOST_ASKED},
    report::{Report, Reported},
};

/// How long a start waits for its sisters while nothing says that the job needs a layout.
pub const PATIENCE: Duration = Duration::from_millis(1800);

/// Returns the job's cpuset on each of `sisters` that confines the job, by host. A sister in observe
/// mode, or without `setup`, doesn't. `job` is the job as the server shows it.
pub fn cpusets<'a>(
    server: &Server,
    job: &Job,
    sisters: Vec<Address<'a>>,
) -> Result<HashMap<&'a str, Entry>> {
    let mut search = Search {
        job,
        open: sisters,
        found: HashMap::new(),
    };
    if search.open.len() > MOST_ASKED {
        // If too many are still late after this wait, `momctl` is the only way left.
        let _ = server.retry(|| search.read_from_server(server));
    } else if search.open.iter().any(|(_, port)| port.is_none()) {
        search.take_ports(&by_name(&server.retry(|| server.nodes())?));
    }
    server.retry(|| search.ask(server))?;
    Ok(search.found)
}

/// Whether one of `sisters` says that the job needs a layout. A sister that doesn't answer in time
/// counts as one that needs none.
pub fn any_needs_layout(server: &Server, id: &JobId, sisters: &[Address]) -> bool {
    let asked = &sisters[..sisters.len().min(MOST_ASKED)];
    let answers = server.within(PATIENCE).reports_of(asked);
    if let Some(error) = answers.iter().find_map(|answer| answer.as_ref().err()) {
        syslog::warning(&format!(
            "job {id}: taken to run on its exec_host numbers: {}",
            text::message(error)
        ));
    }
    (answers.iter().flatten().flatten())
        .any(|report| listed(report, id).is_some_and(|job| job.flags.published))
}

/// Has this node's mom send its report to the server soon, and not only within the usual 45 s. A
/// sister of a wide job calls this. The mom can't answer while it waits for the prologue, so a child
/// process asks it afterwards.
pub fn hasten_own_report(server: &Server, host: &str) {
    let _ = Background::start(None, || {
        // The first node accepts only a report from a later second than the job's start.
        thread::sleep(Duration::from_secs(1));
        if let Ok(node) = server.node(host) {
            let _ = server.momctl(&node.name, node.port, &["-C"]);
        }
    });
}

struct Search<'a, 'j> {
    job: &'j Job,
    /// The sisters that haven't told yet.
    open: Vec<Address<'a>>,
    found: HashMap<&'a str, Entry>,
}

impl Search<'_, '_> {
    /// Takes what the server has. Fails if too many reports are still to come.
    fn read_from_server(&mut self, server: &Server) -> Result<()> {
        let nodes = server.nodes()?;
        let nodes = by_name(&nodes);
        self.take_ports(&nodes);
        let mut late = 0;
        self.open.retain(|&(host, _)| {
            let Some(node) = nodes.get(host) else {
                return true;
            };
            let told = report_on_this_run(node, self.job)
                .and_then(|report| cpuset_in(report, &self.job.id, host).ok());
            let Some(entry) = told else {
                // A node without a readable report is not worth waiting for.
                late += usize::from(matches!(node.status.report, Some(Ok(_))));
                return true;
            };
            self.found.extend(entry.map(|entry| (host, entry)));
            false
        });
        match late > MOST_ASKED {
            true => Err(ErrorKind::Transient.error("its sisters haven't reported", "wait")),
            false => Ok(()),
        }
    }

    /// The mom's job file has the ports of a job's moms, but `qstat` doesn't show them.
    fn take_ports(&mut self, nodes: &HashMap<&str, &ServerNode>) {
        for (host, port) in &mut self.open {
            *port = port.or_else(|| nodes.get(host)?.port);
        }
    }

    /// Asks the sisters that are open. Fails if one of them stays open.
    fn ask(&mut self, server: &Server) -> Result<()> {
        let mut result = Ok(());
        let answers = server.reports_of(&self.open);
        for ((host, port), answer) in std::mem::take(&mut self.open).into_iter().zip(answers) {
            let told = answer.and_then(|report| {
                report.map_or(Ok(None), |report| cpuset_in(&report, &self.job.id, host))
            });
            match told {
                Ok(entry) => self.found.extend(entry.map(|entry| (host, entry))),
                Err(error) => {
                    self.open.push((host, port));
                    result = result.and(Err(error));
                }
            }
        }
        result
    }
}

fn by_name(nodes: &[ServerNode]) -> HashMap<&str, &ServerNode> {
    (nodes.iter().map(|node| (node.name.as_str(), node))).collect()
}

/// The node's report on the server, if it was made after the node's prologue for this run of the
/// job. An older report can show the CPUs of an earlier run.
///
/// A mom lists a job among its own only after its prologue. Both times are by the server's clock.
fn report_on_this_run<'a>(node: &'a ServerNode, job: &Job) -> Option<&'a Report> {
    let status = &node.status;
    let is_of_this_run = status.time? > job.start_time? && status.jobs.contains(&job.id);
    (status.report.as_ref()?.as_ref().ok()).filter(|_| is_of_this_run)
}

fn listed<'a>(report: &'a Report, id: &JobId) -> Option<&'a Reported> {
    report.jobs.iter().find(|job| job.id == *id)
}

/// The job's cpuset in a sister's report, or `None` if the sister doesn't confine the job.
fn cpuset_in(report: &Report, id: &JobId, host: &str) -> Result<Option<Entry>> {
    match listed(report, id) {
        Some(job) if !job.cpus.is_empty() && !job.flags.stuck => Ok(Some(Entry {
            host: host.to_owned(),
            cpus: job.cpus.clone(),
            mems: Some(job.mems.clone()),
        })),
        // The sister's prologue has passed. In observe mode a prologue can pass without leaving a
        // record.
        None => Ok(None),
        Some(job) if job.flags.unconfined => Ok(None),
        Some(_) => Err(NodeFault::NotThisNode.mark(ErrorKind::Transient.error(
            format!("it has no cpuset on {host}"),
            format!("run cpusetctl doctor on {host}"),
        ))),
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::{Flavor, test_job};

    use super::*;

    #[test]
    fn only_a_report_from_after_the_sisters_prologue_of_this_run_counts() {
        let job = test_job(&[("start_time", "100")]);
        for (time, moms_jobs, counts) in [
            (101, job.id.as_str(), true),
            (100, job.id.as_str(), false),
            (101, "", false),
        ] {
            let status = format!("rectime={time},jobs={moms_jobs},gres=cpusets:v1;7;0-3;end");
            let attributes = [("name", "n"), ("status", &status)].into_iter().collect();
            let node = ServerNode::from_attributes(attributes, Flavor::Torque).unwrap();
            let report = report_on_this_run(&node, &job);
            assert_eq!(report.is_some(), counts, "{status}");
        }
    }
}
