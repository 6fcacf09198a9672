//! `cpusetctl epilogue`

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result};

use super::{Call, Outcome, output};
use crate::{
    node::{
        Node,
        fate::Ending,
        memory,
        stop::{self, Goal},
    },
    pbs::{JobId, Mom},
    settings::Settings,
    sys::{privilege, process, syslog},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    /// pbs_mom's own: job id, user, group, name, session, limits, used, queue, account, status and script
    #[arg(
        value_name = "ARG",
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true
    )]
    arguments: Vec<OsString>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let ended = args.arguments[0]
        .to_string_lossy()
        .parse()
        .and_then(|id| epilogue(call, &id, &args.arguments).with_context(|| format!("job {id}")));
    ended.inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}

fn epilogue(call: &Call, id: &JobId, arguments: &[OsString]) -> Result<()> {
    privilege::require_root("epilogue")?;
    // A slip in the settings must not leave a job's processes running; its record says where they are.
    let settings = call.settings().unwrap_or_else(|error| {
        syslog::error(&format!("job {id}: {}", text::message(&error)));
        Settings::default()
    });
    let caller = Mom::of_script(arguments.get(10).map(Path::new));
    let mom = caller.clone().unwrap_or_else(|| Mom::of(&settings));
    let node = Node::new(settings, mom);
    let resident = node.resident(id)?;
    if let Some(record) = &resident.record {
        if caller
            .zip(record.mom.as_ref())
            .is_some_and(|(caller, home)| caller.home != *home)
        {
            syslog::info(&format!(
                "job {id}: the epilogue spared another mom's part of it"
            ));
            return Ok(());
        }
        // A sister is given session 0.
        let session = arguments
            .get(4)
            .and_then(|word| word.to_str()?.parse().ok())
            .filter(|&session| session > 0);
        let lineage: Vec<_> = process::lineage(process::own_pid()).collect();
        let hook = lineage
            .iter()
            .find(|process| node.mom.is_daemon(process.parent))
            .or(lineage.first());
        let hook_started = hook.map_or(u64::MAX, |hook| hook.started);
        let living_leader = record
            .leader
            .filter(|leader| leader.is_alive())
            .map(|leader| leader.pid);
        let ending = Ending {
            session,
            living_leader,
            hook_started,
            run_started: process::tick_of(record.created),
        };
        if ending.is_of_earlier_run() {
            syslog::info(&format!(
                "job {id}: the epilogue of an earlier run spared the current one"
            ));
            return Ok(());
        }
    }
    if let Some(line) = memory::report_kills(&node, &resident) {
        // The job has to end, whether or not it can be told.
        let _ = output::print(&format!("{line}\n"));
    }
    stop::end(&node, &resident, Goal::HandedBack)
}
