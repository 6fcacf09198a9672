//! Reads the output of OpenPBS's `-F json`.
//!
//! That output isn't valid JSON, so no JSON library can read it. It has numbers such as `005` and
//! `.123`, the escape `\'`, unescaped quotes and repeated keys. This reader relies instead on each
//! value having a line of its own.

use std::{
    borrow::Cow,
    io::{BufRead, Read},
};

use anyhow::{Result, anyhow, ensure};
use compact_str::{CompactString, CompactStringExt};

use super::{
    Attributes, Flavor, Job, JobId, ServerNode,
    xml::{MAX_DEPTH, MAX_RECORD_BYTES, Records},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Job,
    Node,
}

impl Kind {
    pub fn wants(self, attribute: &str) -> bool {
        if self == Self::Job {
            Job::wants(attribute)
        } else {
            ServerNode::wants(attribute)
        }
    }
}

/// What the reader has come across in a line.
pub enum Event {
    /// A job or a node has ended.
    Record(Kind, Attributes),
    Damage(anyhow::Error),
    /// The key `pbs_server`, which each answer of a client has near its start.
    Heading,
    /// An object or list of that name has begun at the top level, such as `Jobs` or `Queue`.
    Section(String),
}

/// Reads a client's live answer. Any damage fails the whole answer, because root acts on the result.
pub fn read(input: impl BufRead) -> Result<Records> {
    let mut records = Records::default();
    for_each_record(input, Reader::new(Kind::wants), |kind, record| {
        match kind {
            Kind::Job => records.jobs.push(Job::from_attributes(record)?),
            // For a name that the server doesn't know, pbsnodes prints a bare record and exits with 0.
            Kind::Node if !ServerNode::is_of_openpbs(&record) => {}
            Kind::Node => records
                .nodes
                .push(ServerNode::from_attributes(record, Flavor::OpenPbs)?),
        }
        Ok(())
    })?;
    Ok(records)
}

/// Reads the attributes that `wants` names of each job in qstat's live answer.
pub(crate) fn jobs(input: impl BufRead, wants: fn(&str) -> bool) -> Result<Vec<Attributes>> {
    let mut jobs = Vec::new();
    for_each_record(input, Reader::new(move |_, name| wants(name)), |_, job| {
        jobs.push(job);
        Ok(())
    })?;
    Ok(jobs)
}

fn for_each_record(
    mut input: impl BufRead,
    mut reader: Reader,
    mut take: impl FnMut(Kind, Attributes) -> Result<()>,
) -> Result<()> {
    let mut line = Vec::new();
    loop {
        line.clear();
        let length = input
            .by_ref()
            .take(MAX_RECORD_BYTES)
            .read_until(b'\n', &mut line)?;
        ensure!(
            (length as u64) < MAX_RECORD_BYTES,
            "a line is longer than the limit of 16 MiB"
        );
        if length == 0 {
            return reader.finish();
        }
        let text = String::from_utf8_lossy(line.trim_ascii());
        if !reader.is_json(&text) {
            continue;
        }
        for event in reader.feed(&text, false) {
            match event {
                Event::Record(kind, record) => take(kind, record)?,
                Event::Damage(error) => return Err(error),
                Event::Heading | Event::Section(_) => {}
            }
        }
    }
}

type Wants = dyn Fn(Kind, &str) -> bool;

pub struct Reader {
    /// Says which attributes to keep.
    wants: Box<Wants>,
    /// The keys of the objects and lists that are open, outermost first.
    path: Vec<CompactString>,
    record: Option<Record>,
    /// The key that is waiting for its value.
    key: Option<CompactString>,
    /// What has been found in the current line.
    events: Vec<Event>,
}

struct Record {
    kind: Kind,
    /// The length of `path` directly inside the record.
    depth: usize,
    attributes: Attributes,
    /// The items so far of the list that is being read, if that list is wanted.
    items: Vec<String>,
    /// The text so far of the wanted object in `resources_used` that is being read. A hook sets such
    /// a resource to JSON. The mom quotes that, except on a job whose sisters have yet to report,
    /// and qstat's master branch prints the unquoted kind as an object over several lines.
    resource: Option<String>,
}

