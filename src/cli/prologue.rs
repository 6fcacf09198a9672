//! `cpusetctl prologue`

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result};

use super::{Call, Outcome, output};
use crate::{
    node::{
        Node, Record, allocation, health, publish,
        start::{self, Caller, Order},
        stop, unconfined,
    },
    pbs::{Host, Job, JobId, Mom},
    placement::{Mode, Request},
    sys::{
        privilege,
        process::{self, Process},
        syslog,
    },
    text,
};

#[derive(clap::Args)]
pub struct Args {
    /// pbs_mom's own: job id, user, group, name, resources, queue, account and script
    #[arg(value_name = "ARG", required = true, num_args = 2.., trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

struct Hook<'a> {
    id: JobId,
    user: &'a str,
    resources: &'a str,
    script: Option<&'a Path>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let word = |index: usize| {
        args.arguments
            .get(index)
            .and_then(|word| word.to_str())
            .unwrap_or("")
    };
    let started = args.arguments[0].to_string_lossy().parse().and_then(|id| {
        let hook = Hook {
            id,
            user: word(1),
            resources: word(4),
            script: args.arguments.get(7).map(Path::new),
        };
        prologue(call, &hook).with_context(|| format!("job {}", hook.id))
    });
    started.inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}

fn prologue(call: &Call, hook: &Hook) -> Result<()> {
    hook.id.check_runs()?;
    let settings = call.settings_for_a_start()?;
    privilege::require_root("prologue")?;
    let mom = Mom::of_script(hook.script).unwrap_or_else(|| Mom::of(&settings));
    let mut node = Node::new(settings, mom);
    if node.settings.mode == Mode::Observe {
        // Whatever is wrong, the job runs.
        if let Err(error) = observe(call, &node, hook) {
            syslog::warning(&format!(
                "job {}: observed: exact mode would refuse it: {}",
                hook.id,
                text::message(&error)
            ));
        }
        return Ok(());
    }
    let mut request = None;
    confine(call, &mut node, hook, &mut request)
        .inspect_err(|error| health::note_failure(&node, &hook.id, error, request.as_ref()))
}

/// `request` is set as soon as it is known.
fn confine(call: &Call, node: &mut Node, hook: &Hook, request: &mut Option<Request>) -> Result<()> {
    node.hierarchy()?;
    stop::withdraw_earlier_ticket(node, &hook.id)?;
    let allocation =
        node.retry(|| allocation::find(node, &hook.id, hook.script, hook.resources))?;
    let job = &allocation.job;
    let host = job.exec_host.host(&node.settings.node_name()?)?;
    let order = Order {
        id: hook.id.clone(),
        user: hook.user.to_owned(),
        uid: job
            .uid
            .map_or_else(|| node.retry(|| node.uid_of(hook.user)), Ok)?,
        host: host.name.clone(),
        request: request
            .insert(allocation::request(job, host, &node.settings))
            .clone(),
        caller: Caller::Mom {
            leader: calling_fork(node),
        },
        openpbs_run: None,
    };
    let is_first = is_first_node(call, host);
    let record = start::start(node, &order, |node, record| match is_first {
        true => publish::publish(node, &allocation, record)
            .context("not started, because its layout can't be published"),
        false => Ok(()),
    })?;
    if let Some(line) = is_first
        .then(|| allocation::shortfall(node, &allocation, &record))
        .flatten()
    {
        // The job has started, whether or not it can be told.
        let _ = output::print(&format!("{line}\n"));
    }
    Ok(())
}

fn observe(call: &Call, node: &Node, hook: &Hook) -> Result<()> {
    stop::end_earlier_run(&node.within(node.settings.kill_timeout), &hook.id)?;
    let uid = node.uid_of(hook.user).ok();
    let passed = unconfined::let_pass(
        node,
        &hook.id,
        hook.user,
        uid,
        calling_fork(node).map(Process::identity),
    );
    let allocation = allocation::find(node, &hook.id, hook.script, hook.resources)?;
    let job = Job {
        user: hook.user.into(),
        uid,
        ..allocation.job.clone()
    };
    let observed = passed.and_then(|()| unconfined::observe(node, &job));
    // Its sisters may confine it, and an earlier run can have left a layout.
    let host = job.exec_host.host(&node.settings.node_name()?)?;
    if is_first_node(call, host) {
        publish::publish(
            node,
            &allocation,
            &Record::new(hook.user, uid, &host.name, &host.slots, false),
        )?;
    }
    observed.and_then(|()| node.hierarchy().map(drop))
}

fn calling_fork(node: &Node) -> Option<Process> {
    node.mom
        .calling_fork(&process::lineage(process::own_pid()).collect::<Vec<_>>())
}

/// The script's name doesn't tell: `qsub -T parallel` makes the first node run prologue.parallel.
fn is_first_node(call: &Call, host: &Host) -> bool {
    host.entry == 0
        && call
            .inherited
            .node_number
            .as_deref()
            .is_none_or(|number| number == "0")
}
