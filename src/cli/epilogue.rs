//! `cpusetctl epilogue`

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result};
use cpusetctl_moms::PbsNode;

use super::{Call, OVERTIME, Outcome, moms::AnyMom, output};
use crate::{
    pbs::JobId,
    sys::{background, privilege, syslog},
    text,
    torque::{self, Torque, epilogue},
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
    // Invalid settings must not leave a job's processes running. Its record says where they are.
    let (settings, fault) = call.settings_or_defaults();
    if let Some(error) = fault {
        syslog::error(&format!("job {id}: {}", text::message(&error)));
    }
    background::die_after(settings.start_timeout + settings.kill_timeout + OVERTIME);
    let named_home = torque::calling_home(arguments.get(10).map(Path::new));
    let is_mom_certain = named_home.is_some();
    let home = named_home.unwrap_or_else(|| AnyMom::detect(&settings).get().home().clone());
    // A sister is given session 0.
    let session = arguments
        .get(4)
        .and_then(|word| word.to_str()?.parse().ok())
        .filter(|&session| session > 0);
    let mom = Torque {
        home,
        settings: &settings,
    };
    let node = PbsNode::of(&mom)?;
    let used = arguments
        .get(6)
        .and_then(|word| word.to_str())
        .unwrap_or("");
    output::tell_owner(&epilogue::run(
        &node,
        &mom,
        is_mom_certain,
        id,
        session,
        used,
    )?);
    Ok(())
}
