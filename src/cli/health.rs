//! `cpusetctl health`: one line for `$node_check_script` or NHC.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{doctor, node::Node, sys::Deadline};

/// pbs_mom does nothing else while it waits, and NHC gives a check 5 s.
const TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let fault = match call.settings() {
        Ok(settings) => {
            doctor::health(&Node { deadline: Deadline::after(TIME_LIMIT), ..Node::open(settings) })
        }
        Err(_) => Some("the settings are invalid".to_owned()),
    };
    match (&fault, args.json) {
        (_, true) => output::json(&json!({ "healthy": fault.is_none(), "fault": fault }))?,
        (Some(fault), _) => output::print(&format!("ERROR cpusetctl: {fault}; run cpusetctl doctor\n"))?,
        (None, _) => output::print("OK\n")?,
    }
    Ok(if fault.is_some() { Outcome::Findings } else { Outcome::Fine })
}
