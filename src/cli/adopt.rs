//! `cpusetctl adopt`, which `pam_exec` runs at each ssh login. Our parent process is the sshd that
//! serves that one connection.

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{Deadline, privilege, process::Identity, syslog},
    text,
};
use cpusetctl_moms::PbsNode;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::adopt::{self, Login};

#[derive(clap::Args)]
#[command(
    after_long_help = "In /etc/pam.d/sshd, after any line with pam_systemd: session optional pam_exec.so quiet /usr/bin/cpusetctl adopt"
)]
pub struct Args {
    /// Exit with 1 for a user other than root who has no running job on this node
    #[arg(long)]
    refuse_without_job: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let Some(name) = &call.inherited.pam_user else {
        return Err(ErrorKind::Input.error(
            "adopt is for pam_exec, and PAM_USER is not set",
            "see man cpusetctl-adopt; by hand, use cpusetctl attach",
        ));
    };
    let stage = call.inherited.pam_type.as_deref().unwrap_or("open_session");
    // For root we read nothing and run nothing, so that no fault of ours can lock root out.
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
        // A fault of ours must not keep users away from their jobs.
        Err(error) => syslog::error(&format!(
            "login of {name}: let in unconfined: {}",
            text::message(&error)
        )),
    }
    Ok(Outcome::Fine)
}

/// With `moves`, puts the login into the user's job. Returns whether the user may log in, which
/// takes a running job on this node. With `refuses`, the answer decides the login, so we also look
/// for a job that we don't track.
fn adopt(call: &Call, name: &str, moves: bool, refuses: bool) -> Result<bool> {
    privilege::require_root("adopt")?;
    let settings = &call.settings()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let uid = settings.uid_of(name, settings.start_deadline())?;
    if uid == 0 {
        return Ok(true);
    }
    let deadline = Deadline::after(adopt::TIME_LIMIT);
    let own = adopt::jobs_of(node, uid, deadline)?;
    if moves && !own.is_empty() {
        let parent = Identity::of(nix::unistd::getppid().as_raw());
        let sshd = parent
            .filter(|parent| parent.pid > 1)
            .context("the login has ended")?;
        let login = Login {
            user: name,
            sshd,
            origin: call.inherited.pam_rhost.as_deref(),
        };
        adopt::adopt(node, &own, &login, deadline)?;
    }
    let has_running_job = own.iter().any(|job| !job.is_suspended);
    Ok(has_running_job || refuses && node.mom.has_untracked_job(node, name, deadline)?)
}
