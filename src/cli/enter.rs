//! `cpusetctl enter`. This command runs without privilege. Its own checks only give better
//! messages: the starter and its setuid helper make every check that matters.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use cpusetctl_linux::{problem::ErrorKind, sys::Deadline};
use cpusetctl_moms::{PbsNode, programs::Programs};
use cpusetctl_pbs::JobId;

use super::{Call, Outcome, moms::AnyMom};
use crate::adopt;

#[derive(clap::Args)]
pub struct Args {
    /// 113051 finds 113051.server
    #[arg(value_name = "JOBID")]
    job: String,
    /// A program and its arguments; it gets PBS_JOBID
    #[arg(
        value_name = "COMMAND",
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true
    )]
    command: Vec<OsString>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    let settings = &call.settings()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;

    let uid = nix::unistd::getuid().as_raw();
    let Some(job) = node
        .find(&id)?
        .filter(|job| job.ticket.is_some() && job.uid() == Some(uid))
    else {
        return Err(ErrorKind::Input.error(
            format!("you have no job {id} on this node"),
            "see cpusetctl show",
        ));
    };
    let own = adopt::jobs_of(node, uid, Deadline::after(adopt::TIME_LIMIT))?;
    if own
        .iter()
        .any(|own| own.job.id == job.id && own.is_suspended)
    {
        let cause = format!(
            "job {} is suspended, and other jobs can have its CPUs",
            job.id
        );
        return Err(ErrorKind::Input.error(cause, "wait until it runs again"));
    }
    let starter = Programs::find()?.starter;
    let error = Command::new(&starter)
        .args(args.command)
        .env("PBS_JOBID", job.id.as_str())
        .exec();
    Err(error).with_context(|| format!("can't run {}", starter.display()))
}
