//! The part of `show` that is about other hosts. It goes by what the server shows and what the
//! nodes have reported, and does no I/O.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use cpusetctl_inspect::audit::{
    self, Cpuset, Finding, KernelSide, Kind, Scope, ServerSide, Sighting,
};
use cpusetctl_linux::{
    sets::{Cpus, Gpus, Mems, Slots},
    text::{self, printable},
};
use cpusetctl_pbs::{
    Detail, Flavor, Job, JobId, JobState, ServerNode, Shown, comment, report, same_host, short_name,
};
use serde::Serialize;

use super::{
    refusal::{Evidence, GIVEN_UP},
    status::Status,
};
use crate::cli::output::{self, ALARM, Ink, cell, known};

/// A job on one of its hosts. A job that is on no host has a single `Part`, whose `host` is `None`.
#[derive(Serialize)]
pub struct Part {
    pub id: JobId,
    pub host: Option<String>,
    user: Option<String>,
    #[serde(rename = "state")]
    state_letter: Option<String>,
    #[serde(skip)]
    state: JobState,
    status: Status,
    /// Where and why the job's start was refused, as `HOST: CAUSE`.
    refusal: Option<String>,
    /// For a job that waits: the comment that the scheduler, the server or an admin has given it.
    comment: Option<String>,
    slots: Option<Slots>,
    published: Option<Cpus>,
    cpus: Option<Cpus>,
    mems: Option<Mems>,
    gpus: Option<Gpus>,
    /// Where `cpus`, `mems` and `gpus` come from: `kernel` or `server`.
    source: &'static str,
    /// The age of the node's report, in seconds.
    age: Option<u64>,
    verdict: &'static str,
    #[serde(skip)]
    shown: Shown,
    /// What `audit` has found, in words.
    #[serde(skip)]
    complaint: Option<String>,
    /// The kernel's side is unknown because Torque has cut the node's report short.
    #[serde(skip)]
    has_cut_report: bool,
}

/// Describes each job on each of its hosts. The verdicts are those that `audit --cluster` would
/// give for these jobs and nodes.
pub fn parts(jobs: &[&Job], nodes: &[ServerNode], now: u64) -> Vec<Part> {
    let scope = Scope::Cluster { now };
    let shown = ServerSide {
        jobs: &mut jobs.iter().copied().cloned().collect(),
        nodes,
        unknown: &[],
    };
    let audit = audit::compare(shown, &KernelSide::reported(nodes, &[], &scope), &scope);
    let sightings: HashMap<_, _> = audit
        .sightings
        .iter()
        .map(|seen| ((&seen.job, short_name(&seen.host)), seen))
        .collect();
    let unchecked = audit.unchecked_nodes.iter();
    let cut_hosts: HashSet<_> = unchecked
        .filter(|node| node.reason == report::CUT_SHORT)
        .map(|node| short_name(&node.host))
        .collect();
    let (mut parts, evidence) = (Vec::new(), Evidence::of(nodes));
    for &job in jobs {
        let reported_by = |host: &str| sightings.get(&(&job.id, short_name(host)));
        // On Torque, a job's first host is the last to get ready, so its report proves that the job
        // has begun. On OpenPBS, the first host is ready before another host can refuse the job.
        let first_host = job.exec_host.0.first();
        let has_begun = job.flavor == Flavor::Torque
            && first_host
                .and_then(|host| reported_by(&host.name))
                .is_some_and(|reported| {
                    !reported.cpuset.cpus.is_empty() || reported.cpuset.flags.unconfined
                });
        let refusal = evidence.refusal(job);
        let status = Status::given(job, has_begun, refusal.is_some());
        if !job.is_on_nodes() || first_host.is_none() || status == Status::Refused {
            parts.push(Part {
                refusal: refusal.filter(|_| status == Status::Refused || !job.is_on_nodes()),
                comment: reason_to_wait(job),
                ..Part::of(job, status)
            });
            continue;
        }
        let findings: Vec<_> = audit.findings_about(&job.id).collect();
        for ((host, shown), gpus) in job.exec_host.0.iter().zip(job.shown()).zip(job.gpus()) {
            // `pbsnodes` shows a job's slots, but can't show a published layout that overrules
            // them.
            let shown = if job.detail == Detail::NodeList {
                Shown::Nothing
            } else {
                shown
            };
            let (published, mems) = match &shown {
                Shown::Published { cpus, mems } => (Some(cpus.clone()), mems.clone()),
                _ => (None, None),
            };
            let mut part = Part {
                host: Some(host.name.clone()),
                slots: (job.flavor == Flavor::Torque).then(|| host.slots.clone()),
                cpus: shown.cpus().cloned(),
                published,
                mems,
                gpus,
                shown,
                has_cut_report: cut_hosts.contains(&short_name(&host.name)),
                ..Part::of(job, status)
            };
            if let Some(reported) = reported_by(&host.name) {
                part.use_report(reported);
            }
            if let Some(finding) = findings.iter().find(|it| same_host(&it.host, &host.name)) {
                part.verdict = finding.kind.name();
                part.complaint = Some(complaint(finding, &job.id));
            }
            parts.push(part);
        }
    }
    parts
}

