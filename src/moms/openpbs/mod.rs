//! OpenPBS's pbs_mom. At each event the mom calls our Python hook, `hooks/openpbs/hook.py`. That
//! hook decides nothing: it runs `cpusetctl hook`, and `hook/` answers.
//!
//! The stock hook is `pbs_cgroups`, which comes with OpenPBS and which we replace.

pub mod accounting;
pub mod ended;
mod events;
pub mod gpu_figures;
pub mod grant;
pub mod hook;
mod ncpus;
pub mod restart;
pub mod service;
pub mod sites_epilogue;
mod size;
pub mod stock_hook;
pub mod stock_hosts;
pub mod stock_jobs;
pub mod vnodes;

use std::path::PathBuf;

use anyhow::{Context, Result};
use cpusetctl_linux::{
    cgroup::Controller,
    sys::{Deadline, files},
};
use cpusetctl_node::{
    Grant, LocalJob, Mom, MomBehaviour, Node, ServerView, memory::kills::Killed, store::Record,
};
use cpusetctl_pbs::{Answer, Clients, Flavor, Host, Job, JobId, MomHome, Server, conf};
use cpusetctl_place::{Mode, Policy};
use cpusetctl_settings::Settings;

use crate::{PbsMom, PbsNode, kill_advice};

/// The name of our hook on the server.
pub const HOOK: &str = "cpusetctl";

pub struct OpenPbs<'a> {
    pub home: MomHome,
    pub settings: &'a Settings,
}

/// The mom's home, as `pbs.conf` names it.
pub fn named_home() -> Option<PathBuf> {
    conf::path("PBS_MOM_HOME").or_else(|| conf::path("PBS_HOME"))
}

pub fn usual_home() -> PathBuf {
    named_home().unwrap_or_else(|| "/var/spool/pbs".into())
}

/// Whether `home` belongs to an OpenPBS mom or server.
pub fn recognizes(home: &MomHome) -> bool {
    home.path.join("pbs_version").exists()
        || home.private().join("hooks/tmp").exists()
        || named_home().as_ref() == Some(&home.path)
}

impl Mom for OpenPbs<'_> {
    fn home(&self) -> &MomHome {
        &self.home
    }

    fn behaviour(&self) -> MomBehaviour {
        MomBehaviour {
            grants_slots: false,
            reports_suspension: true,
            may_make_cgroups: false,
            republishes: true,
        }
    }

    /// OpenPBS has no core numbers, so we always choose the CPUs, and always publish them.
    fn policy(&self) -> Policy {
        Policy {
            mode: Mode::Align,
            may_deviate: true,
            ..self.settings.policy()
        }
    }

    fn other_manager(&self, controller: Controller) -> Option<String> {
        let name = stock_hook::manager_here(&self.home, controller.name()).ok()??;
        Some(format!("the hook {name}"))
    }

    /// A mom whose hook is missing or disabled still starts jobs. Only the jobs of another hook can
    /// keep ours from starting any.
    fn broken_wiring(&self) -> Option<&'static str> {
        let is_blocked = self.settings.mode != Mode::Observe
            && stock_jobs::check_understood(self.settings).is_err();
        is_blocked.then_some("jobs run in cgroups that cpusetctl does not understand")
    }

    fn server_view(&self, deadline: Deadline) -> Box<dyn ServerView> {
        Box::new(self.server(deadline))
    }

    fn explain_kill(&self, job: &Killed) -> String {
        kill_advice::explain(job)
    }
}

impl PbsMom for OpenPbs<'_> {
    fn settings(&self) -> &Settings {
        self.settings
    }

    fn server(&self, deadline: Deadline) -> Server {
        let clients = Clients::find(
            self.settings.pbs_bin.as_deref(),
            &self.home,
            Flavor::OpenPbs,
        );
        Server::new(clients, self.settings.client_timeout, deadline)
    }

    fn grant(&self, node: &PbsNode, job: &Job, host: &Host, deadline: Deadline) -> Result<Grant> {
        let vnodes = job
            .vnodes
            .as_ref()
            .context("the server shows no exec_vnode for it")?;
        grant::learn_about_vnodes(node, vnodes, &host.name, deadline)?;
        grant::grant(node, vnodes, &host.name)
    }

    /// OpenPBS's job files are binary, so we can't read them.
    fn job(&self, _: &JobId) -> Option<Job> {
        None
    }

    /// There is nothing to do here. Only a hook can set a job's resources, and the next periodic
    /// event sets them.
    fn publish(&self, _: &Job, _: &Record, _: Deadline) -> Result<()> {
        Ok(())
    }

    fn foreign_jobs(&self, node: &Node) -> Result<Vec<LocalJob>> {
        let (mut jobs, ours) = (stock_jobs::not_taken_over(node)?, node.ids()?);
        jobs.retain(|job| !ours.contains(&job.id));
        Ok(jobs)
    }

    fn why_no_job_comes(&self, node: &PbsNode, deadline: Deadline) -> Option<&'static str> {
        vnodes::why_none_takes_a_job(node, deadline)
    }

    fn is_wired(&self) -> bool {
        self.home
            .private()
            .join(format!("hooks/{HOOK}.HK"))
            .exists()
    }

    /// No job needs a ticket, because the hook lets the tasks of an unknown job pass.
    fn jobs_needing_tickets(&self) -> Result<Vec<Job>> {
        Ok(Vec::new())
    }

    /// A job is untracked if it runs in observe mode, or began before `setup`. The mom's files give
    /// the candidates. The server has to confirm them, because some files outlive their job.
    fn has_untracked_job(&self, node: &Node, user: &str, deadline: Deadline) -> Result<bool> {
        let (known, names) = (node.ids()?, files::names(&self.home.jobs_directory())?);
        let ids: Vec<JobId> = names
            .iter()
            .filter_map(|name| name.strip_suffix(".JB")?.parse().ok())
            .collect();
        let untracked: Vec<_> = ids.iter().filter(|id| !known.contains(id)).collect();
        let answers = self.server(deadline).answers(&untracked)?;
        Ok(answers.values().any(|answer| match answer {
            Answer::Found(job) => job.is_running() && job.user == user,
            Answer::Refused => true,
            Answer::Unknown => false,
        }))
    }
}
