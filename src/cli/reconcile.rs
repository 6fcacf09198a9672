//! `cpusetctl reconcile`

use anyhow::Result;
use cpusetctl_inspect::audit::Finding;
use cpusetctl_linux::{problem::ErrorKind, sys::privilege};
use cpusetctl_moms::PbsNode;
use cpusetctl_place::Mode;
use serde_json::json;

use super::{Call, Outcome, call, moms::AnyMom, output};
use crate::reconcile::{Action, Reconciler};

#[derive(clap::Args)]
pub struct Args {
    /// Show the repairs, and make none
    #[arg(long)]
    dry_run: bool,
    /// Also give running jobs another layout where that is the only repair
    #[arg(long = "move")]
    may_move: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    if !args.dry_run {
        privilege::require_root("reconcile")?;
    }
    let settings = call.settings()?;
    call::drop_capabilities_unless_hiding_gpus(&settings)?;
    let settings = settings.for_any_queue();
    if args.may_move && settings.mode == Mode::Observe {
        return Err(ErrorKind::Input.error(
            "observe mode confines no job, so --move has nowhere to put one",
            "set mode to \"exact\" or \"align\" first",
        ));
    }
    let mom = AnyMom::detect(&settings);
    let node = &PbsNode::of(mom.get())?;
    let mut reconciler = Reconciler::new(node, args.dry_run, args.may_move);
    let left = reconciler.run();
    let (actions, findings) = (&reconciler.actions, left.as_deref().unwrap_or_default());
    if args.json {
        output::json(
            &json!({ "dry_run": args.dry_run, "actions": actions, "findings": left.as_ref().ok() }),
        )?;
    } else {
        // After a dry run every finding is still there, so those of a job with a planned repair are
        // left out.
        let is_left = |finding: &&Finding| {
            !args.dry_run || actions.iter().all(|action| action.job != finding.job)
        };
        let text: String = actions
            .iter()
            .map(|action| action_line(action, args.dry_run))
            .chain(findings.iter().filter(is_left).map(finding_lines))
            .collect();
        output::print(if text.is_empty() && left.is_ok() {
            "Nothing to repair.\n"
        } else {
            &text
        })?;
    }
    let findings = left?;
    // A failed repair usually leaves a finding, and gives status 1. A failure that leaves none must
    // not pass for a success.
    let is_explained = |action: &Action| findings.iter().any(|finding| finding.job == action.job);
    if actions
        .iter()
        .any(|action| action.error.is_some() && !is_explained(action))
    {
        return Err(ErrorKind::Node.error("a repair failed", "see its line above"));
    }
    Ok(
        if findings.is_empty() && (actions.is_empty() || !args.dry_run) {
            Outcome::Fine
        } else {
            Outcome::Findings
        },
    )
}

fn action_line(done: &Action, dry_run: bool) -> String {
    let (job, action, detail) = (&done.job, done.action, &done.detail);
    match &done.error {
        Some(error) => format!("job {job}: can't {action}: {error}\n"),
        None if dry_run => format!("job {job}: would {action}: {detail}\n"),
        None => format!("job {job}: {action}: {detail}\n"),
    }
}

fn finding_lines(finding: &Finding) -> String {
    let (job, kind, cure) = (&finding.job, finding.kind.name(), &finding.cure);
    format!("job {job}: left {kind}\n  mend it with: {cure}\n")
}
