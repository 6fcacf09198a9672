//! Reads what admins save or paste: the output of the PBS clients in any format, and listings of
//! cpuset files. They can be mixed in one file, with prose between them. The input is read as a
//! stream, and only what the commands need is kept.
//!
//! Users control some values in this text, such as a job's variables, and so can imitate any line.
//! For that reason the reader never settles on one format for the rest of a file. It recognises
//! each record by the record's own first line, so the text in one record can't damage the next.

mod accounting;
mod cpuset_lines;
mod delimited;
mod json_records;
mod lines;
mod node_table;
mod records;
mod row;
mod running;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod xml_records;

use std::io::BufRead;

use anyhow::Result;

pub use accounting::{AccountingRecord, Event, HIDES_EXCLUSIVE_JOBS};

use cpusetctl_linux::{problem::ErrorKind, sys::input};
use cpusetctl_pbs::{
    Attributes, Flavor, Job, ServerNode, Status, json::Kind, xml::MAX_RECORD_BYTES,
};
use lines::{Line, Lines};

use crate::audit::{self, Audit, JobRecords, KernelSide, ListedCpuset, Scope, ServerSide};

const MAX_NOTES: usize = 100;
/// The limit on jobs, nodes and cpusets together. A cluster with 100,000 jobs on 10,000 nodes comes
/// to a fifth of it.
const MOST_RECORDS: usize = 1_000_000;
/// The limit on jobs in accounting logs. A table of this many takes 500 MB, and doubles in size
/// soon after.
const MOST_LOGGED_JOBS: usize = 7_000_000;
const OF_QUEUES: &str = "qstat -q, -Q and -B show queues and servers, and no jobs";

/// Everything that has been read from the inputs.
#[derive(Debug, Default)]
pub struct Saved {
    pub jobs: JobRecords,
    pub nodes: Vec<ServerNode>,
    pub cpusets: Vec<ListedCpuset>,
    /// Why each of the first few damaged records was left out.
    pub damage: Vec<String>,
    pub damaged: usize,
    /// Warnings that didn't cause a record to be left out.
    pub notes: Vec<String>,
    /// The input has an empty list of jobs, or an accounting log. So if there are no jobs, the
    /// reason is that none runs, and not that the input is wrong.
    pub is_idle: bool,
    /// Set if the input has output that tells nothing about jobs, such as that of `qstat -Q`. The
    /// text says which output that is.
    pub unread: Option<&'static str>,
    /// Only an audit needs what the nodes' moms have sent, which is most of a node's record.
    pub skips_status: bool,
    log: running::Log,
    /// The size of the jobs so far, for `MOST_RECORDS`. A job counts once for each of its hosts,
    /// and once more for each node that lists it.
    job_parts: usize,
    /// The name of the input and the number of the line that is being read, for messages.
    source: String,
    line: usize,
    /// The number of cpuset listings so far. A listing is a run of neighbouring lines.
    listings: usize,
}

/// A reader for each format. Each line is offered to them in turn, until one takes it.
#[derive(Default)]
struct Readers {
    cpusets: cpuset_lines::Reader,
    xml: xml_records::Reader,
    json: json_records::Reader,
    table: table::Reader,
    node_table: node_table::Reader,
    text: text::Reader,
    has_had_nul: bool,
}

impl Saved {
    /// Reads one input, which must be UTF-8. `source` is its name in messages.
    pub fn read(&mut self, source: &str, input: impl BufRead) -> Result<()> {
        self.source = source.to_owned();
        let (mut lines, mut readers) = (Lines::new(input), Readers::default());
        let (mut records, mut record_start) = (self.records(), 0);
        loop {
            let position = lines.position;
            if self.records() != records {
                (records, record_start) = (self.records(), position);
                self.check_limits()?;
            }
            let line = lines
                .next()
                .map_err(|error| match input::is_past_limit(&error) {
                    true => input::too_large(source, error),
                    false => ErrorKind::Input.error(
                        format!("can't read {source}: {error}"),
                        "give a whole file of saved output",
                    ),
                })?;
            match line {
                _ if position - record_start > MAX_RECORD_BYTES => {
                    let cause = format!(
                        "{source}, line {}: no record ends within the limit of 16 MiB",
                        self.line
                    );
                    return Err(ErrorKind::Input.error(
                        cause,
                        "give only the output of qstat and pbsnodes, and listings of cpuset.cpus",
                    ));
                }
                Some(line) => {
                    self.line = line.number;
                    readers.feed(&line, self);
                }
                None => break,
            }
        }
        readers.finish(self);
        self.check_limits()
    }

    /// The number of records that have been read, including damaged records.
    pub fn records(&self) -> usize {
        self.jobs.len() + self.nodes.len() + self.cpusets.len() + self.damaged + self.log.records
    }

    fn check_limits(&self) -> Result<()> {
        let jobs = self.job_parts + self.log.hosts;
        let cause = if jobs + self.nodes.len() + self.cpusets.len() > MOST_RECORDS {
            "the input has more than the limit of 1,000,000 jobs, nodes and cpusets".to_owned()
        } else if self.log.jobs() > MOST_LOGGED_JOBS {
            "the logs have more than the limit of 7,000,000 jobs".to_owned()
        } else if self.damaged > input::MAX_DAMAGED {
            format!(
                "more than the limit of 100,000 records are damaged; the first: {}",
                self.damage[0]
            )
        } else {
            return Ok(());
        };
        Err(input::too_large(&self.source, cause))
    }

