//! `cpusetctl health`: one line for `$node_check_script` or NHC.

use anyhow::Result;
use cpusetctl_linux::sys::{
    Deadline,
    background::{self, Background},
    privilege,
};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::{
    Node,
    health::{self, Health},
    history::share,
    memory::samples,
    privacy,
};
use serde_json::json;

use super::{Call, OVERTIME, Outcome, moms::AnyMom, output};

/// Sampling this many jobs takes about as long as starting a child process.
const FEW_JOBS: usize = 16;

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
            let deadline = Deadline::after(health::TIME_LIMIT);
            let fault = Health::within(health::TIME_LIMIT, node).repair_and_find_fault();
            let fault = fault.or_else(|| {
                let cause = node.mom.why_no_job_comes(node, deadline)?;
                Some(format!("this node can take no job: {cause}"))
            });
            // These chores are done here because the mom runs `health` about once a minute, and
            // runs no other command so often.
            if privilege::is_root() {
                privacy::follow_setting(node);
                sample_memory(node);
                node.survey_gpus_later();
                share::send_later(node);
            }
            fault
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

/// Samples the jobs' memory. The mom doesn't need the result, so with many jobs the work is left to
/// a child that nobody waits for. A sample that fails is taken at the next check.
fn sample_memory(node: &Node) {
    let sample = || drop(samples::take(node));
    if node
        .store
        .recorded_ids()
        .is_ok_and(|ids| ids.len() > FEW_JOBS)
    {
        let _ = Background::start(None, || {
            background::die_after(health::TIME_LIMIT);
            sample();
        });
    } else {
        sample();
    }
}
