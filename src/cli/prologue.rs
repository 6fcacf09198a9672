//! `cpusetctl prologue`

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result};

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{
    lifecycle::Jobs,
    pbs::JobId,
    sys::{privilege, syslog},
    text,
    torque::{self, Torque, prologue::Prologue},
};

#[derive(clap::Args)]
pub struct Args {
    /// pbs_mom's own: job id, user, group, name, resources, queue, account and script
    #[arg(value_name = "ARG", required = true, num_args = 2.., trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id = args.arguments[0].to_string_lossy().parse();
    let started =
        id.and_then(|id| prologue(call, &id, &args.arguments).with_context(|| format!("job {id}")));
    started.inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}

fn prologue(call: &Call, id: &JobId, arguments: &[OsString]) -> Result<()> {
    id.check_runs()?;
    let settings = &call.settings_for_a_start()?;
    privilege::require_root("prologue")?;
    let word = |index: usize| {
        arguments
            .get(index)
            .and_then(|word| word.to_str())
            .unwrap_or("")
    };
    let script = arguments.get(7).map(Path::new);
    let named_home = script.and_then(torque::home_of_script);
    let home = named_home.unwrap_or_else(|| AnyMom::detect(settings).get().home().clone());
    let prologue = Prologue {
        jobs: &Jobs::on_this_node(settings)?,
        mom: &Torque { home, settings },
        id,
        user: word(1),
        name: word(3),
        queue: word(5),
        resources: word(4),
        script,
        node_number: call.inherited.node_number.as_deref(),
        deadline: settings.start_deadline(),
    };
    if let Some(line) = prologue.run()? {
        output::tell_owner(&line);
    }
    Ok(())
}
