//! Translates the server's answers into the few types that `cpusetctl-node` knows.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_node::{JobOnServer, JobState, NodeListing, Part, ServerView, Whereabouts};

use crate::{Answer, Host, Job, JobId, Server, access::Access};

impl Job {
    /// The job as the node called `host` sees it.
    pub fn seen_from(&self, host: &str) -> JobOnServer {
        let whereabouts = match self.exec_host.host(host) {
            Ok(host) => Whereabouts::Here(self.part_on(host)),
            Err(_) if self.exec_host.0.is_empty() => Whereabouts::Unstated,
            Err(_) => Whereabouts::Elsewhere,
        };
        JobOnServer {
            state: self.state,
            whereabouts,
        }
    }

    /// What the job has on one of its hosts.
    pub fn part_on(&self, host: &Host) -> Part {
        // Only OpenPBS has jobs without CPUs. Such a job may use all CPUs of the host.
        let has_no_cpus = self.vnodes.is_some() && host.count == 0;
        Part {
            slots: host.slots.clone(),
            run_count: self.vnodes.as_ref().map(|vnodes| vnodes.run_count),
            exclusive: self.exclusive || has_no_cpus,
            holds_no_cpus: has_no_cpus && !self.exclusive,
            has_lent_its_cpus: self.vnodes.is_some() && self.state == JobState::Suspended,
            memory: self.memory_on(host),
        }
    }
}

impl ServerView for Server {
    fn has_clients(&self) -> bool {
        self.is_installed()
    }

    fn client_paths(&self) -> Vec<PathBuf> {
        let names = ["qstat", "pbsnodes", "qalter", "momctl"].into_iter();
        names.filter_map(|name| self.client_path(name)).collect()
    }

    fn ask_about_job(&self, id: &JobId, host: &str) -> Result<Answer<JobOnServer>> {
        Ok(self.job(id)?.map(|job| job.seen_from(host)))
    }

    fn ask_about_node(&self, host: &str) -> Result<NodeListing> {
        let listing = self.node(host)?;
        Ok(NodeListing {
            slot_count: listing.np,
            memory: listing.memory,
            gpus: listing.gpus,
            jobs: listing.jobs.into_iter().map(|(id, _)| id).collect(),
        })
    }

    fn may_publish(&self, host: &str) -> Result<bool> {
        let name = self.node(host)?.name;
        Ok(Access::of(&self.attributes()?, &name)? == Access::Operator)
    }
}

#[cfg(test)]
mod tests {

    use crate::test_job;

    #[test]
    fn a_node_learns_a_jobs_state_and_whether_it_is_among_its_hosts() {
        for (letter, exec_host, expected) in [
            ("H", "", "Held Unstated"),
            ("R", "n2/0+n1/0", "Running Here"),
            ("U", "n2/0", "Suspended Elsewhere"),
            ("E", "n1/0", "Exiting Here"),
            ("C", "n1/0", "Finished Here"),
            ("T", "n1/0", "InTransit Here"),
            ("Z", "n1/0", "Other Here"),
        ] {
            let seen = test_job(&[("job_state", letter), ("exec_host", exec_host)]).seen_from("n1");
            let found = format!("{:?} {:?}", seen.state, seen.whereabouts);
            assert!(found.starts_with(expected), "{found}");
        }
    }
}
