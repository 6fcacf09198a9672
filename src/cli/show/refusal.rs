//! Finds out which node has refused a job's start, and why. The job's comment has that only until
//! the server or a scheduler writes over it, so the nodes' reports are searched too.

use std::collections::HashMap;

use cpusetctl_pbs::{Flavor, Job, JobState, ServerNode, comment, report::Refusal};
use itertools::Itertools;

/// OpenPBS's server writes these words when it holds a job after 21 tries.
pub const GIVEN_UP: &str = "too many failed attempts to run";
/// OpenPBS's server and Torque's pbs_sched write these words over any comment.
const REJECTED: &str = "Execution server rejected request";
const MOST_SUSPECTS: usize = 3;

/// The refusals in the nodes' reports, and the nodes that a health check has taken out.
#[derive(Default)]
pub struct Evidence<'a> {
    refusals: HashMap<&'a str, Vec<(&'a str, &'a Refusal)>>,
    faults: Vec<(&'a str, &'a str)>,
}

impl<'a> Evidence<'a> {
    pub fn of(nodes: &'a [ServerNode]) -> Self {
        let refusals = nodes.iter().flat_map(|node| {
            let reports = node.status.report.iter().flatten();
            let refusals = reports.flat_map(|report| &report.tail.refusals);
            refusals.map(|refusal| (refusal.job.sequence(), (node.name.as_str(), refusal)))
        });
        let fault = |node: &'a ServerNode| Some((node.name.as_str(), node.fault()?));
        Self {
            refusals: refusals.into_group_map(),
            faults: nodes.iter().filter_map(fault).collect(),
        }
    }

    /// If the job's last start was refused, returns `HOST: CAUSE`. If no node tells the cause, returns
    /// where to look for it.
    pub fn refusal(&self, job: &Job) -> Option<String> {
        let in_comment = job.comment.as_deref().and_then(comment::refusal);
        (in_comment.map(str::to_owned))
            .or_else(|| self.reported(job))
            .or_else(|| is_refused_by_someone(job).then(|| self.where_to_look(job.flavor)))
    }

    fn reported(&self, job: &Job) -> Option<String> {
        let of_job = self.refusals.get(job.id.sequence())?.iter();
        let (host, refusal) = of_job
            .filter(|(_, refusal)| refusal.job.matches(&job.id) && is_of_last_start(refusal, job))
            .max_by_key(|(_, refusal)| (refusal.run, refusal.time))?;
        Some(format!("{host}: {}", refusal.cause))
    }

    fn where_to_look(&self, flavor: Flavor) -> String {
        if flavor == Flavor::OpenPbs {
            return "a node: on the server, tracejob tells which, and why".to_owned();
        }
        // A Torque mom whose health check fails turns a job away before any prologue runs.
        let suspects = self.faults.iter().take(MOST_SUSPECTS);
        let suspects = suspects.map(|(host, fault)| format!("; {host} is out of service: {fault}"));
        "a node: on the server, tracejob tells which; there, syslog or cpusetctl doctor tells why"
            .to_owned()
            + &suspects.collect::<String>()
    }
}

/// Whether any node's report could tell of a refusal of the job.
pub fn may_be_reported(job: &Job) -> bool {
    let is_waiting = matches!(job.state, JobState::Queued | JobState::Held);
    let may_have_been_tried = job.tries > 0 || is_shown_as_its_array(job);
    is_refused_by_someone(job)
        || is_waiting && may_have_been_tried
        || job.is_starting && job.tries > 1
}

/// OpenPBS shows a queued subjob with its array's comment, and without its own count of tries.
fn is_shown_as_its_array(job: &Job) -> bool {
    job.tries == 0 && job.id.sequence().contains('[')
}

fn is_of_last_start(refusal: &Refusal, job: &Job) -> bool {
    match refusal.run.filter(|_| !is_shown_as_its_array(job)) {
        // While the server is trying again, its count is one ahead.
        Some(run) => run == job.tries || job.is_starting && run.checked_add(1) == Some(job.tries),
        // Without a count, nothing shows whether a try that is under way has been refused too.
        None if job.is_on_nodes() => false,
        // Both servers keep the session of an earlier run, so a job that has none has never begun.
        None => job.session.is_none() || is_refused_by_someone(job),
    }
}

