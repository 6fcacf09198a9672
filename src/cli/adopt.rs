//! `cpusetctl adopt`, for `pam_exec`. Its parent is the sshd of one connection.

use anyhow::{Context, Result};

use super::{Call, Outcome, output};
use crate::{
    node::{Node, Resident},
    pbs::{Answer, JobId},
    problem::Blame,
    sys::{files, privilege, syslog},
    text,
    ticket::Ticket,
};

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 for a user other than root who has no job on this node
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
    match adopt(call, name, stage == "open_session", args.refuse_without_job) {
        Ok(false) if args.refuse_without_job => {
            syslog::info(&format!("login of {name}: refused, with no job on this node"));
            output::print("You have no job on this node.\n")?;
            return Ok(Outcome::Findings);
        }
        Ok(_) => {}
        // A fault of ours is no reason to keep a user from a job.
        Err(error) => {
            syslog::error(&format!("login of {name}: let in unconfined: {}", text::message(&error)))
        }
    }
    Ok(Outcome::Fine)
}

/// Whether the user has business here.
fn adopt(call: &Call, name: &str, moves: bool, refuses: bool) -> Result<bool> {
    privilege::require_root("adopt")?;
    let node = Node::open(call.settings()?);
    let uid = node.uid_of(name)?;
    let owner = |resident: &Resident| Ticket::read(resident.id.as_str())?.uid;
    let jobs: Vec<_> =
        node.residents()?.into_iter().filter(|resident| uid != 0 && owner(resident) == Some(uid)).collect();
    // A launcher logs in just after its job has started, so the newest job is most likely its own.
    let rank = |job: &&Resident| job.record.as_ref().map(|record| (!record.suspended, record.created));
    if let Some((job, cpuset)) =
        jobs.iter().max_by_key(rank).filter(|_| moves).and_then(|job| Some((job, job.cpuset.as_ref()?)))
    {
        let sshd = nix::unistd::getppid().as_raw();
        anyhow::ensure!(sshd > 1, "the login has ended");
        cpuset.attach(sshd).with_context(|| format!("job {}", job.id))?;
        syslog::info(&format!("job {}: adopted a login of {name}", job.id));
    }
    Ok(uid == 0 || !jobs.is_empty() || refuses && node.mom.is_openpbs() && has_unplaced_job(&node, name)?)
}

/// One that is observed, or began before `setup`. The mom's files alone don't tell: some outlive their job.
fn has_unplaced_job(node: &Node, name: &str) -> Result<bool> {
    let (placed, files) = (node.resident_ids()?, files::names(&node.mom.jobs_directory())?);
    let ids: Vec<JobId> = files.iter().filter_map(|file| file.strip_suffix(".JB")?.parse().ok()).collect();
    let unplaced: Vec<_> = ids.iter().filter(|id| !placed.contains(id)).collect();
    Ok(node.server().answers(&unplaced)?.values().any(|answer| match answer {
        Answer::Found(job) => job.is_on_nodes() && job.user == name,
        Answer::Refused => true,
        Answer::Unknown => false,
    }))
}
