//! `cpusetctl mode` prints the mode that a start would go by. The starter runs this before it
//! refuses a task, because observe mode refuses none.

use anyhow::Result;

use super::{Call, Outcome, output};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    let mode = format!("{:?}\n", call.settings_for_a_start()?.mode);
    output::print(&mode.to_lowercase())?;
    Ok(Outcome::Fine)
}
