//! `cpusetctl adopt`, for `pam_exec`. Its parent is the sshd of one connection.

use anyhow::{Context, Result};

use super::{Call, Outcome, output};
use crate::{
    node::{
        self, Node,
        login::{self, OwnJob},
    },
    pbs::{Answer, JobId},
    problem::Blame,
    sys::{files, privilege, syslog},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 for a user other than root who has no running job on this node
    #[arg(long)]
    refuse_without_job: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let Some(name) = &call.inherited.pam_user else {
        return Err(Blame::Input.error(
            "adopt is for pam_exec, and PAM_USER is not set",
            "see man cpusetctl-adopt; by hand, use cpusetctl attach",
        ));
    };
    let stage = call.inherited.pam_type.as_deref().unwrap_or("open_session");
    // Nothing is read or run for root, so nothing can lock root out.
    if name == "root" || !matches!(stage, "account" | "open_session") {
        return Ok(Outcome::Fine);
    }
    if stage == "account" && !args.refuse_without_job {
        return Ok(Outcome::Fine);
    }
    match adopt(call, name, stage == "open_session", args.refuse_without_job) {
        Ok(false) if args.refuse_without_job => {
            syslog::info(&format!(
                "login of {name}: refused, with no running job on this node"
            ));
            output::print("You have no job on this node, or only suspended ones.\n")?;
            return Ok(Outcome::Findings);
        }
        Ok(_) => {}
        // A fault of ours is no reason to keep a user from a job.
        Err(error) => syslog::error(&format!(
            "login of {name}: let in unconfined: {}",
            text::message(&error)
        )),
    }
    Ok(Outcome::Fine)
}

/// Whether the user has business here.
fn adopt(call: &Call, name: &str, moves: bool, refuses: bool) -> Result<bool> {
    privilege::require_root("adopt")?;
    let node = Node::open(call.settings()?);
    let uid = node.uid_of(name)?;
    if uid == 0 {
        return Ok(true);
    }
    let node = node.within(login::TIME_LIMIT);
    let jobs = login::jobs_of(&node, uid)?;
    if moves && !jobs.is_empty() {
        place_login(&node, name, &jobs, call.inherited.pam_rhost.as_deref())?;
    }
    let has_running_job = jobs.iter().any(|job| !job.is_suspended);
    Ok(has_running_job || refuses && node.mom.is_openpbs() && has_unplaced_job(&node, name)?)
}

fn place_login(node: &Node, name: &str, jobs: &[OwnJob], from: Option<&str>) -> Result<()> {
    let candidates = login::candidates(node, jobs, from);
    let sshd = nix::unistd::getppid().as_raw();
    anyhow::ensure!(sshd > 1, "the login has ended");
    // A launcher logs in just after its job has started, so the newest job is most likely its own.
    let Some((job, others)) = candidates.split_first() else {
        let cpus = login::keep_off_lent_cpus(node, jobs, sshd)?;
        let place = if cpus.is_empty() {
            "other jobs have every CPU".to_owned()
        } else {
            format!("it gets cpus {cpus}")
        };
        syslog::info(&format!(
            "login of {name}: not adopted, since the user's jobs are suspended; {place}"
        ));
        return Ok(());
    };
    let Some(cpuset) = &job.cpuset else {
        return Ok(());
    };
    node::enter(&job.id, cpuset, sshd).with_context(|| format!("job {}", job.id))?;
    let others: Vec<_> = others.iter().map(|other| other.id.as_str()).collect();
    let doubt = match others.is_empty() {
        true => String::new(),
        false => format!(
            ", which could also belong to {}; cpusetctl enter names the job",
            others.join(" ")
        ),
    };
    syslog::info(&format!("job {}: adopted a login of {name}{doubt}", job.id));
    Ok(())
}

/// One that is observed, or began before `setup`. The mom's files alone don't tell: some outlive their job.
fn has_unplaced_job(node: &Node, name: &str) -> Result<bool> {
    let (placed, files) = (
        node.resident_ids()?,
        files::names(&node.mom.jobs_directory())?,
    );
    let ids: Vec<JobId> = files
        .iter()
        .filter_map(|file| file.strip_suffix(".JB")?.parse().ok())
        .collect();
    let unplaced: Vec<_> = ids.iter().filter(|id| !placed.contains(id)).collect();
    Ok(node
        .server()
        .answers(&unplaced)?
        .values()
        .any(|answer| match answer {
            Answer::Found(job) => job.is_running() && job.user == name,
            Answer::Refused => true,
            Answer::Unknown => false,
        }))
}
