//! The part of `show` about other hosts, from what the server and the nodes' reports say. Pure.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::output::{self, ALARM, Ink, cell, known},
    pbs::{Detail, Flavor, Job, JobId, ServerNode, Shown, comment, report::Report, short_name},
    sets::{Cpus, Gpus, Mems, Slots},
    text::printable,
};

/// One host of a job; or, without a host, a job that is on none.
#[derive(Serialize)]
pub struct Part {
    id: JobId,
    pub host: Option<String>,
    user: Option<String>,
    state: Option<String>,
    status: &'static str,
    /// `HOST: CAUSE`
    refusal: Option<String>,
    slots: Option<Slots>,
    published: Option<Cpus>,
    cpus: Option<Cpus>,
    mems: Option<Mems>,
    gpus: Option<Gpus>,
    /// Whose word those three are: `kernel` or `server`.
    source: &'static str,
    /// That of the node's report, in seconds.
    age: Option<u64>,
    verdict: &'static str,
    #[serde(skip)]
    shown: Shown,
}

/// OpenPBS's server and Torque's pbs_sched write these words over any comment. Only OpenPBS's
/// server logs ours.
fn refusal(job: &Job) -> Option<&str> {
    let text = job.comment.as_deref()?;
    let is_rejected = [
        "Execution server rejected request",
        "too many failed attempts to run",
    ]
    .iter()
    .any(|words| text.contains(words));
    let in_log = match job.flavor {
        Flavor::OpenPbs => "a node: on the server, tracejob tells which, and why",
        Flavor::Torque => {
            "a node: on the server, tracejob tells which; there, syslog or cpusetctl doctor tells why"
        }
    };
    comment::refusal(text).or(is_rejected.then_some(in_log))
}

pub fn status(job: &Job) -> &'static str {
    match job.state.as_str() {
        "S" | "U" => "suspended",
        "C" | "F" | "X" => "ended",
        _ if job.is_on_nodes() => "running",
        _ if refusal(job).is_some() => "refused",
        _ => "queued",
    }
}

pub fn parts<'a>(jobs: impl Iterator<Item = &'a Job>, nodes: &[ServerNode], now: u64) -> Vec<Part> {
    let report =
        |node: &'_ ServerNode| Some((short_name(&node.name), node.status.report.clone()?.ok()?));
    let reports: HashMap<_, Report> = nodes.iter().filter_map(report).collect();
    let mut parts = Vec::new();
    for job in jobs {
        if !job.is_on_nodes() || job.exec_host.0.is_empty() {
            parts.push(Part::of(job));
            continue;
        }
        for ((host, shown), gpus) in job.exec_host.0.iter().zip(job.shown()).zip(job.gpus()) {
            // `pbsnodes` has the slots, but not a layout that would overrule them.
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
                ..Part::of(job)
            };
            // An older report would be of an earlier run.
            let report = reports.get(&short_name(&host.name));
            if let Some(report) = report.filter(|report| Some(report.time) >= job.start_time) {
                part.take_kernels_word(report, now);
            }
            parts.push(part);
        }
    }
    parts
}

impl Part {
    fn of(job: &Job) -> Self {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Self {
            id: job.id.clone(),
            host: None,
            user: known(&job.user),
            state: known(&job.state),
            status: status(job),
            refusal: refusal(job).filter(|_| !job.is_on_nodes()).and_then(known),
            slots: None,
            published: None,
            cpus: None,
            mems: None,
            gpus: None,
            source: "server",
            age: None,
            verdict: "unchecked",
            shown: Shown::Nothing,
        }
    }

    fn take_kernels_word(&mut self, report: &Report, now: u64) {
        let found = report.jobs.iter().find(|job| job.id.matches(&self.id));
        let Some(job) = found.filter(|job| !job.flags.not_ready) else {
            return;
        };
        self.verdict = match &self.shown {
            _ if job.cpus.is_empty() => "unconfined",
            Shown::Nothing => "unchecked",
            shown if *shown.cpus().unwrap_or(&report.cpus) == job.cpus => "ok",
            _ => "mismatch",
        };
        let is_confined = !job.cpus.is_empty();
        self.cpus = is_confined.then(|| job.cpus.clone());
        self.mems = is_confined.then(|| job.mems.clone());
        self.gpus = job.gpus.clone().or(self.gpus.take());
        (self.source, self.age) = ("kernel", Some(now.saturating_sub(report.time)));
    }

