//! `cpusetctl hook`, which OpenPBS's hook calls. Each line of the answer is `JOBID RESOURCE VALUE`,
//! `node RESOURCE VALUE`, or `offline`, `online` or `comment` with `VNODE COMMENT`, for the hook to set.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{
    node::{
        Node, health,
        openpbs::{self, Event},
        service::{self, Change},
        state,
    },
    pbs::{JobId, Mom, ServerNode, report::Reported},
    placement::Mode,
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
    answer(call, args).inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}

fn answer(call: &Call, args: Args) -> Result<()> {
    privilege::require_root("hook")?;
    let (mut settings, invalid) = settings(call, args.event);
    let host = settings.node_name.get_or_insert(args.node.clone()).clone();
    let mom = Mom::of_openpbs(&settings);
    let mut node = Node::new(settings, mom);
    let is_valid = invalid.is_none();
    match (args.event, invalid) {
        (Kind::Periodic, _) => {
            let listed: Vec<_> = args.jobs.iter().filter_map(|id| id.parse().ok()).collect();
            periodic(call, &node, &listed, &args.node, is_valid)
        }
        (Kind::Begin, invalid) => {
            let begun = invalid.map_or_else(|| job_event(call, &mut node, args, host), Err);
            if begun.is_err() {
                print_service_state(call, &node, None, is_valid)?;
            }
            begun
        }
        _ => job_event(call, &mut node, args, host),
    }
}

fn job_event(call: &Call, node: &mut Node, args: Args, host: String) -> Result<()> {
    let id: JobId = args.jobs.first().map_or("", String::as_str).parse()?;
    let event = Event {
        id,
        user: args.user,
        host,
        exec_vnode: args.exec_vnode,
        place: args.place,
        select: call.inherited.select.clone().unwrap_or_default(),
        run: args.run,
    };
    let record = match args.event {
        Kind::Begin => openpbs::begin(node, &event),
        Kind::Launch | Kind::Attach => {
            openpbs::attach(node, &event.id, args.pid, args.event == Kind::Attach)
        }
        Kind::Suspend => openpbs::suspend(node, &event.id).map(|()| None),
        Kind::Resume | Kind::Resize => openpbs::place_again(node, &event),
        Kind::End | Kind::Abort | Kind::Periodic => openpbs::end(node, &event).map(|()| None),
    };
    let record = record
        .with_context(|| format!("job {}", event.id))?
        .filter(|_| args.event != Kind::Attach);
    record.map_or(Ok(()), |record| {
        output::print(&layout(
            &event.id,
            &event.host,
            &record.layout.cpus,
            &record.layout.mems,
        ))
    })
}

/// A slip in the settings stops new jobs, but not those that run. A resume that one host refuses
/// leaves the job running on the others, while the scheduler tries again without a pause.
fn settings(call: &Call, event: Kind) -> (Settings, Option<anyhow::Error>) {
    match call.settings() {
        Ok(settings) => {
            if matches!(event, Kind::Begin | Kind::Periodic) {
                state::keep_settings(&settings.path);
            }
            (settings, None)
        }
        Err(error) => {
            syslog::warning(&format!(
                "running jobs keep the last good settings: {}",
                text::message(&error)
            ));
            match Settings::asks_to_observe(&call.config) {
                true => (
                    Settings {
                        mode: Mode::Observe,
                        ..state::kept_settings()
                    },
                    None,
                ),
                false => (state::kept_settings(), Some(error)),
            }
        }
    }
}

/// `moms_name` is the vnode that the hook would put the report on.
fn periodic(
    call: &Call,
    node: &Node,
    listed: &[JobId],
    moms_name: &str,
    is_valid: bool,
) -> Result<()> {
    let host = node.settings.node_name()?;
    let own = openpbs::natural_vnode(node, &host).unwrap_or_default();
    // A node whose clean-up fails has to leave service all the more.
    let report = openpbs::clean_up(node, listed).and_then(|()| openpbs::report(node, listed));
    print_service_state(call, node, own.as_ref(), is_valid)?;
    let report = report?;
    let shown = report
        .jobs
        .iter()
        .filter(|job| listed.contains(&job.id) && !job.cpus.is_empty() && !job.flags.not_ready);
    let mut lines: String = shown
        .map(|Reported { id, cpus, mems, .. }| layout(id, &host, cpus, mems))
        .collect();
    // The server creates any vnode that a hook sets something on.
    if own.is_some_and(|own| own.vnode.eq_ignore_ascii_case(moms_name)) {
        lines += &format!("node cpusets {report}\n");
    }
    output::print(&lines)
}

fn print_service_state(
    call: &Call,
    node: &Node,
    own: Option<&ServerNode>,
    is_valid: bool,
) -> Result<()> {
    if !call.inherited.hook_sets_state {
        return Ok(());
    }
    let fault = match is_valid {
        true => health::fault(&node.within(health::TIME_LIMIT)),
        false => Some(health::INVALID_SETTINGS.to_owned()),
    };
    let host = node.settings.node_name()?;
    let changes = service::changes(
        &node.within(health::TIME_LIMIT),
        &host,
        own,
        fault.as_deref(),
    );
    let unchanged = |error: &_| {
        syslog::warning(&format!(
            "the node's state stays as it is: {}",
            text::message(error)
        ))
    };
    for Change {
        vnode,
        is_offline,
        comment,
    } in changes.inspect_err(unchanged).unwrap_or_default()
    {
        let verb = is_offline.map_or(
            "comment",
            |is_offline| if is_offline { "offline" } else { "online" },
        );
        syslog::warning(&format!(
            "vnode {vnode}: {verb}: {}",
            fault.as_deref().unwrap_or("it can start jobs again")
        ));
        output::print(&format!("{verb} {vnode} {}\n", text::printable(&comment)))?;
    }
    Ok(())
}

/// The job's first node merges the JSON objects of all its hosts. A plain string would vanish.
fn layout(id: &JobId, host: &str, cpus: &Cpus, mems: &Mems) -> String {
    format!(
        "{id} cpuset {}\n{id} memset {}\n",
        json!({ host: cpus }),
        json!({ host: mems })
    )
}