/// The comment of a job that waits, unless it is left over from a start.
fn reason_to_wait(job: &Job) -> Option<String> {
    const OF_A_START: [&str; 3] = ["Job started on", "Job run at", "Job was sent for execution"];
    let text = comment::of_others(job.comment.as_deref()?);
    let is_waiting = matches!(job.state, JobState::Queued | JobState::Held);
    let is_left_over = OF_A_START.iter().any(|words| text.starts_with(words));
    (is_waiting && !is_left_over && !text.is_empty()).then_some(text)
}

fn complaint(finding: &Finding, id: &JobId) -> String {
    let detail = match finding.kind {
        Kind::Mismatch if finding.server != finding.kernel => {
            format!("the server shows {}", finding.server)
        }
        Kind::Overlap if !finding.job.matches(id) => format!("shares CPUs with {}", finding.job),
        _ => finding.detail(),
    };
    let gap = if detail.is_empty() { "" } else { ": " };
    format!("{}{gap}{detail}", finding.kind.name())
}

impl Part {
    fn of(job: &Job, status: Status) -> Self {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Self {
            id: job.id.clone(),
            host: None,
            user: known(&job.user),
            state_letter: known(&job.state_letter),
            state: job.state,
            status,
            refusal: None,
            comment: None,
            slots: None,
            published: None,
            cpus: None,
            mems: None,
            gpus: None,
            source: "server",
            age: None,
            verdict: "unchecked",
            shown: Shown::Nothing,
            complaint: None,
            has_cut_report: false,
        }
    }

    fn use_report(&mut self, reported: &Sighting) {
        let Cpuset {
            cpus, mems, gpus, ..
        } = &reported.cpuset;
        let is_confined = !cpus.is_empty();
        self.cpus = is_confined.then(|| cpus.clone());
        self.mems = is_confined.then(|| mems.clone());
        self.gpus = gpus.as_deref().cloned().or(self.gpus.take());
        (self.source, self.age) = ("kernel", Some(reported.age));
        if reported.is_checked {
            self.verdict = "ok";
        }
    }

    fn row(&self, ink: Ink) -> Option<Vec<String>> {
        let source = match self.age {
            None => "the server's".to_owned(),
            Some(age) => format!("the kernel's, {age} s ago"),
        };
        let word = match &self.complaint {
            Some(complaint) => ink.paint(ALARM, &format!("{source}; {complaint}")),
            None => source,
        };
        let cpus = match (&self.cpus, &self.shown) {
            _ if self.verdict == "unconfined" => "unconfined".to_owned(),
            (None, Shown::WholeNode) => "all".to_owned(),
            (cpus, _) => known(cpus.as_ref(), cell),
        };
        Some(vec![
            cell(&self.id),
            known(self.user.as_ref(), cell),
            self.status.name(),
            cell(self.host.as_ref()?),
            cpus,
            known(self.mems.as_ref(), cell),
            known(self.gpus.as_ref(), cell),
            word,
        ])
    }