    fn row(&self, ink: Ink) -> Option<Vec<String>> {
        let word = match (self.age, self.verdict) {
            (None, _) => "the server's".to_owned(),
            (Some(age), "mismatch") => {
                let shown = self.shown.cpus().map_or("all".to_owned(), cell);
                ink.paint(
                    ALARM,
                    &format!("the kernel's, {age} s ago; the server shows {shown}"),
                )
            }
            (Some(age), _) => format!("the kernel's, {age} s ago"),
        };
        let cpus = match (&self.cpus, &self.shown) {
            _ if self.verdict == "unconfined" => "unconfined".to_owned(),
            (None, Shown::WholeNode) => "all".to_owned(),
            (cpus, _) => known(cpus.as_ref(), cell),
        };
        Some(vec![
            cell(&self.id),
            known(self.user.as_ref(), cell),
            self.status.to_owned(),
            cell(self.host.as_ref()?),
            cpus,
            known(self.mems.as_ref(), cell),
            known(self.gpus.as_ref(), cell),
            word,
        ])
    }

    fn sentence(&self) -> String {
        let words = match (self.status, self.state.as_deref()) {
            ("ended", _) => "has ended; cpusetctl history on its nodes tells what it used",
            ("running" | "suspended", _) => "is on its way to its nodes",
            (_, Some("H")) => "is held, and has no CPUs yet",
            _ => "is queued, and has no CPUs yet",
        };
        let refusal = self
            .refusal
            .iter()
            .map(|why| format!(". Its start was refused on {why}"));
        printable(&format!(
            "job {} {words}{}",
            self.id,
            refusal.collect::<String>()
        )) + "\n"
    }
}

pub fn text(ink: Ink, parts: &[Part]) -> Result<String> {
    let rows: Vec<_> = parts.iter().filter_map(|part| part.row(ink)).collect();
    let mut text = match rows.is_empty() {
        true => String::new(),
        false => output::table("JOB\tUSER\tSTATE\tHOST\tCPUS\tMEMS\tGPUS\tWHOSE WORD", rows)?,
    };
    text.extend(
        parts
            .iter()
            .filter(|part| part.host.is_none())
            .map(Part::sentence),
    );
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pbs::test_job;

    #[test]
    fn a_refusal_that_pbs_sched_wrote_over_is_traced_on_the_node() {
        let comment =
            "Not Running - PBS Error: Execution server rejected request MSG=cannot send job to mom";
        let job = test_job(&[("job_state", "Q"), ("comment", comment)]);
        assert!(refusal(&job).unwrap().contains("cpusetctl doctor"));
    }

    #[test]
    fn a_report_counts_if_it_has_the_run_ready_and_then_overrules_the_server() {
        let running = [
            ("job_state", "R"),
            ("exec_host", "n1/0-1"),
            ("start_time", "100"),
        ];
        for (report, expected) in [
            ("v1;110;0-7;@srv;1:0-1/0/;end", ("kernel", "ok", "0-1")),
            (
                "v1;110;0-7;@srv;1:4-5/1/;end",
                ("kernel", "mismatch", "4-5"),
            ),
            ("v1;110;0-7;@srv;1://u;end", ("kernel", "unconfined", "")),
            (
                "v1;90;0-7;@srv;1:4-5/1/;end",
                ("server", "unchecked", "0-1"),
            ),
            (
                "v1;110;0-7;@srv;1:4-5/1/n;end",
                ("server", "unchecked", "0-1"),
            ),
            (
                "v1;110;0-7;@srv;2:4-5/1/;end",
                ("server", "unchecked", "0-1"),
            ),
        ] {
            let mut node = ServerNode {
                name: "n1.example.org".to_owned(),
                ..ServerNode::default()
            };
            node.status.report = Some(Ok(report.parse().unwrap()));
            let part = parts([&test_job(&running)].into_iter(), &[node], 120).remove(0);
            let cpus = part.cpus.unwrap_or_default().to_string();
            assert_eq!((part.source, part.verdict, &*cpus), expected, "{report}");
        }
    }
}