impl Reader {
    pub fn new(wants: impl Fn(Kind, &str) -> bool + 'static) -> Self {
        Self {
            wants: Box::new(wants),
            path: Vec::new(),
            record: None,
            key: None,
            events: Vec::new(),
        }
    }

    /// Whether an object or a list has begun and not yet ended.
    pub fn is_open(&self) -> bool {
        !self.path.is_empty()
    }

    /// Whether a trimmed line is part of the JSON. A user's variable can contain line breaks, which
    /// the clients don't escape, so an answer can have lines of any other text too.
    pub fn is_json(&self, text: &str) -> bool {
        let opens = text
            .strip_prefix('{')
            .is_some_and(|rest| rest.is_empty() || rest.trim_start().starts_with('"'));
        let closes =
            text.starts_with(['}', ']']) && text.bytes().all(|byte| b"}], ".contains(&byte));
        // A job's first line counts even after a user's text has closed every bracket.
        let names_job = text.starts_with('"') && text.ends_with('{');
        opens || names_job || self.is_open() && (closes || text.starts_with('"'))
    }

    /// Reads one trimmed line of JSON. A very long line can be fed in pieces, and `is_continued` is
    /// then set for every piece but the first.
    pub fn feed(&mut self, text: &str, is_continued: bool) -> Vec<Event> {
        if !is_continued && !text.starts_with('{') {
            self.key = None;
        }
        let mut rest = text;
        let mut tokens = 0;
        while let Some(first) = rest.chars().next() {
            let mut length = first.len_utf8();
            match first {
                '{' | '[' if self.path.len() >= MAX_DEPTH => {
                    self.path.clear();
                    (self.record, self.key) = (None, None);
                    self.events.push(Event::Damage(anyhow!(
                        "the JSON nests deeper than the limit of {MAX_DEPTH}"
                    )));
                    break;
                }
                '{' | '[' => self.open(),
                '}' | ']' => self.close(),
                ',' | ':' | ' ' | '\t' => tokens -= 1,
                '"' => {
                    // A value can contain unescaped quotes. So the value of a line's first key runs
                    // to the line's last quote.
                    let is_whole_line = tokens == 1 && self.key.is_some() && !is_continued;
                    let end = if is_whole_line {
                        rest[1..].rfind('"')
                    } else {
                        closing_quote(&rest[1..])
                    };
                    let content = &rest[1..end.map_or(rest.len(), |end| end + 1)];
                    length = (content.len() + 2).min(rest.len());
                    if self.key.is_none() && rest[length..].trim_start().starts_with(':') {
                        self.key = Some(content.into());
                    } else {
                        self.value(content);
                    }
                }
                _ => {
                    length = rest.find([',', '}', ']']).unwrap_or(rest.len());
                    self.value(&rest[..length]);
                }
            }
            if let Some(text) = self.record.as_mut().and_then(|it| it.resource.as_mut()) {
                text.push_str(&rest[..length]);
            }
            tokens += 1;
            rest = &rest[length..];
        }
        std::mem::take(&mut self.events)
    }

    fn open(&mut self) {
        let key = self.key.take().unwrap_or_default();
        if self.path.len() == 1 {
            self.events.push(Event::Section(key.to_string()));
        }
        let is_job = || {
            key.starts_with(|first: char| first.is_ascii_digit()) && key.parse::<JobId>().is_ok()
        };
        let start = match self.path.last().map(CompactString::as_str) {
            Some("nodes") if self.record.is_none() => Some((Kind::Node, "name")),
            _ if is_job() => Some((Kind::Job, "Job_Id")),
            _ => None,
        };
        if let Some((kind, name)) = start {
            if let Some(error) = self.cut_short() {
                self.events.push(Event::Damage(error));
            }
            self.record = Some(Record {
                kind,
                depth: self.path.len() + 1,
                attributes: [(name, &key)].into_iter().collect(),
                items: Vec::new(),
                resource: None,
            });
        }
        self.path.push(key);
        if let Some(record) = &mut self.record
            && let [group, name] = &self.path[record.depth..]
            && group == "resources_used"
            && (self.wants)(record.kind, &format!("{group}.{name}"))
        {
            record.resource = Some(String::new());
        }
    }

