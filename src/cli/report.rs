//! `cpusetctl report`. pbs_mom waits for it, so it takes no lock and asks no server.

use anyhow::Result;
use cpusetctl_moms::PbsNode;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{cgroup::Version, sys::privilege, text};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(call: &Call, _: Args) -> Result<Outcome> {
    // Other nodes' starts wait for this answer, so settings that root may not trust don't stop it.
    let (settings, fault) = call.settings_or_defaults();
    if let Some(error) = &fault {
        output::complain(&format!("invalid settings: {}", text::message(error)));
    }
    let mom = AnyMom::detect(&settings);
    let node = PbsNode::of(mom.get())?;
    // v1 tells a job's GPUs only through a trial write, and a report writes nothing.
    if (node.cgroups.as_ref()).is_none_or(|hierarchy| hierarchy.version != Version::V2) {
        privilege::drop_device_capabilities()?;
    }
    let local = node.all()?;
    let mut report = node.report_on(&local)?;
    node.add_ending(&mut report, &local, node.mom.home());
    // Readers stop at the report's end, so this is for whoever looks at `pbsnodes`.
    let mark = fault.map_or("", |_| ";invalid-settings");
    output::print(&format!("{report}{mark}\n"))?;
    Ok(Outcome::Fine)
}
