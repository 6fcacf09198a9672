//! `cpusetctl epilogue`

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    sys::{background, privilege, process::Pid, syslog},
    text,
};
use cpusetctl_moms::{
    PbsNode,
    torque::{self, Torque, epilogue::Epilogue},
};
use cpusetctl_pbs::JobId;

use super::{Call, OVERTIME, Outcome, moms::AnyMom, output};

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

impl Args {
    fn word(&self, index: usize) -> &str {
        let word = self.arguments.get(index).and_then(|word| word.to_str());
        word.unwrap_or("")
    }

    fn script(&self) -> Option<&Path> {
        self.arguments.get(10).map(Path::new)
    }

    /// The mom gives a sister the session 0, which means none.
    fn session(&self) -> Option<Pid> {
        self.word(4).parse().ok().filter(|&session| session > 0)
    }
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let ended = args.arguments[0]
        .to_string_lossy()
        .parse()
        .and_then(|id| epilogue(call, &id, &args).with_context(|| format!("job {id}")));
    ended.inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}

fn epilogue(call: &Call, id: &JobId, args: &Args) -> Result<()> {
    privilege::require_root("epilogue")?;
    // Invalid settings must not leave a job's processes running. The job's record says where its
    // cgroup is, so the defaults will do.
    let (settings, fault) = call.settings_or_defaults();
    if let Some(error) = fault {
        syslog::error(&format!("job {id}: {}", text::message(&error)));
    }
    background::die_after(settings.start_timeout + settings.kill_timeout + OVERTIME);
    let named_home = torque::calling_home(args.script());
    let is_mom_certain = named_home.is_some();
    let home = named_home.unwrap_or_else(|| AnyMom::detect(&settings).get().home().clone());
    let mom = Torque {
        home,
        settings: &settings,
    };
    let epilogue = Epilogue {
        node: &PbsNode::of(&mom)?,
        is_mom_certain,
        id,
        group: args.word(2),
        session: args.session(),
        resources_asked: args.word(5),
        resources_used: args.word(6),
        exit_status: args.word(9).parse().ok(),
    };
    output::tell_owner(&epilogue.run()?);
    Ok(())
}
