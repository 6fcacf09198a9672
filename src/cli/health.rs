//! `cpusetctl health`: one line for `$node_check_script` or NHC.

use anyhow::Result;
use serde_json::json;

use super::{Call, OVERTIME, Outcome, moms::AnyMom, output};
use crate::{
    lifecycle::{
        Jobs,
        health::{self, Health},
        memory::samples,
        privacy,
    },
    sys::{background, privilege},
};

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
            let (jobs, mom) = (Jobs::on_this_node(&settings)?, AnyMom::detect(&settings));
            let health = Health::within(health::TIME_LIMIT, &jobs, mom.get(), &settings);
            // The mom calls this every minute or so, and nothing else as often.
            if privilege::is_root() {
                let _ = samples::take(&jobs);
                privacy::follow_setting(&jobs, &settings);
            }
            health.fault()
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
