//! `cpusetctl report`. pbs_mom waits for it, so it takes no lock and asks no server.

use anyhow::Result;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::lifecycle::Jobs;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    let (settings, fault) = call.settings_to_look()?;
    let jobs = Jobs::on_this_node(&settings)?;
    let local = jobs.all()?;
    let mut report = jobs.report_on(&local, &settings)?;
    jobs.add_ending(&mut report, &local, AnyMom::detect(&settings).get().home());
    // Readers stop at the report's end, so this is for whoever looks at `pbsnodes`.
    let mark = fault.map_or("", |_| ";invalid-settings");
    output::print(&format!("{report}{mark}\n"))?;
    Ok(Outcome::Fine)
}
