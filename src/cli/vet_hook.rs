//! `cpusetctl vet-hook` checks the owner and mode of one of the site's scripts. Our hooks call it
//! each time before they run such a script as root.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cpusetctl_linux::{
    sys::{privilege, syslog},
    text,
};

use super::{Call, Outcome};

#[derive(clap::Args)]
pub struct Args {
    script: PathBuf,
}

pub fn run(_: &Call, args: Args) -> Result<Outcome> {
    privilege::check_site_script(&args.script)
        .context("the site's script was not run")
        .inspect_err(|error| syslog::error(&text::message(error)))?;
    Ok(Outcome::Fine)
}
