//! `cpusetctl health`: one line for `$node_check_script` or NHC.

use anyhow::Result;
use cpusetctl_linux::sys::{background, privilege};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::{
    health::{self, Health},
    memory::samples,
    privacy,
};
use serde_json::json;

use super::{Call, OVERTIME, Outcome, moms::AnyMom, output};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    background::die_after(health::TIME_LIMIT + OVERTIME);
    let fault = match call.settings_for_a_start() {
        Ok(settings) => {
            let settings = settings.for_any_queue();
            let mom = AnyMom::detect(&settings);
            let node = &PbsNode::of(mom.get())?;
            let health = Health::within(health::TIME_LIMIT, node);
            // These chores are done here because the mom runs `health` about once a minute, and
            // runs no other command so often.
            if privilege::is_root() {
                let _ = samples::take(node);
                privacy::follow_setting(node);
            }
            health.repair_and_find_fault()
        }
        Err(_) => Some(health::INVALID_SETTINGS.to_owned()),
    };
    match (&fault, args.json) {
        (_, true) => output::json(&json!({ "healthy": fault.is_none(), "fault": fault }))?,
        (Some(fault), _) => {
            output::print(&format!("ERROR cpusetctl: {fault}; run cpusetctl doctor\n"))?
        }
        (None, _) => output::print("OK\n")?,
    }
    Ok(if fault.is_some() {
        Outcome::Findings
    } else {
        Outcome::Fine
    })
}
