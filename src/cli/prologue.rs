//! `cpusetctl prologue`

use std::{ffi::OsString, path::Path, time::Instant};

use anyhow::{Context, Result};
use cpusetctl_linux::sys::{Deadline, background, privilege};
use cpusetctl_moms::{
    PbsMom, PbsNode, refusals,
    torque::{self, Torque, prologue::Prologue, publish},
};
use cpusetctl_node::start;
use cpusetctl_pbs::{ArrayId, JobId};
use cpusetctl_settings::Settings;

use super::{Call, OVERTIME, Outcome, call, moms::AnyMom, output};

#[derive(clap::Args)]
pub struct Args {
    /// pbs_mom's own: job id, user, group, name, resources, queue, account and script
    #[arg(value_name = "ARG", required = true, num_args = 2.., trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Args {
    fn word(&self, index: usize) -> &str {
        let word = self.arguments.get(index).and_then(|word| word.to_str());
        word.unwrap_or("")
    }

    fn script(&self) -> Option<&Path> {
        self.arguments.get(7).map(Path::new)
    }

    fn mom<'a>(&self, settings: &'a Settings) -> Torque<'a> {
        let named_home = torque::calling_home(self.script());
        let home = named_home.unwrap_or_else(|| AnyMom::detect(settings).get().home().clone());
        Torque { home, settings }
    }
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (id, began) = (args.arguments[0].to_string_lossy().parse(), Instant::now());
    let started = id.and_then(|id| {
        prologue(call, &id, &args)
            .inspect_err(|error| note_refusal(call, &id, &args, began, error))
            .with_context(|| format!("job {id}"))
    });
    started.inspect_err(|error| start::log_refusal(args.word(1), error))?;
    Ok(Outcome::Fine)
}

fn prologue(call: &Call, id: &JobId, args: &Args) -> Result<()> {
    id.check_runs()?;
    let queue = args.word(5);
    let node_wide_settings = call.settings_for_a_start()?;
    call::drop_capabilities_unless_hiding_gpus(&node_wide_settings)?;
    let settings = &node_wide_settings.for_queue(queue);
    privilege::require_root("prologue")?;
    background::die_after(settings.start_timeout + settings.kill_timeout + OVERTIME);
    let mom = &args.mom(settings);
    let prologue = Prologue {
        node: &PbsNode::of(mom)?,
        id,
        user: args.word(1),
        name: args.word(3),
        queue,
        resources: args.word(4),
        script: args.script(),
        node_number: call.inherited.node_number.as_deref(),
        deadline: settings.start_deadline(),
    };
    output::tell_owner(prologue.run()?.as_slice());
    Ok(())
}

/// Writes the reason for a refusal into the job's comment and the node's report, within what is
/// left of the start's time. The settings are read anew and leniently, because they can be that very reason.
fn note_refusal(call: &Call, id: &JobId, args: &Args, began: Instant, error: &anyhow::Error) {
    let (settings, _) = &call.settings_or_defaults();
    if privilege::is_root()
        && let Some(left) = settings.start_timeout.checked_sub(began.elapsed())
        && let Ok(host) = settings.node_name()
    {
        let server = args.mom(settings).server(Deadline::after(left));
        publish::note_refusal(&server, id, &host, error);
        refusals::note(settings, &server, (id, None), error);
    }
}
