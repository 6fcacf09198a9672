//! `cpusetctl report`. pbs_mom waits for it, so it takes no lock and asks no server.

use anyhow::Result;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{cgroup::Version, lifecycle::Jobs, sys::privilege, text};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    // Other nodes' starts wait for this answer, so settings that root may not trust don't stop it.
    let (settings, fault) = call.settings_at_any_rate();
    if let Some(error) = &fault {
        output::complain(&format!("invalid settings: {}", text::message(error)));
    }
    let jobs = Jobs::on_this_node(&settings)?;
    // v1 tells a job's GPUs only through a trial write, and a report writes nothing.
    if (jobs.hierarchy.as_ref()).is_none_or(|hierarchy| hierarchy.version != Version::V2) {
        privilege::give_up_devices()?;
    }
    let local = jobs.all()?;
    let mut report = jobs.report_on(&local, &settings)?;
    jobs.add_ending(&mut report, &local, AnyMom::detect(&settings).get().home());
    // Readers stop at the report's end, so this is for whoever looks at `pbsnodes`.
    let mark = fault.map_or("", |_| ";invalid-settings");
    output::print(&format!("{report}{mark}\n"))?;
    Ok(Outcome::Fine)
}
