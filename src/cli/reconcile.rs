//! `cpusetctl reconcile`

use anyhow::Result;
use cpusetctl_moms::PbsNode;
use serde_json::json;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{
    audit::Finding,
    placement::Mode,
    problem::ErrorKind,
    reconcile::{Action, Reconciler},
    sys::privilege,
};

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
    let settings = call.settings()?.for_any_queue();
    if args.may_move && settings.mode == Mode::Observe {
        return Err(ErrorKind::Input.error(
            "observe mode confines no job, so --move has nowhere to put one",
            "set mode to \"exact\" or \"align\" first",
        ));
    }
    let mom = AnyMom::detect(&settings);
    let mut reconciler = Reconciler {
        node: &PbsNode::of(mom.get())?,

        dry_run: args.dry_run,
        may_move: args.may_move,
        actions: Vec::new(),
    };
    let left = reconciler.run();
    let (actions, findings) = (&reconciler.actions, left.as_deref().unwrap_or_default());
    if args.json {
        output::json(
            &json!({ "dry_run": args.dry_run, "actions": actions, "findings": left.as_ref().ok() }),
        )?;
    } else {
        let action = |Action {
                          job,
                          action,
                          detail,
                          error,
                      }: &Action| match error {
            Some(error) => format!("job {job}: can't {action}: {error}\n"),
            None => format!(
                "job {job}: {}{action}: {detail}\n",
                if args.dry_run { "would " } else { "" }
            ),
        };
        let is_left = |finding: &&Finding| {
            !args.dry_run || actions.iter().all(|action| action.job != finding.job)
        };
        let finding = |finding: &Finding| {
            format!(
                "job {}: left {}\n  mend it with: {}\n",
                finding.job,
                finding.kind.name(),
                finding.cure
            )
        };
        let text: String = actions
            .iter()
            .map(action)
            .chain(findings.iter().filter(is_left).map(finding))
            .collect();
        output::print(if text.is_empty() && left.is_ok() {
            "Nothing to repair.\n"
        } else {
            &text
        })?;
    }
    let findings = left?;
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
