//! `cpusetctl attach`

use anyhow::{Context, Result};

use super::{Call, Outcome};
use crate::{
    node::{self, Node},
    pbs::JobId,
    problem::Blame,
    sys::{
        privilege,
        process::{Pid, Process},
    },
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "JOBID")]
    job: String,
    /// Each is moved with its threads, and loses its own affinity
    #[arg(value_name = "PID", required = true, value_parser = clap::value_parser!(Pid).range(2..))]
    pids: Vec<Pid>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    attach(call, &id, &args.pids).with_context(|| format!("job {id}"))?;
    Ok(Outcome::Fine)
}

fn attach(call: &Call, id: &JobId, pids: &[Pid]) -> Result<()> {
    privilege::require_root("attach")?;
    let node = Node::open(call.settings()?);
    let (id, cpuset) = node.ready_cpuset(id)?.ok_or_else(|| {
        Blame::Input.error(
            "it has no cpuset that is ready on this node",
            "make one with cpusetctl create, or see cpusetctl show",
        )
    })?;
    for &pid in pids {
        if Process::find(pid).is_none_or(|process| process.is_zombie) {
            return Err(Blame::Input.error(
                format!("there is no running process {pid}"),
                "check the pid with ps",
            ));
        }
        if node.mom.is_daemon(pid) {
            return Err(Blame::Input.error(
                format!("process {pid} is pbs_mom, which is never confined"),
                "name the job's own processes",
            ));
        }
    }
    pids.iter()
        .try_for_each(|&pid| node::enter(&id, &cpuset, pid))
}
