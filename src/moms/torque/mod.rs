//! Torque's pbs_mom. The mom runs `prologue.rs` before a job and `epilogue.rs` after it, and starts
//! each of the job's tasks through our starter, `hooks/starter.rs`.

pub mod allocation;
pub mod epilogue;
mod job_files;
pub mod own_cgroups;
pub mod prologue;
pub mod publish;
pub mod restrictions;
mod sisters;
pub mod status;
pub mod wiring;

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{cgroup::Controller, sys::Deadline};
use cpusetctl_node::{
    Grant, LocalJob, Mom, MomBehaviour, Node, ServerView, memory::kills::Killed, store::Record,
};
use cpusetctl_pbs::{Clients, Flavor, Host, Job, JobId, MomHome, Server};
use cpusetctl_place::{Mode, Policy};
use cpusetctl_settings::Settings;

use self::allocation::{Allocation, Source};
use crate::{PbsMom, PbsNode, kill_advice};

/// The homes to look in: Torque's own default, and the home of Fedora's and EPEL's packages.
pub const USUAL_HOMES: [&str; 2] = ["/var/spool/torque", "/var/lib/torque"];

pub struct Torque<'a> {
    pub home: MomHome,
    pub settings: &'a Settings,
}

/// Finds the home of the mom that has called a hook. The path of the job's `script` shows the home.
/// Torque passes no script before 5.1.3 or in 6.0.0, and then we look for the wired mom that this
/// process descends from.
pub fn calling_home(script: Option<&Path>) -> Option<MomHome> {
    script
        .and_then(home_of_script)
        .or_else(|| wiring::wired_moms().find(|mom| mom.calling_child().is_some()))
}

/// A job's script is `HOME/mom_priv/jobs/NAME.SC`.
fn home_of_script(script: &Path) -> Option<MomHome> {
    let jobs = script
        .parent()
        .filter(|jobs| jobs.is_absolute() && jobs.ends_with("mom_priv/jobs"))?;
    Some(MomHome::at(jobs.ancestors().nth(2)?.to_owned()))
}

impl Mom for Torque<'_> {
    fn home(&self) -> &MomHome {
        &self.home
    }

    fn behaviour(&self) -> MomBehaviour {
        MomBehaviour {
            grants_slots: true,
            reports_suspension: false,
            may_make_cgroups: true,
            republishes: false,
        }
    }

    fn policy(&self) -> Policy {
        self.settings.policy()
    }

    fn other_manager(&self, controller: Controller) -> Option<String> {
        // Devices are never left to Torque. Only some builds of Torque hide GPUs, and our device
        // rule works alongside theirs in the same cgroup.
        (controller != Controller::Devices && own_cgroups::include(&self.home, controller))
            .then(|| "Torque's own cgroups".to_owned())
    }

    fn broken_wiring(&self) -> Option<&'static str> {
        wiring::broken_wiring(&self.home, self.settings.mode != Mode::Observe)
    }

    fn server_view(&self, deadline: Deadline) -> Box<dyn ServerView> {
        Box::new(self.server(deadline))
    }

    fn explain_kill(&self, job: &Killed) -> String {
        kill_advice::explain(job)
    }
}

impl PbsMom for Torque<'_> {
    fn settings(&self) -> &Settings {
        self.settings
    }

    fn server(&self, deadline: Deadline) -> Server {
        let clients = Clients::find(self.settings.pbs_bin.as_deref(), &self.home, Flavor::Torque);
        Server::new(clients, self.settings.client_timeout, deadline)
    }

    fn grant(&self, node: &PbsNode, job: &Job, host: &Host, _: Deadline) -> Result<Grant> {
        Ok(allocation::grant(job, host, node))
    }

    fn job(&self, id: &JobId) -> Option<Job> {
        job_files::find(&self.home, id)
    }

    fn publish(&self, job: &Job, record: &Record, deadline: Deadline) -> Result<()> {
        let allocation = Allocation {
            job: job.clone(),
            source: Source::Qstat,
        };
        publish::publish(&self.server(deadline), &allocation, record)
    }

    /// There are none, because Torque makes its own cpusets inside our parent cpuset.
    fn foreign_jobs(&self, _: &Node) -> Result<Vec<LocalJob>> {
        Ok(Vec::new())
    }

    fn is_wired(&self) -> bool {
        wiring::is_wired(&self.home)
    }

    fn jobs_needing_tickets(&self) -> Result<Vec<Job>> {
        job_files::all(&self.home)
    }

    /// There is no such job, because every job gets a record from its prologue or from `setup`.
    fn has_untracked_job(&self, _: &Node, _: &str, _: Deadline) -> Result<bool> {
        Ok(false)
    }
}
