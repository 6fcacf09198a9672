//! Finds out whether the server offers more memory or GPUs than this node has. The scheduler then
//! sends jobs that can't start here, and would go on doing so until they are held. That is the
//! node's fault and not the jobs'.

use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    text::size,
};

use super::Health;
use crate::{Grant, GrantedGpus, NodeListing, memory::limit};

/// Follows a `qmgr` command that corrects an OpenPBS node's size.
pub const OR_BY_ITSELF: &str =
    "# with node_resources, the node does this itself within two minutes";

/// A resource of which the server offers more than the node has for jobs.
struct Excess {
    resource: &'static str,
    offered: String,
    there: String,
}

impl Health<'_> {
    /// Takes the `error` of a start that was refused as the job's own fault. If the job has only
    /// asked for what the server offers, this returns the node's fault in its place.
    pub fn blame_the_offer(&self, error: anyhow::Error, grant: &Grant) -> anyhow::Error {
        let host = &self.node.host;
        let excess = || {
            let listing = self.server().ask_about_node(host).ok()?;
            let memory = grant.share.as_ref().map_or(0, |share| share.mem);
            let has_gpus = matches!(grant.gpus, GrantedGpus::Count(1..));
            self.excess_memory(&listing, memory)
                .or_else(|| self.excess_gpus(&listing).filter(|_| has_gpus))
        };
        let is_blamed_on_job = NodeFault::of(&error) == Some(NodeFault::NotThisNode);
        let Some(excess) = is_blamed_on_job.then(excess).flatten() else {
            return error;
        };
        let Excess {
            resource, there, ..
        } = &excess;
        NodeFault::Offer.mark(ErrorKind::Node.error(
            excess.in_words(),
            format!(
                "qmgr -c 'set node {host} resources_available.{resource} = {there}' {OR_BY_ITSELF}"
            ),
        ))
    }

    pub(super) fn retry_offer(&self) -> Option<String> {
        let listing = self.server().ask_about_node(&self.node.host).ok()?;
        let excess = self.excess_memory(&listing, listing.memory.unwrap_or(0));
        Some(excess.or_else(|| self.excess_gpus(&listing))?.in_words())
    }

    /// The excess, if a job that asks for `wanted` bytes fits the offer but not the node.
    fn excess_memory(&self, listing: &NodeListing, wanted: u64) -> Option<Excess> {
        let (rules, offered) = (self.node.settings.memory(), listing.memory?);
        let there = limit::for_all_jobs(&self.node.store.machine().ok()?, rules).ok()?;
        (rules.limits && there < wanted && wanted <= offered).then(|| Excess {
            resource: "mem",
            offered: size(offered),
            there: format!("{}mb", there >> 20),
        })
    }

    fn excess_gpus(&self, listing: &NodeListing) -> Option<Excess> {
        let inventory = self.node.settings.hide_gpus.then(|| self.node.gpus());
        let there = inventory?.ok()?.usable().len();
        (there < listing.gpus).then(|| Excess {
            resource: "ngpus",
            offered: listing.gpus.to_string(),
            there: there.to_string(),
        })
    }
}

impl Excess {
    fn in_words(&self) -> String {
        let Self {
            resource,
            offered,
            there,
        } = self;
        format!("the server offers {resource}={offered} but this node has only {there} for jobs")
    }
}
