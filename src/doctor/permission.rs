//! Checks that Torque's server lets this node's root read jobs and publish layouts.

use anyhow::Result;
use cpusetctl_linux::{sys::Deadline, text};
use cpusetctl_moms::PbsNode;
use cpusetctl_pbs::{
    Server, ServerNode,
    access::{self, Access},
};

use crate::doctor::{Verdict, advice, fine, skipped};

pub fn check(node: &PbsNode, here: &ServerNode, deadline: Deadline) -> Result<Verdict> {
    let server = node.mom.server(deadline);
    let attributes = match server.attributes() {
        Ok(attributes) => attributes,
        Err(error) => return skipped(text::cause(&error)),
    };
    match Access::of(&attributes, &here.name)? {
        Access::Operator => fine("root may read jobs and publish layouts"),
        _ if node.settings.publishes() => Err(access::not_an_operator(&here.name)),
        _ if node.settings.publishes_once_confining() => advice(
            "once the mode is no longer observe, these settings need root to publish layouts",
            access::operator_command(&here.name),
        ),
        _ if others_publish(&server) => advice(
            "other nodes publish layouts, so a job that starts here and includes one of them is requeued",
            access::operator_command(&here.name),
        ),
        Access::Reader => fine("root may read jobs, and nothing is published"),
        Access::Neither if node.settings.hide_gpus && here.gpus > 0 => advice(
            "root may not read jobs, so a job with GPUs that starts on another host is refused here",
            access::SHOW_ALL_JOBS,
        ),
        Access::Neither if node.settings.limit_memory => advice(
            "root may not read jobs, so it can't see -L, nor always work out this node's share of a job's memory",
            access::SHOW_ALL_JOBS,
        ),
        Access::Neither => advice(
            "root may not read jobs. Starts manage with pbsnodes, but reconcile can't tell that a job is over until the server forgets it",
            format!(
                "{}, or else {}",
                access::SHOW_ALL_JOBS,
                access::operator_command(&here.name)
            ),
        ),
    }
}

/// Whether any node publishes layouts, as far as the nodes' reports on their running jobs show.
fn others_publish(server: &Server) -> bool {
    let nodes = server.nodes().unwrap_or_default();
    let reports = nodes
        .iter()
        .filter_map(|other| other.status.report.as_ref()?.as_ref().ok());
    reports
        .flat_map(|report| &report.jobs)
        .any(|job| job.flags.published)
}