/// Whether the server's description alone shows that a start has failed.
fn is_refused_by_someone(job: &Job) -> bool {
    let own_comment = job
        .comment
        .as_deref()
        .filter(|_| !is_shown_as_its_array(job));
    let comment = own_comment.unwrap_or("");
    let is_retried = job.flavor == Flavor::OpenPbs && job.is_starting && job.tries > 1;
    comment.contains(REJECTED) || comment.contains(GIVEN_UP) || is_retried && job.session.is_none()
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::test_job;

    use super::*;

    /// The refusal of job 1.srv, where n1, n2 and so on report those `tails`.
    fn told(attributes: &str, comment: &str, tails: &[&str]) -> String {
        let node = |(tail, number): (&&str, u32)| {
            let mut node = ServerNode {
                name: format!("n{number}"),
                ..ServerNode::default()
            };
            node.status.report = Some(Ok(format!("v1;9;0;end;{tail};").parse().unwrap()));
            node
        };
        let nodes = Vec::from_iter(tails.iter().zip(1..).map(node));
        let mut pairs = vec![("comment", comment)];
        pairs.extend(attributes.split(' ').filter_map(|it| it.split_once('=')));
        let job = test_job(&pairs);
        let refusal = Evidence::of(&nodes).refusal(&job);
        assert!(refusal.is_none() || may_be_reported(&job), "{attributes}");
        refusal.unwrap_or_default()
    }

    #[test]
    fn on_openpbs_only_the_refusal_of_the_last_try_counts() {
        let tails = [
            "refused:1.srv/2/9/old",
            "refused:1.srv/3/5/new",
            "refused:1.far/4/9/other",
        ];
        for (attributes, expected) in [
            ("job_state=Q run_count=3", "n2: new"),
            ("job_state=H run_count=3", "n2: new"),
            ("job_state=R run_count=4 substate=41", "n2: new"),
            ("job_state=R run_count=4 substate=42 session_id=7", ""),
            ("job_state=Q run_count=4 session_id=7", ""),
        ] {
            assert_eq!(told(attributes, "", &tails), expected, "{attributes}");
        }
        assert!(told("job_state=H run_count=21", GIVEN_UP, &tails).contains("tracejob"));
    }

    #[test]
    fn of_an_arrays_queued_subjobs_only_the_one_that_a_node_reports_is_refused() {
        let mut node = ServerNode::default();
        node.status.report = Some(Ok("v1;9;0;end;refused:1[1].srv/1/9/why;".parse().unwrap()));
        let told = |id: &str| {
            let mut job = test_job(&[("job_state", "Q"), ("comment", REJECTED)]);
            job.id = id.parse().unwrap();
            assert!(may_be_reported(&job));
            Evidence::of(std::slice::from_ref(&node)).refusal(&job)
        };
        assert_eq!(
            [told("1[1].srv"), told("1[2].srv")],
            [Some(": why".to_owned()), None]
        );
    }

    #[test]
    fn on_torque_a_refusal_counts_until_the_job_has_begun() {
        let tails = ["refused:1.srv//9/new", "refused:1.srv//5/old"];
        let (never_ran, has_run) = (
            "job_state=Q start_count=2",
            "job_state=Q start_count=3 session_id=7",
        );
        assert_eq!(told(never_ran, "", &tails), "n1: new");
        assert_eq!(
            told(never_ran, "cpusetctl: refused on n3: why", &tails),
            "n3: why"
        );
        assert_eq!(told(has_run, "", &tails), "");
        assert_eq!(told("job_state=R start_count=3", "", &tails), "");
        assert_eq!(told(has_run, REJECTED, &tails), "n1: new");
    }

    #[test]
    fn a_job_that_torques_health_check_turned_away_is_told_of_the_broken_nodes() {
        let broken = ServerNode {
            name: "n1".to_owned(),
            message: "ERROR cpusetctl: bad; run cpusetctl doctor".into(),
            ..ServerNode::default()
        };
        let job = test_job(&[("job_state", "Q"), ("comment", REJECTED)]);
        let told = Evidence::of(&[broken]).refusal(&job).unwrap();
        assert!(
            told.ends_with("doctor tells why; n1 is out of service: bad"),
            "{told}"
        );
    }
}
