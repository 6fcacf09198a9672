//! `reconcile`: repairs what an audit of this node finds. It works in the stages of `plan::Stage`.
//! In each stage `read.rs` reads the node, `plan.rs` decides the repairs, and `repair.rs` makes
//! them.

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
use cpusetctl_inspect::audit::{Finding, Kind};
use cpusetctl_linux::{sys::syslog, text};
use cpusetctl_moms::{PbsNode, escaped::MAX_PASSES};
use cpusetctl_node::health;
use cpusetctl_pbs::JobId;
use serde::Serialize;

use self::plan::{Planned, Repair, Snapshot, Stage, plan_repairs};

/// One repair, as it is reported to the admin.
#[derive(Debug, Serialize)]
pub struct Action {
    pub job: JobId,
    pub action: &'static str,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub struct Reconciler<'a> {
    node: &'a PbsNode<'a>,
    dry_run: bool,
    may_move: bool,
    /// The repairs so far. They have to be reported even if `run` fails later.
    pub actions: Vec<Action>,
    /// The jobs that this call has given other CPUs or memory nodes.
    with_new_layout: Vec<JobId>,
}

impl<'a> Reconciler<'a> {
    /// `may_move` allows the repairs that change a running job's layout.
    pub fn new(node: &'a PbsNode<'a>, dry_run: bool, may_move: bool) -> Self {
        Self {
            node,
            dry_run,
            may_move,
            actions: Vec::new(),
            with_new_layout: Vec::new(),
        }
    }

    /// Makes the repairs, and returns what an audit still finds afterwards.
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
        for pass in 0..MAX_PASSES {
            let stage = if pass == 0 {
                Stage::AttachAndPublish
            } else {
                Stage::AttachAgain
            };
            let tried = self.run_stage(stage, &snapshot);
            if tried.iter().all(|&each| each == Tried::Failed) {
                break;
            }
            snapshot = read::with_server(node)?;
        }
        let mut findings = snapshot.inspection.audit.findings;
        findings.retain(|finding| !self.is_left_to_the_mom(finding));
        Ok(findings)
    }

    /// Whether the mom will mend that finding by itself. OpenPBS's hook publishes every job's
    /// layout at its next periodic event.
    fn is_left_to_the_mom(&self, finding: &Finding) -> bool {
        let has_new_layout = self.with_new_layout.contains(&finding.job);
        self.node.mom.behaviour().republishes
            && (finding.kind == Kind::Unpublished
                || finding.kind == Kind::Mismatch && has_new_layout)
    }

    /// Plans and makes the repairs of one stage. Returns how each attempt went. A dry run makes no
    /// attempt.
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
            let result = self.attempt(&job.id, verb(&repair), &detail, work);
            if result == Some(Tried::Done)
                && matches!(repair, Repair::Move { .. } | Repair::Unfence(_))
            {
                self.with_new_layout.push(job.id);
            }
            tried.extend(result);
        }
        tried
    }

    /// Makes one repair, and adds it to `actions`. An error is only noted, so that one job's
    /// trouble doesn't keep the other jobs from being repaired. `work` returns false if the repair
    /// is no longer needed.
    fn attempt(
        &mut self,
        job: &JobId,
        action: &'static str,
        detail: &str,
        work: impl FnOnce() -> Result<bool>,
    ) -> Option<Tried> {
        let (tried, error) = match (!self.dry_run).then(work) {
            None => (None, None),
            Some(Ok(false)) => return Some(Tried::NoLongerNeeded),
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

#[derive(Clone, Copy, PartialEq)]
enum Tried {
    Done,
    /// The run that the repair was for has gone or changed meanwhile.
    NoLongerNeeded,
    Failed,
}

/// The repair's name in the output.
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
