//! `cpusetctl report`. pbs_mom waits for it, so it takes no lock and asks no server.

use anyhow::Result;

use super::{Call, Outcome, output};
use crate::lifecycle::Jobs;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    let settings = call.settings()?;
    let jobs = Jobs::on_this_node(&settings)?;
    let report = jobs.report_on(&jobs.all()?, &settings.reserved)?;
    output::print(&format!("{report}\n"))?;
    Ok(Outcome::Fine)
}
