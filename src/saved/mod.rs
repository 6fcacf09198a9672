//! Reads what admins save or paste: any of the clients' formats and listings of cpuset files, alone
//! or mixed, with prose between them. It streams, and keeps only what a comparison needs.
//!
//! Users control values in this text, and can imitate any line. So no format is a mode that lasts:
//! each record is found by its own first line, and whatever one holds can damage only that one.

mod accounting;
mod cpuset_lines;
mod delimited;

mod lines;
mod node_table;
mod row;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod xml_records;

use std::io::BufRead;

use anyhow::Result;

pub use accounting::AccountingRecord;
pub use cpuset_lines::ListedCpuset;

use crate::pbs::{
    Attributes, Job, ServerNode,
    json::{self, Kind},
    xml::MAX_RECORD_BYTES,
};
use crate::problem::ErrorKind;
use lines::{Line, Lines};

const MAX_NOTES: usize = 100;
const OF_QUEUES: &str = "qstat -q, -Q and -B show queues and servers, and no jobs";

#[derive(Debug, Default)]
pub struct Saved {
    pub jobs: Vec<Job>,
    pub nodes: Vec<ServerNode>,
    pub cpusets: Vec<ListedCpuset>,
    /// Why each of the first few damaged records was left out.
    pub damage: Vec<String>,
    pub damaged: usize,
    /// Doubts that left nothing out.
    pub notes: Vec<String>,
    /// The input has a listing of jobs that is empty, or a log.
    pub is_idle: bool,
    /// That the input has a form which tells nothing of jobs, by its name.
    pub unread: Option<&'static str>,
    log: accounting::Log,
    /// The input and the line that is being read, for those messages.
    source: String,
    line: usize,
    /// Counts runs of neighbouring cpuset lines.
    listings: usize,
}

#[derive(Default)]
struct Readers {
    cpusets: cpuset_lines::Reader,
    xml: xml_records::Reader,
    json: json::Reader,
    table: table::Reader,
    node_table: node_table::Reader,
    text: text::Reader,
}

impl Saved {
    pub fn of(jobs: Vec<Job>, nodes: Vec<ServerNode>) -> Self {
        Self {
            jobs,
            nodes,
            ..Self::default()
        }
    }

    /// Adds one input, which has to be UTF-8 already.
    pub fn read(&mut self, source: &str, input: impl BufRead) -> Result<()> {
        self.source = source.to_owned();
        let (mut lines, mut readers) = (Lines::new(input), Readers::default());
        let (mut records, mut record_start) = (self.records(), 0);
        loop {
            let position = lines.position;
            if self.records() != records {
                (records, record_start) = (self.records(), position);
            }
            let line = lines.next().map_err(|error| {
                ErrorKind::Input.error(
                    format!("can't read {source}: {error}"),
                    "give a file of saved output",
                )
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
        Ok(())
    }

    fn records(&self) -> usize {
        self.jobs.len() + self.nodes.len() + self.cpusets.len() + self.damaged + self.log.lines
    }

    /// Those that the accounting logs show as running. Call it after the last input.
    pub fn add_logged_jobs(&mut self) {
        self.jobs.extend(self.log.take_running());
    }

    fn add(&mut self, kind: Kind, attributes: Attributes) {
        let added = match kind {
            Kind::Job => Job::from_attributes(attributes).map(|job| self.jobs.push(job)),
            Kind::Node if attributes.has("State") && !attributes.has("ncpus f/t") => {
                return self.unread = Some(node_table::WITHOUT_JOBS);
            }
            Kind::Node => ServerNode::from_attributes(attributes).map(|node| self.nodes.push(node)),
        };
        added.unwrap_or_else(|error| self.reject(&error));
    }

    fn add_all(&mut self, records: json::Ended) {
        for record in records {
            match record {
                Ok((kind, attributes)) => self.add(kind, attributes),
                Err(error) => self.reject(&error),
            }
        }
    }

    fn reject(&mut self, error: &anyhow::Error) {
        self.damaged += 1;
        if self.damage.len() < MAX_NOTES {
            self.damage.push(format!(
                "{}, by line {}: {}",
                self.source,
                self.line,
                crate::text::cause(error)
            ));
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
        if self.cpusets.feed(line, saved) {
            self.xml.interrupt(saved);
        } else if self.xml.ignores(line) && self.text.take_attribute(line) {
            // Most lines are such, and asking every reader about them takes a quarter of the time.
        } else if let Some(record) = delimited::record(line).filter(|_| !self.text.is_fold(line)) {
            self.finish(saved);
            saved.add_all(vec![record]);
        } else if accounting::feed(line, saved) {
            // Nothing more to do.
        } else if let Some(id) = text::job_header(line) {
            self.finish(saved);
            self.text.start_job(id, line);
        } else if self.feed_json(line, saved) || self.xml.feed(line, saved) {
            // Nothing more to do.
        } else if self.node_table.feed(line, saved) || self.table.feed(line, saved) {
            self.text.finish(saved);
        } else {
            saved.unread = saved.unread.or_else(|| form_without_jobs(line.text));
            self.text.feed(line, saved);
        }
    }

    fn feed_json(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let mut ended = json::Ended::new();
        let is_json = self.json.feed(
            line.text,
            line.is_continued,
            self.text.is_fold(line),
            &mut ended,
        );
        saved.add_all(ended);
        match self.json.take_content() {
            Some(json::Content::Nothing) => saved.is_idle = true,
            Some(json::Content::Others) => saved.unread = Some(OF_QUEUES),
            _ => {}
        }
        is_json
    }

    fn finish(&mut self, saved: &mut Saved) {
        self.xml.finish(saved);
        let mut ended = json::Ended::new();
        if self.json.is_cut_between_records() {
            saved.reject(&anyhow::anyhow!(
                "the JSON is cut short, so records may be missing"
            ));
        }
        self.json.finish(&mut ended);
        saved.add_all(ended);
        self.table.finish(saved);
        self.text.finish(saved);
    }
}

/// By its heading.
fn form_without_jobs(text: &str) -> Option<&'static str> {
    let rest = text.strip_prefix("Queue").or(text.strip_prefix("Server"))?;
    let next = rest.split_whitespace().next()?;
    matches!(next, ":" | "Max" | "Memory").then_some(OF_QUEUES)
}
