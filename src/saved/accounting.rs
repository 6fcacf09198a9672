//! A line of either server's accounting log: `03/02/2024 08:30:05;E;119.head;user=bob queue=batch …`.

use std::collections::HashMap;

use anyhow::Result;
use compact_str::CompactString;

use super::{Line, Saved};
use crate::pbs::{Attributes, Job};

/// A time, and the name of a file that grep has put before it.
const LONGEST_START: usize = 256;

/// The jobs that run at the end of the logs. Files can come in any order.
#[derive(Debug, Default)]
pub(super) struct Log {
    pub lines: usize,
    running: HashMap<CompactString, Job>,
    /// When each job's last run that has ended began.
    ended: HashMap<CompactString, u64>,
}

/// Whether the line was a record.
pub(super) fn feed(line: &Line, saved: &mut Saved) -> bool {
    let start = &line.text.as_bytes()[..line.text.len().min(LONGEST_START)];
    let may_be_one = !line.is_continued && memchr::memchr(b';', start).is_some();
    let Some(record) = may_be_one
        .then(|| AccountingRecord::of(line.text))
        .flatten()
    else {
        return false;
    };
    saved.is_idle = true;
    saved.log.lines += 1;
    if let Err(error) = saved.log.add(&record) {
        saved.reject(&error);
    }
    true
}

impl Log {
    fn add(&mut self, record: &AccountingRecord) -> Result<()> {
        let start = || {
            record
                .attributes(|name| name == "start")
                .get("start")
                .parse()
                .ok()
        };
        match record.kind {
            // Started, restarted from a checkpoint, or going on with fewer vnodes.
            "S" | "T" | "c" => {
                let mut job = Job::from_attributes(record.attributes(Job::wants))?;
                (job.user, job.state) = (record.user().unwrap_or("").into(), "R".into());
                (job.start_time, job.exec_gpus) = (start(), None);
                let is_over = self
                    .ended
                    .get(record.id)
                    .is_some_and(|&last| job.start_time.is_some_and(|start| start <= last));
                let is_older = self
                    .running
                    .get(record.id)
                    .is_some_and(|known| known.start_time > job.start_time);
                if !(is_over || is_older || job.exec_host.0.is_empty()) {
                    self.running.insert(record.id.into(), job);
                }
            }
            // Ended, rerun, aborted, or checkpointed and held.
            "E" | "R" | "A" | "C" => {
                let start = start().filter(|&start| start > 0);
                let is_later = |job: &Job| start.is_some() && job.start_time > start;
                if !self.running.get(record.id).is_some_and(is_later) {
                    self.running.remove(record.id);
                }
                let last = self.ended.entry(record.id.into()).or_default();
                *last = start.unwrap_or(0).max(*last);
            }
            // OpenPBS's suspension and resumption.
            "z" | "r" => {
                if let Some(job) = self.running.get_mut(record.id) {
                    job.state = if record.kind == "z" { "S" } else { "R" }.into();
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take_running(&mut self) -> Vec<Job> {
        let mut jobs: Vec<_> = self.running.drain().map(|(_, job)| job).collect();
        jobs.sort_by_cached_key(|job| job.id.sort_key());
        jobs
    }
}

pub struct AccountingRecord<'a> {
    /// `S` for a job's start and `E` for its end, among others.
    pub kind: &'a str,
    pub id: &'a str,
    fields: &'a str,
}

impl<'a> AccountingRecord<'a> {
    /// `None` if the line is no such record. grep can have put a file's name in front of it.
    pub fn of(line: &'a str) -> Option<Self> {
        let mut parts = line.splitn(4, ';');
        let (time, kind, id, fields) = (parts.next()?, parts.next()?, parts.next()?, parts.next()?);
        let is_time = time.ends_with(|last: char| last.is_ascii_digit())
            && time.contains('/')
            && time.contains(':')
            && !time.contains('{');
        (is_time && kind.len() == 1).then_some(Self { kind, id, fields })
    }

    /// It comes before any text of the user's.
    pub fn user(&self) -> Option<&'a str> {
        self.pairs()
            .find_map(|(name, value)| (name == "user").then_some(value))
    }

    /// A job's name and account can imitate fields. What the server adds comes after them, so of two
    /// values the last counts.
    pub fn attributes(&self, wants: impl Fn(&str) -> bool) -> Attributes {
        let pairs: Vec<_> = self.pairs().filter(|(name, _)| wants(name)).collect();
        [("Job_Id", self.id)]
            .into_iter()
            .chain(pairs.into_iter().rev())
            .collect()
    }

    /// OpenPBS puts a value that has blanks into quotes.
    fn pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut rest = self.fields;
        std::iter::from_fn(move || {
            let (before, after) = rest.split_once('=')?;
            let name = before.rsplit([' ', '\t']).next()?;
            let quoted = |quote| after.strip_prefix(quote)?.split_once(quote);
            // Torque quotes nothing, so there a quote can be the start of a name.
            let quoted = quoted('\'')
                .or_else(|| quoted('"'))
                .filter(|(value, _)| !value.contains(" exec_host="));
            let (value, others) = quoted
                .or(after.split_once([' ', '\t']))
                .unwrap_or((after, ""));
            rest = others;
            Some((name, value))
        })
    }
}