    /// Adds the jobs that the accounting logs show as still running. Call this after the last
    /// input.
    pub fn add_logged_jobs(&mut self) {
        let running = self.log.take_running();
        if self.jobs.is_empty() && running.iter().any(|job| job.flavor == Flavor::Torque) {
            self.note(HIDES_EXCLUSIVE_JOBS);
        }
        running.into_iter().for_each(|job| self.jobs.push(job));
    }

    /// Compares the two sides that have been read. The notes start with the readers' own.
    pub fn audit(&mut self, scope: &Scope) -> Audit {
        let shown = ServerSide {
            jobs: &mut self.jobs,
            nodes: &self.nodes,
            unknown: &[],
        };
        let kernel = KernelSide::reported(&self.nodes, &self.cpusets, scope);
        let mut audit = audit::compare(shown, &kernel, scope);
        audit.notes.splice(..0, self.notes.iter().cloned());
        audit
    }

    fn add(&mut self, kind: Kind, attributes: Attributes) {
        let added = match kind {
            Kind::Job => Job::from_attributes(attributes)
                .map(|job| self.add_job(records::with_mended_layout(job))),
            Kind::Node if records::is_summary_without_jobs(&attributes) => {
                return self.unread = Some(node_table::WITHOUT_JOBS);
            }
            Kind::Node => records::node(attributes).map(|node| self.add_node(node)),
        };
        added.unwrap_or_else(|error| self.reject(&error));
    }

    fn add_job(&mut self, job: Job) {
        self.job_parts += job.exec_host.0.len().max(1);
        self.jobs.push(job);
    }

    fn add_node(&mut self, mut node: ServerNode) {
        if self.skips_status {
            node.status = Status::default();
        }
        if node.has_unnamed_jobs {
            self.note(&format!(
                "the list of jobs on {} has a garbled id, which is left out; the node's own counts are sound",
                node.vnode
            ));
        }
        self.job_parts += node.jobs.len();
        self.nodes.push(node);
    }

    /// Takes the line if it is a record of an accounting log, and returns whether it was.
    fn add_logged(&mut self, line: &Line) -> bool {
        let Some(record) = AccountingRecord::of(line.text).filter(|_| !line.is_continued) else {
            return false;
        };
        self.is_idle = true;
        if let Err(error) = self.log.add(&record) {
            self.reject(&error);
        }
        true
    }

    fn reject(&mut self, error: &anyhow::Error) {
        let cause = cpusetctl_linux::text::cause(error);
        self.add_damage(format!("{}, by line {}: {cause}", self.source, self.line));
    }

    /// Counts a record that was left out. `message` says where it is and what is wrong with it.
    pub fn add_damage(&mut self, message: String) {
        self.damaged += 1;
        if self.damage.len() < MAX_NOTES {
            self.damage.push(message);
        }
    }

    fn note(&mut self, note: &str) {
        if self.notes.len() < MAX_NOTES {
            self.notes
                .push(format!("{}, by line {}: {note}", self.source, self.line));
        }
    }
}

impl Readers {
    fn feed(&mut self, line: &Line, saved: &mut Saved) {
        if line.text.is_empty() {
            return;
        }
        if line.has_nul && !std::mem::replace(&mut self.has_had_nul, true) {
            saved.reject(&anyhow::anyhow!(
                "it has a NUL byte, as when a compressed file is joined to a plain one"
            ));
        }
        if self.cpusets.feed(line, saved) {
            self.xml.interrupt(saved);
        } else if self.xml.ignores(line) && self.text.take_attribute(line) {
            // Most lines are attributes of a record. Offering them to every other reader first
            // would take a quarter of the run time.
        } else if let Some(record) = delimited::record(line).filter(|_| !self.text.is_fold(line)) {
            self.finish(saved);
            match record {
                Ok((kind, attributes)) => saved.add(kind, attributes),
                Err(error) => saved.reject(&error),
            }
        } else if saved.add_logged(line) {
            // The call above has taken the line.
        } else if let Some(id) = text::job_header(line) {
            self.finish(saved);
            self.text.start_job(id, line);
        } else if self.json.feed(line, self.text.is_fold(line), saved) || self.xml.feed(line, saved)
        {
            // The call above has taken the line.
        } else if self.node_table.feed(line, saved) || self.table.feed(line, saved) {
            self.text.finish(saved);
        } else if line.indent <= 1 && AccountingRecord::is_fragment(line.text) {
            saved.reject(&anyhow::anyhow!("an accounting record is cut short"));
        } else {
            saved.unread = saved.unread.or_else(|| form_without_jobs(line.text));
            self.text.feed(line, saved);
        }
    }

    fn finish(&mut self, saved: &mut Saved) {
        self.xml.finish(saved);
        self.json.finish(saved);
        self.table.finish(saved);
        self.text.finish(saved);
    }
}

/// Recognises the heading of `qstat -q`, `-Q` or `-B`, and returns what to say about it.
fn form_without_jobs(text: &str) -> Option<&'static str> {
    let rest = text.strip_prefix("Queue").or(text.strip_prefix("Server"))?;
    let next = rest.split_whitespace().next()?;
    matches!(next, ":" | "Max" | "Memory").then_some(OF_QUEUES)
}
