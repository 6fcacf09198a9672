//! `cpusetctl attach`

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{
        privilege,
        process::{Identity, Pid},
    },
};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::JobId;

use super::{Call, Outcome, moms::AnyMom};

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
    let settings = &call.settings()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    node.hierarchy()?;
    // Only a job with a ticket has a finished cpuset. On v2, a half-made cpuset would give the
    // process all the parent's CPUs.
    let is_ready = |job: &LocalJob| job.cgroup.is_some() && job.ticket.is_some();
    let job = node.find(id)?.filter(is_ready).ok_or_else(|| {
        ErrorKind::Input.error(
            "it has no cpuset that is ready on this node",
            "make one with cpusetctl create, or see cpusetctl show",
        )
    })?;
    let mut processes = Vec::new();
    for &pid in pids {
        let Some(process) = Identity::of(pid) else {
            return Err(ErrorKind::Input.error(
                format!("there is no running process {pid}"),
                "check the pid with ps",
            ));
        };
        processes.push(process);
        if node.mom.home().is_daemon(pid) {
            return Err(ErrorKind::Input.error(
                format!("process {pid} is pbs_mom, which is never confined"),
                "name the job's own processes",
            ));
        }
    }
    processes
        .into_iter()
        .try_for_each(|process| node.attach(&job, process))
}
