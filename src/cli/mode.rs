//! `cpusetctl mode`, which the starter asks before it refuses a task: the mode, as a start would
//! read it.

use anyhow::Result;

use super::{Call, Outcome, output};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    let mode = format!("{:?}\n", call.settings_for_a_start()?.mode);
    output::print(&mode.to_lowercase())?;
    Ok(Outcome::Fine)
}
