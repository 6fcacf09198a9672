//! `cpusetctl destroy`

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

use super::{Call, Outcome};
use crate::{
    node::{
        Node, Resident,
        stop::{self, Goal},
    },
    pbs::{Answer, JobId},
    problem::Blame,
    sys::{privilege, process, syslog},
};

#[derive(clap::Args)]
pub struct Args {
    /// One that is gone already is no error
    #[arg(value_name = "JOBID")]
    job: String,
    /// At a terminal, don't ask about a job that may still be running
    #[arg(long)]
    yes: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    privilege::require_root("destroy")?;
    let node = Node::open(call.settings()?);
    let Some(resident) = node.find(&id)? else {
        return stop::end(&node, &node.resident(&id)?, Goal::Gone).map(|()| Outcome::Fine);
    };
    let id = &resident.id;
    if !args.yes && io::stdin().is_terminal() && io::stderr().is_terminal() {
        confirm(&node, &resident)?;
    }
    let (who, count) = (caller(call), resident.processes()?.len());
    syslog::warning(&format!(
        "job {id}: destroyed by {who}; processes killed: {count}"
    ));
    // The question has had no time limit.
    let node = node.within(node.settings.start_timeout);
    stop::end(&node, &resident, Goal::Gone).with_context(|| format!("job {id}"))?;
    Ok(Outcome::Fine)
}

fn confirm(node: &Node, resident: &Resident) -> Result<()> {
    let (id, count, server) = (&resident.id, resident.processes()?.len(), node.server());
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
    Err(Blame::Input.error(
        format!("job {id} was left as it is"),
        format!("end it with qdel {id}"),
    ))
}

/// Root, and whoever is behind it as far as sudo and the kernel know.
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
