//! `cpusetctl hook`, which OpenPBS's hook calls.

use std::io;

use anyhow::{Context, Result};
use cpusetctl_linux::{
    sys::{privilege, process::Pid, syslog},
    text,
};
use cpusetctl_moms::{
    PbsNode,
    openpbs::{
        self, OpenPbs,
        hook::{Event, Hook},
        sites_epilogue,
    },
};
use cpusetctl_node::{start, store::Store};
use cpusetctl_pbs::{MomHome, exec_vnode::Vnodes};
use cpusetctl_settings::Settings;

use super::{Call, Outcome, call, output};

#[derive(clap::Args)]
pub struct Args {
    event: Event,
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
    /// Say whether to run the site's epilogue. The hooks of 1.0.1 and 1.1.0 decide that themselves
    #[arg(long, hide = true)]
    sites_epilogue: bool,
    /// The event's job; for periodic, all of the mom's
    #[arg(value_name = "JOBID")]
    jobs: Vec<String>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    match answer(call, &args) {
        Ok(()) => Ok(Outcome::Fine),
        Err(error) if args.event == Event::Begin => {
            start::log_refusal(&args.user, &error);
            // The server logs the hook's message under the job's id, so the message has to name the
            // node.
            Err(error.context(format!("refused on {}", args.node)))
        }
        Err(error) => {
            syslog::error(&text::message(&error));
            Err(error)
        }
    }
}

fn answer(call: &Call, args: &Args) -> Result<()> {
    privilege::require_root("hook")?;
    let (node_wide_settings, invalid) = take_up_settings(call, args.event)?;
    let mut settings = match (args.event, &call.inherited.queue) {
        (Event::Periodic | Event::Startup, _) => node_wide_settings.clone().for_any_queue(),
        (_, queue) => node_wide_settings.for_queue(queue.as_deref().unwrap_or("")),
    };
    settings.node_name.get_or_insert(args.node.clone());
    let home = MomHome::at(
        settings
            .pbs_home
            .clone()
            .unwrap_or_else(openpbs::usual_home),
    );
    // This line goes out first, so that the site's epilogue runs even if the rest of this call fails.
    if args.sites_epilogue {
        match sites_epilogue::answer(&home) {
            Ok(line) => output::print(&line)?,
            Err(error) => syslog::error(&text::message(&error)),
        }
    }
    let mom = OpenPbs {
        home,
        settings: &settings,
    };
    let hook = Hook {
        node: &PbsNode::of(&mom)?,
        node_wide_settings: &node_wide_settings,
        describe_host: &|| call.describe_host(),
        event: args.event,
        ids: &args.jobs,
        user: &args.user,
        name: call.inherited.job_name.as_deref().unwrap_or(""),
        queue: call.inherited.queue.as_deref().unwrap_or(""),
        group: call.inherited.group.as_deref(),
        vnodes: vnodes(call, args)?,
        walltime: call.inherited.walltime.as_deref(),
        cput: call.inherited.cput.as_deref().unwrap_or(""),
        mem: call.inherited.mem.as_deref().unwrap_or(""),
        exit_status: call.inherited.exit_status,
        pid: args.pid,
        moms_name: &args.node,
        is_checkpointed: call.inherited.is_checkpointed,
        hides_environment: call.inherited.hook_hides_environment,
        sets_sizes: call.inherited.hook_sets_sizes,
        pvmem: call.inherited.pvmem.as_deref(),
    };
    let mut lines = String::new();
    let result = hook.answer(invalid, &mut lines);
    result.and(output::print(&lines))
}

/// What the server has granted to the event's job. The hook sends the lists of chunks as input. The
/// hooks that 1.0.1 and 1.1.0 stored on a server pass them as a flag and two variables instead.
fn vnodes(call: &Call, args: &Args) -> Result<Vnodes> {
    let mut vnodes = Vnodes {
        exec_vnode: args.exec_vnode.clone(),
        exec_host: call.inherited.exec_host.clone().unwrap_or_default(),
        place: args.place.clone(),
        select: call.inherited.select.clone().unwrap_or_default(),
        run_count: args.run,
    };
    if call.inherited.has_chunks_on_stdin {
        let input = io::read_to_string(io::stdin()).context("can't read the job's chunks")?;
        let lists = Vec::from_iter(input.split('\0').map(str::to_owned));
        [vnodes.exec_vnode, vnodes.select, vnodes.exec_host] = lists
            .try_into()
            .ok()
            .context("the hook's list of the job's chunks is cut short")?;
    }
    Ok(vnodes)
}

/// Reads the settings. If they are valid, this also keeps a copy in the store, and drops the
/// capabilities that they don't call for. If they are invalid, it returns `last_valid_settings`.
fn take_up_settings(call: &Call, event: Event) -> Result<(Settings, Option<anyhow::Error>)> {
    let valid = match call
        .load()
        .and_then(|found| found.error().map_or(Ok(found), Err))
    {
        Ok(valid) => valid,
        Err(error) => return Ok(last_valid_settings(call, error)),
    };
    call::drop_capabilities_unless_hiding_gpus(&valid.settings)?;
    if matches!(event, Event::Begin | Event::Periodic | Event::Startup) {
        Store::of_this_node().keep_settings(&valid.text);
    }
    Ok((valid.settings, None))
}

/// Returns the store's copy of the settings, with the `error` that keeps new jobs from starting. A
/// file that asks for observe mode lets them start anyway.
///
/// Running jobs need the copy. If one host refused a resume, the job would run on its other hosts
/// while the scheduler tried again without a pause.
fn last_valid_settings(call: &Call, error: anyhow::Error) -> (Settings, Option<anyhow::Error>) {
    syslog::warning(&format!(
        "running jobs keep the last good settings: {}",
        text::message(&error)
    ));
    let kept = Store::of_this_node().kept_settings();
    if call.asks_to_observe() {
        (kept.observing(), None)
    } else {
        (kept, Some(error))
    }
}