    fn close(&mut self) {
        self.key = None;
        let closed = self.path.pop();
        if let Some(record) = self.record.take_if(|record| record.depth > self.path.len()) {
            self.events
                .push(Event::Record(record.kind, record.attributes));
        } else if let Some(record) = &mut self.record
            && self.path.len() == record.depth + 1
            && let Some(text) = record.resource.take()
        {
            let name = format!("resources_used.{}", closed.unwrap_or_default());
            drop(record.attributes.insert(&name, &(text + "}")));
        } else if let Some(items) = self
            .record
            .as_mut()
            .map(|record| std::mem::take(&mut record.items))
            .filter(|items| !items.is_empty())
        {
            self.key = closed;
            self.value(&items.join(","));
        }
    }

    fn value(&mut self, value: &str) {
        let key = self.key.take();
        if self.path.len() == 1 && key.as_deref() == Some("pbs_server") {
            self.events.push(Event::Heading);
        }
        let Some(record) = &mut self.record else {
            return;
        };
        let name = self.path[record.depth..]
            .iter()
            .chain(&key)
            .join_compact(".");
        if (self.wants)(record.kind, &name) {
            let value = unescaped(value);
            match key {
                // If a key is repeated, its first value counts.
                Some(_) => drop(record.attributes.insert(&name, &value)),
                None => record.items.push(value.into_owned()),
            }
        }
    }

    /// Drops the record that is open, because it will never end. Returns the error that says so.
    fn cut_short(&mut self) -> Option<anyhow::Error> {
        let record = self.record.take()?;
        self.path.truncate(record.depth - 1);
        Some(anyhow!(
            "the record of {:.80}{:.80} is cut short",
            record.attributes.get("Job_Id"),
            record.attributes.get("name")
        ))
    }

    /// Call this at the end of the input. It fails if a record is still open.
    pub fn finish(&mut self) -> Result<()> {
        let error = self.cut_short();
        self.path.clear();
        error.map_or(Ok(()), Err)
    }
}

/// Undoes the escapes of quotes and slashes. Few values have any.
fn unescaped(value: &str) -> Cow<'_, str> {
    if !value.contains('\\') {
        return value.into();
    }
    let plain = value.replace("\\\"", "\"").replace("\\/", "/");
    plain.replace("\\'", "'").into()
}

/// The position of the first quote that no backslash escapes.
fn closing_quote(text: &str) -> Option<usize> {
    let mut escaped = false;
    text.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_that_is_json_reads_the_same_as_an_object_and_as_a_string() {
        let read = |value: &str| {
            let text = format!(
                "{{\n\"Jobs\":\t{{\n\"1.s\":\t{{\n\"resources_used\":\t{{\n\"cpuset\":\t{value},\n\
                 \"other\":\t{{\n\"n1\":\t1\n}},\n\"ncpus\":\t3\n}}\n}}\n}}\n}}\n"
            );
            let wants = |name: &str| name.ends_with("cpuset") || name.ends_with("ncpus");
            let job = jobs(text.as_bytes(), wants).unwrap().remove(0);
            assert_eq!(job.get("resources_used.ncpus"), "3");
            assert!(!job.has("resources_used.other"));
            let json = job.get("resources_used.cpuset").trim_matches('\'');
            serde_json::from_str::<serde_json::Value>(json).unwrap()
        };
        assert_eq!(
            read("{\n\"n1\":\t\"0-1,4\",\n\"n2\":\t{\n\"a\":\t[1, 2]\n}\n}"),
            read(r#""'{\"n1\": \"0-1,4\", \"n2\": {\"a\": [1, 2]}}'""#)
        );
    }
}
