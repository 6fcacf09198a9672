//! `cpusetctl create`

use anyhow::{Context, Result};
use cpusetctl_linux::{problem::ErrorKind, sets::Gpus, sys::privilege};
use cpusetctl_moms::{
    PbsNode,
    torque::{
        allocation::{self, Allocation, Source},
        publish,
    },
};
use cpusetctl_node::{
    start::JobRequest,
    store::{Description, Record},
};
use cpusetctl_pbs::{ArrayId, Job, JobId, Share, parse_size};
use cpusetctl_place::Mode;
use itertools::Itertools;
use serde_json::json;

use super::{Call, Outcome, call, moms::AnyMom, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "JOBID")]
    job: String,
    /// The job's hosts and slots, such as n1/0-3+n2/8-11
    #[arg(long, value_name = "E")]
    exec_host: String,
    /// The user whose tasks may enter the cpuset
    #[arg(long, value_name = "U")]
    user: String,
    /// Instead of the mode in the settings
    #[arg(long, ignore_case = true)]
    mode: Option<Mode>,
    /// The memory that the job asks for on this host, such as 4gb
    #[arg(long, value_name = "SIZE")]
    mem: Option<String>,
    /// The same, with swap; with limit_memory, the job may swap what this adds to --mem
    #[arg(long, value_name = "SIZE")]
    vmem: Option<String>,
    /// The job's GPUs on this host, as exec_gpus numbers them, such as 0,2
    #[arg(long, value_name = "LIST")]
    gpus: Option<Gpus>,
    /// Don't write the layout to the job; the placement is the same
    #[arg(long)]
    no_publish: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    create(call, &args, &id).with_context(|| format!("job {id}"))?;
    Ok(Outcome::Fine)
}

fn create(call: &Call, args: &Args, id: &JobId) -> Result<()> {
    id.check_runs()?;
    let mut settings = call.settings()?;
    call::drop_capabilities_unless_hiding_gpus(&settings)?;
    settings.mode = args.mode.unwrap_or(settings.mode);
    settings.check()?;
    if settings.mode == Mode::Observe {
        return Err(ErrorKind::Input.error(
            "observe mode makes no cpusets",
            "give --mode exact or --mode align, or use cpusetctl plan",
        ));
    }
    let mut job = Job::new(id.clone());
    job.exec_host = args.exec_host.parse()?;
    let host = job.exec_host.host(&settings.node_name()?)?.clone();
    if args.exec_host.contains('*') && host.count != host.slots.len() {
        return Err(ErrorKind::Input.error(
            format!(
                "exec_host has a count of {} CPUs, and not their slots",
                host.count
            ),
            "name the slots, as in n1/0-3",
        ));
    }
    job.exec_gpus = Some(format!(
        "{}-gpu/{}",
        host.name,
        args.gpus.clone().unwrap_or_default()
    ));
    let size = |text: &Option<String>| text.as_deref().map_or(Ok(0), parse_size);
    let share = Share {
        mem: size(&args.mem)?,
        vmem: size(&args.vmem)?,
    };
    privilege::require_root("create")?;

    let mom = AnyMom::detect(&settings);
    let node = &PbsNode::of(mom.get())?;
    let mut grant = allocation::grant(&job, &host, node);
    (grant.request.memory, grant.share) = (share.resident(), Ok(share));
    let deadline = settings.start_deadline();
    let uid = settings.uid_of(&args.user, deadline)?;
    let publishes = settings.publishes() && !args.no_publish && host.entry == 0;
    if publishes && !node.mom.server(deadline).is_installed() {
        return Err(ErrorKind::Node.error(
            "its layout has to be published, but there is no qstat here",
            "set pbs_bin, or give --no-publish",
        ));
    }
    let sizes = [("mem", &args.mem), ("vmem", &args.vmem)].into_iter();
    let mut sizes = sizes.filter_map(|(name, size)| Some(format!("{name}={}", size.as_ref()?)));
    let description = Description::new("", "", &sizes.join(","), grant.stated_memory())
        .on_hosts(&host.name, job.all_hosts());
    let request = JobRequest {
        id: id.clone(),
        user: args.user.clone(),
        uid,
        host: host.name,
        description,
        grant,
    };
    let allocation = Allocation {
        job,
        source: Source::JobFile,
    };
    let publish = |record: &Record| {
        if publishes {
            publish::publish(&node.mom.server(deadline), &allocation, record)
        } else {
            Ok(())
        }
    };
    let started = node.create(&request, &publish, deadline)?;
    let record = started.context("it was ended meanwhile")?;

    let (slots, cpus, mems) = (
        &record.placement.slots,
        &record.placement.layout.cpus,
        &record.placement.layout.mems,
    );
    let limit = record.placement.memory_limit;
    if args.json {
        return output::json(
            &json!({ "jobs": [{ "id": id, "host": record.run.host, "slots": slots, "cpus": cpus, "mems": mems, "memory_limit": limit.map(|limit| limit.bytes), "gpus": record.placement.gpus }] }),
        );
    }

    output::print(&format!("job {id}: slots {slots}: {}\n", record.summary()))
}
