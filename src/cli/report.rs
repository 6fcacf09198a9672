//! `cpusetctl report`. pbs_mom stands still while this command runs, so the command takes no lock
//! and asks no server.

use anyhow::Result;
use cpusetctl_linux::{cgroup::Version, sys::privilege, text};
use cpusetctl_moms::{PbsNode, refusals, torque::status};

use super::{Call, Outcome, call, moms::AnyMom, output};

#[derive(clap::Args)]
pub struct Args {
    /// Spell it for the field varattr of a Torque mom's status
    #[arg(long)]
    varattr: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    // Starts on other nodes wait for this report, so invalid or untrusted settings must not stop
    // it.
    let (settings, fault) = call.settings_or_defaults();
    match &fault {
        Some(error) => output::complain(&format!("invalid settings: {}", text::message(error))),
        // Only valid settings show that no job has hidden GPUs to report on.
        None => call::drop_capabilities_unless_hiding_gpus(&settings)?,
    }
    let mom = AnyMom::detect(&settings);
    let node = PbsNode::of(mom.get())?;
    // On v1, only a trial write shows which GPUs a job can open, and a report must write nothing.
    // Without the capabilities, the GPUs are taken from the job's record.
    if (node.cgroups.as_ref()).is_none_or(|hierarchy| hierarchy.version != Version::V2) {
        privilege::drop_device_capabilities()?;
    }
    let local = node.all()?;
    let mut report = node.report_on(&local)?;
    node.add_ending(&mut report, &local);
    *report.tail = call.describe_host();
    report.tail.refusals = refusals::recent(&node.store);
    let mut line = report.to_string();
    if args.varattr {
        line = status::varattr(node.mom.home(), &line);
    }
    output::print(&(line + "\n"))?;
    Ok(Outcome::Fine)
}
