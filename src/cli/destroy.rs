//! `cpusetctl destroy`

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{privilege, process, syslog},
};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::{
    LocalJob,
    stop::{Cleanup, Stop},
};
use cpusetctl_pbs::{Answer, JobId, Server};

use super::{Call, Outcome, moms::AnyMom};

#[derive(clap::Args)]
pub struct Args {
    /// A job that is gone already is no error
    #[arg(value_name = "JOBID")]
    job: String,
    /// At a terminal, don't ask about a job that may still be running
    #[arg(long)]
    yes: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    privilege::require_root("destroy")?;
    let settings = &call.settings()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let end = |job: &LocalJob| {
        let stop = Stop::new(node);
        stop.end(job, Cleanup::Everything, settings.start_deadline())
    };
    let Some(job) = node.find(&id)? else {
        // The job isn't here, but a killed call can have left its ticket or a draft of its record.
        return end(&node.get(&id)?).map(|_| Outcome::Fine);
    };
    let id = &job.id;
    if !args.yes && io::stdin().is_terminal() && io::stderr().is_terminal() {
        confirm(&node.mom.server(settings.start_deadline()), &job)?;
    }
    let (who, count) = (caller(call), job.read_processes()?.len());
    syslog::warning(&format!(
        "job {id}: destroyed by {who}; processes killed: {count}"
    ));
    end(&job).with_context(|| format!("job {id}"))?;
    Ok(Outcome::Fine)
}

/// Asks the admin before we destroy a job that the server may still be running.
fn confirm(server: &Server, job: &LocalJob) -> Result<()> {
    let (id, count) = (&job.id, job.read_processes()?.len());
    let doubt = match server.is_installed().then(|| server.job(id)) {
        Some(Ok(Answer::Found(job))) if job.is_on_nodes() => "The server still runs",
        Some(Ok(Answer::Refused) | Err(_)) => "The server doesn't say whether it still runs",
        _ => return Ok(()),
    };
    write!(
        io::stderr(),
        "{doubt} job {id}. Kill its processes here ({count}) and remove its cpuset? [y/N] "
    )?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        return Ok(());
    }
    Err(ErrorKind::Input.error(
        format!("job {id} was left as it is"),
        format!("end it with qdel {id}"),
    ))
}

/// Names the caller for the log: root, and the person behind root if sudo or the kernel knows them.
fn caller(call: &Call) -> String {
    let sudo = call
        .inherited
        .sudo_user
        .iter()
        .map(|user| format!(" for {user:.40}"));
    let login = process::login_uid().map(|uid| format!(" (login uid {uid})"));
    ["root".to_owned()]
        .into_iter()
        .chain(sudo)
        .chain(login)
        .collect()
}
