//! `cpusetctl hook`, which OpenPBS's hook calls. Each line of the answer is `JOBID RESOURCE VALUE`,
//! or `node RESOURCE VALUE`, for the hook to set.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{
    node::{
        Node,
        openpbs::{self, Event},
        state,
    },
    pbs::{JobId, report::Reported},
    sets::{Cpus, Mems},
    settings::Settings,
    sys::{privilege, process::Pid, syslog},
    text,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Begin,
    Launch,
    Attach,
    Suspend,
    Resume,
    Resize,
    End,
    Abort,
    Periodic,
}

#[derive(clap::Args)]
pub struct Args {
    event: Kind,
    /// The mom's own name
    #[arg(long)]
    node: String,
    #[arg(long, default_value = "")]
    user: String,
    #[arg(long, default_value = "")]
    exec_vnode: String,
    #[arg(long, default_value = "")]
    place: String,
    /// The job's run_count
    #[arg(long, default_value_t = 0)]
    run: u32,
    /// The process to attach
    #[arg(long, default_value_t = 0)]
    pid: Pid,
    /// The event's job; for periodic, all of the mom's
    #[arg(value_name = "JOBID")]
    jobs: Vec<String>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let answer = answer(call, args).inspect_err(|error| syslog::error(&text::message(error)))?;
    output::print(&answer)?;
    Ok(Outcome::Fine)
}

fn answer(call: &Call, args: Args) -> Result<String> {
    privilege::require_root("hook")?;
    let mut settings = settings(call, args.event)?;
    let host = settings.node_name.get_or_insert(args.node.clone()).clone();
    let mut node = Node::open(settings);
    if args.event == Kind::Periodic {
        return periodic(
            &node,
            &args.jobs.iter().filter_map(|id| id.parse().ok()).collect::<Vec<_>>(),
            &host,
        );
    }
    let id: JobId = args.jobs.first().map_or("", String::as_str).parse()?;
    let event =
        Event { id, user: args.user, host, exec_vnode: args.exec_vnode, place: args.place, run: args.run };
    let record = match args.event {
        Kind::Begin => openpbs::begin(&mut node, &event),
        Kind::Launch | Kind::Attach => {
            openpbs::attach(&node, &event.id, args.pid, args.event == Kind::Attach)
        }
        Kind::Suspend => openpbs::suspend(&node, &event.id).map(|()| None),
        Kind::Resume | Kind::Resize => openpbs::place_again(&mut node, &event),
        Kind::End | Kind::Abort | Kind::Periodic => openpbs::end(&node, &event).map(|()| None),
    };
    let record = record.with_context(|| format!("job {}", event.id))?.filter(|_| args.event != Kind::Attach);
    Ok(record
        .map(|record| layout(&event.id, &event.host, &record.layout.cpus, &record.layout.mems))
        .unwrap_or_default())
}

/// A slip in the settings stops new jobs, but not those that run. A resume that one host refuses
/// leaves the job running on the others, while the scheduler tries again without a pause.
fn settings(call: &Call, event: Kind) -> Result<Settings> {
    match call.settings() {
        Ok(settings) => {
            if matches!(event, Kind::Begin | Kind::Periodic) {
                state::keep_settings(&settings.path);
            }
            Ok(settings)
        }
        Err(error) if event == Kind::Begin => Err(error),
        Err(error) => {
            syslog::warning(&format!("running jobs keep the last good settings: {}", text::message(&error)));
            Ok(state::kept_settings())
        }
    }
}

fn periodic(node: &Node, listed: &[JobId], host: &str) -> Result<String> {
    openpbs::clean_up(node, listed)?;
    let report = openpbs::report(node, listed)?;
    let shown = report
        .jobs
        .iter()
        .filter(|job| listed.contains(&job.id) && !job.cpus.is_empty() && !job.flags.not_ready);
    let layouts: String = shown.map(|Reported { id, cpus, mems, .. }| layout(id, host, cpus, mems)).collect();
    Ok(format!("{layouts}node cpusets {report}\n"))
}

/// The job's first node merges the JSON objects of all its hosts. A plain string would vanish.
fn layout(id: &JobId, host: &str, cpus: &Cpus, mems: &Mems) -> String {
    format!("{id} cpuset {}\n{id} memset {}\n", json!({ host: cpus }), json!({ host: mems }))
}
