//! Repairs what an audit of this node finds, in the stages of `plan::Stage`.

mod escaped;
pub mod fences;
pub mod inspect;
mod limits;
mod plan;
mod read;
mod repair;
#[cfg(test)]
mod tests;

use anyhow::Result;
use cpusetctl_moms::PbsNode;
use serde::Serialize;

use self::plan::{Planned, Repair, Snapshot, Stage, plan_repairs};
use crate::{
    audit::{Finding, Kind},
    lifecycle::health,
    pbs::JobId,
    sys::syslog,
    text,
};

/// A job can fork faster than its processes are attached.
const MAX_ATTACH_PASSES: usize = 5;

/// One repair, as the admin is told of it.
#[derive(Debug, Serialize)]
pub struct Action {
    pub job: JobId,
    pub action: &'static str,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub struct Reconciler<'a> {
    pub node: &'a PbsNode<'a>,
    pub dry_run: bool,
    pub may_move: bool,
    /// Those made so far, which count even if `run` fails later.
    pub actions: Vec<Action>,
}

impl Reconciler<'_> {
    /// Returns what an audit finds afterwards.
    pub fn run(&mut self) -> Result<Vec<Finding>> {
        let node = self.node;
        if health::has_lost_scope_keeper(node)? {
            let revive =
                || health::revive_scope_keeper(node, node.settings.start_deadline()).map(|()| true);
            self.attempt(
                &JobId::none(),
                "revive",
                "the process that keeps cpusetctl.scope",
                revive,
            );
        }
        self.run_stage(Stage::Kernel, &read::without_server(node)?);

        let mut snapshot = read::with_server(node)?;
        for stage in [Stage::Store, Stage::Limits, Stage::Moves] {
            if (stage != Stage::Moves || self.may_move)
                && !self.run_stage(stage, &snapshot).is_empty()
            {
                snapshot = read::with_server(node)?;
            }
        }
        for pass in 0..MAX_ATTACH_PASSES {
            let stage = if pass == 0 {
                Stage::AttachAndPublish
            } else {
                Stage::AttachAgain
            };
            if !self.run_stage(stage, &snapshot).contains(&Tried::Done) {
                break;
            }
            snapshot = read::with_server(node)?;
        }
        let mut findings = snapshot.inspection.audit.findings;
        findings.retain(|finding| !self.is_left_to_the_mom(finding));
        Ok(findings)
    }

    /// A mom that publishes by itself shows a job's new layout at its next clean-up.
    fn is_left_to_the_mom(&self, finding: &Finding) -> bool {
        let gave_new_layout = |action: &Action| {
            action.job == finding.job
                && action.error.is_none()
                && matches!(action.action, "move" | "unfence")
        };
        let has_new_layout = !self.dry_run && self.actions.iter().any(gave_new_layout);
        self.node.mom.behaviour().republishes
            && (finding.kind == Kind::Unpublished
                || finding.kind == Kind::Mismatch && has_new_layout)
    }

    /// Returns how each repair went that was tried; a dry run tries none.
    fn run_stage(&mut self, stage: Stage, snapshot: &Snapshot) -> Vec<Tried> {
        let node = self.node;
        let mut tried = Vec::new();
        for Planned {
            job,
            repair,
            detail,
        } in plan_repairs(stage, snapshot)
        {
            let work = || repair::apply(node, &job, &repair, &snapshot.inspection.host);
            tried.extend(self.attempt(&job.id, verb(&repair), &detail, work));
        }
        tried
    }

    /// One job's trouble doesn't keep the others from being mended. `work` says whether its run was
    /// still there.
    fn attempt(
        &mut self,
        job: &JobId,
        action: &'static str,
        detail: &str,
        work: impl FnOnce() -> Result<bool>,
    ) -> Option<Tried> {
        let (tried, error) = match (!self.dry_run).then(work) {
            None => (None, None),
            Some(Ok(false)) => return Some(Tried::Done),
            Some(Ok(true)) => {
                syslog::info(&format!("job {job}: reconcile: {action}: {detail}"));
                (Some(Tried::Done), None)
            }
            Some(Err(error)) => {
                let message = text::message(&error);
                syslog::error(&format!("job {job}: reconcile can't {action}: {message}"));
                (Some(Tried::Failed), Some(message.replace("\n  ", "; ")))
            }
        };
        self.actions.push(Action {
            job: job.clone(),
            action,
            detail: detail.to_owned(),
            error,
        });
        tried
    }
}

#[derive(PartialEq)]
enum Tried {
    /// Or no longer needed.
    Done,
    Failed,
}

fn verb(repair: &Repair) -> &'static str {
    match repair {
        Repair::Reap(_) => "reap",
        Repair::Restore(_) => "restore",
        Repair::Limit(_) => "limit",
        Repair::HideGpus => "hide",
        Repair::RenewTicket | Repair::LetPass(_) => "readmit",
        Repair::RebuildRecord(_) => "rebuild",
        Repair::Move { .. } => "move",
        Repair::Unfence(_) => "unfence",
        Repair::Attach(_) => "attach",
        Repair::Publish(_) => "publish",
    }
}
