//! `cpusetctl create`

use anyhow::{Context, Result};
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{
    node::{
        Node,
        allocation::{self, Allocation, Source},
        publish,
        start::{self, Caller, Order},
    },
    pbs::{Job, JobId, parse_size},
    placement::Mode,
    problem::Blame,
    sys::privilege,
};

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
    settings.mode = args.mode.unwrap_or(settings.mode);
    settings.check()?;
    if settings.mode == Mode::Observe {
        return Err(Blame::Input.error(
            "observe mode makes no cpusets",
            "give --mode exact or --mode align, or use cpusetctl plan",
        ));
    }
    let mut job = Job::new(id.clone());
    job.exec_host = args.exec_host.parse()?;
    let host = job.exec_host.host(&settings.node_name()?)?.clone();
    let mut request = allocation::request(&job, &host, &settings);
    request.memory = args
        .mem
        .as_deref()
        .map(parse_size)
        .transpose()?
        .unwrap_or(0);
    privilege::require_root("create")?;

    let mut node = Node::open(settings);
    let uid = node.uid_of(&args.user)?;
    let publishes = node.settings.publishes() && !args.no_publish && host.entry == 0;
    if publishes && !node.server().is_installed() {
        return Err(Blame::Node.error(
            "its layout has to be published, but there is no qstat here",
            "set pbs_bin, or give --no-publish",
        ));
    }
    let order = Order {
        id: id.clone(),
        user: args.user.clone(),
        uid,
        host: host.name,
        request,
        caller: Caller::Admin,
        openpbs_run: None,
    };
    let allocation = Allocation {
        job,
        source: Source::JobFile,
    };
    let record = start::start(&mut node, &order, |node, record| {
        if publishes {
            publish::publish(node, &allocation, record)
        } else {
            Ok(())
        }
    })?;

    let (slots, cpus, mems) = (&record.slots, &record.layout.cpus, &record.layout.mems);
    if args.json {
        return output::json(
            &json!({ "jobs": [{ "id": id, "host": record.host, "slots": slots, "cpus": cpus, "mems": mems }] }),
        );
    }
    output::print(&format!(
        "job {id}: slots {slots}: cpus {cpus} mems {mems}\n"
    ))
}