    /// The lines that stand in for the table's row, for a job that is on no host.
    fn sentence(&self) -> String {
        let words = match (self.status, self.state) {
            (Status::Ended, _) => {
                "has ended; cpusetctl history --job with its id tells how, and what it used"
            }
            (Status::Refused, JobState::Running | JobState::Exiting) => {
                "has not begun, and the server is trying again"
            }
            (Status::Starting | Status::Running | Status::Suspended, _) => {
                "is on its way to its nodes"
            }
            (Status::Exiting, _) => "is exiting",
            (_, JobState::Moved) => "has moved to another server",
            (_, JobState::Held) => "is held, and has no CPUs yet",
            _ => "is queued, and has no CPUs yet",
        };
        let refusal = self
            .refusal
            .iter()
            .map(|why| format!(". Its start was refused on {why}"));
        let mut lines = vec![format!(
            "job {} {words}{}",
            self.id,
            refusal.collect::<String>()
        )];
        if let Some(comment) = &self.comment {
            lines.push(format!("  its comment: {comment}"));
            if self.state == JobState::Held && comment.contains(GIVEN_UP) {
                let id = text::shell_word(self.id.as_str());
                lines.push(format!(
                    "  once the cause is mended, an admin releases it with: qrls -h s {id}"
                ));
            }
        }
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}

pub fn text(ink: Ink, parts: &[Part]) -> Result<String> {
    let rows: Vec<_> = parts.iter().filter_map(|part| part.row(ink)).collect();
    let mut text = match rows.is_empty() {
        true => String::new(),
        false => output::table("JOB\tUSER\tSTATE\tHOST\tCPUS\tMEMS\tGPUS\tSOURCE", rows)?,
    };
    text.extend(
        parts
            .iter()
            .filter(|part| part.host.is_none())
            .map(Part::sentence),
    );
    if parts.iter().any(|part| part.has_cut_report) {
        text += &format!("note: {}\n", report::CURE_FOR_CUT);
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::test_job;

    use super::*;

    /// The source, verdict and CPUs that are shown for job 1. It has had slots 0-1 of n1 since time
    /// 100.
    fn told(comment: &str, report: &str, now: u64) -> String {
        let job = test_job(&[
            ("job_state", "R"),
            ("exec_host", "n1/0-1"),
            ("start_time", "100"),
            ("session_id", "7"),
            ("comment", comment),
        ]);
        let mut node = ServerNode {
            name: "n1.example.org".to_owned(),
            jobs: vec![("2.srv".parse().unwrap(), "2".parse().unwrap())],
            ..ServerNode::default()
        };
        node.status.report = Some(Ok(format!("v1;{report};end").parse().unwrap()));
        let part = parts(&[&job], &[node], now).remove(0);
        let cpus = part.cpus.unwrap_or_default();
        format!("{} {} {cpus}", part.source, part.verdict)
    }

    #[test]
    fn a_waiting_job_is_told_with_the_comment_that_says_why() {
        let told = |state, comment| {
            let job = test_job(&[("job_state", state), ("comment", comment)]);
            parts(&[&job], &[], 0)[0].sentence()
        };
        let queued = "job 1.srv is queued, and has no CPUs yet\n";
        assert_eq!(
            told("Q", "cpuset n1:0 memset n1:0 | Not Running: no \x1b room"),
            format!("{queued}  its comment: Not Running: no \\u{{1b}} room\n")
        );
        assert_eq!(told("Q", "Job run at Sun Jan 03 on (n1:ncpus=1)"), queued);
        assert!(!told("C", "Not Running: no room").contains("room"));
        assert!(told("H", GIVEN_UP).ends_with("qrls -h s 1.srv\n"));
    }

    #[test]
    fn a_report_counts_if_it_has_the_run_ready_and_then_overrules_the_server() {
        for (report, now, expected) in [
            ("110;0-7;@srv;1:0-1/0/", 120, "kernel ok 0-1"),
            ("110;0-7;@srv;1:4-5/1/", 120, "kernel mismatch 4-5"),
            ("110;0-7;@srv;1://u", 120, "kernel unconfined "),
            ("90;0-7;@srv;1:4-5/1/", 120, "server unchecked 0-1"),
            ("110;0-7;@srv;1:4-5/1/n", 120, "server unchecked 0-1"),
            ("110;0-7;@srv;2:4-5/1/", 120, "server unchecked 0-1"),
            ("110;0-7;@srv;1:0-1/0/", 999, "server unchecked 0-1"),
        ] {
            assert_eq!(told("", report, now), expected, "{report}");
        }
    }

    #[test]
    fn a_job_on_the_right_cpus_is_not_ok_where_an_audit_finds_something_else() {
        const LAYOUT: &str = "cpuset n1:0-1 memset n1:0";
        for (comment, jobs, verdict) in [
            (LAYOUT, "1:0-1/0/p", "ok"),
            (LAYOUT, "1:0-1/1/p", "mismatch"),
            ("", "1:0-1/0/p", "unpublished"),
            ("", "1:0-1/0/m", "limit"),
            ("", "1:0-1/0//3", "gpus"),
            ("", "1:0-1/0/;2:1/0/", "overlap"),
        ] {
            let told = told(comment, &format!("110;0-7;@srv;{jobs}"), 120);
            assert_eq!(told, format!("kernel {verdict} 0-1"), "{jobs}");
        }
    }
}
