//! OpenPBS's `-F json`, which no JSON parser can be trusted with: it has numbers such as `005` and
//! `.123`, `\'`, unescaped quotes and repeated keys. What holds is that each value has a line.

use std::io::{BufRead, Read};

use anyhow::{Result, anyhow, ensure};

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

/// The records that have ended, and an error for each that is damaged.
pub type Ended = Vec<Result<(Kind, Attributes)>>;

/// A client's live answer. All or nothing, since root acts on the result.
pub fn read(mut input: impl BufRead) -> Result<Records> {
    let (mut reader, mut records) = (Reader::default(), Records::default());
    let (mut line, mut ended) = (Vec::new(), Ended::new());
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
            reader.finish(&mut ended);
        } else {
            reader.feed(
                String::from_utf8_lossy(&line).trim_ascii(),
                false,
                false,
                &mut ended,
            );
        }
        for record in ended.drain(..) {
            match record? {
                (Kind::Job, attributes) => records.jobs.push(Job::from_attributes(attributes)?),
                (Kind::Node, attributes) => {
                    records.nodes.push(ServerNode::from_attributes(attributes)?)
                }
            }
        }
        if length == 0 {
            // pbsnodes prints a bare record for a name that the server doesn't know, too, and exits
            // with 0.
            records.nodes.retain(|node| node.flavor == Flavor::OpenPbs);
            return Ok(records);
        }
    }
}

#[derive(Default)]
pub struct Reader {
    /// The keys of the objects and lists that are open.
    path: Vec<String>,
    record: Option<Record>,
    key: Option<String>,
    /// What has come after a client's heading, which has `pbs_server`.
    content: Option<Content>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Nothing,
    Records,
    Others,
}

struct Record {
    kind: Kind,
    /// The length of the path inside it.
    depth: usize,
    attributes: Attributes,
    /// The items so far of a list that is wanted.
    items: Vec<String>,
}

impl Reader {
    /// Whether the trimmed line was JSON. A very long line can come in pieces, of which all but the
    /// first are `is_continued`. In pasted text, `is_fold` says that it could also go on from a
    /// value of `qstat -f`.
    pub fn feed(
        &mut self,
        text: &str,
        is_continued: bool,
        is_fold: bool,
        ended: &mut Ended,
    ) -> bool {
        let is_open = !self.path.is_empty();
        let opens = text
            .strip_prefix('{')
            .is_some_and(|rest| rest.is_empty() || rest.trim_start().starts_with('"'))
            || text.starts_with("\"Jobs\"")
            || text.starts_with("\"nodes\"");
        let is_bracket =
            text.starts_with(['}', ']']) && text.bytes().all(|byte| b"}], ".contains(&byte));
        // A job's first line opens it even after a user's text has closed everything.
        let names_job = text.starts_with('"') && text.ends_with('{');
        if !(is_open && (is_continued || is_bracket || text.starts_with('"'))
            || (opens || names_job) && (is_open || !is_fold))
        {
            return false;
        }
        if !is_continued && !opens {
            self.key = None;
        }
        let mut rest = text;
        let mut tokens = 0;
        while let Some(first) = rest.chars().next() {
            let mut length = first.len_utf8();
            match first {
                '{' | '[' if self.path.len() >= MAX_DEPTH => {
                    *self = Self::default();
                    ended.push(Err(anyhow!(
                        "the JSON nests deeper than the limit of {MAX_DEPTH}"
                    )));
                    break;
                }
                '{' | '[' => self.open(ended),
                '}' | ']' => self.close(ended),
                ',' | ':' | ' ' | '\t' => tokens -= 1,
                '"' => {
                    // The value of a line's first key goes to the line's last quote, whatever is in
                    // it.
                    let is_whole_line = tokens == 1 && self.key.is_some() && !is_continued;
                    let end = if is_whole_line {
                        rest[1..].rfind('"')
                    } else {
                        closing_quote(&rest[1..])
                    };
                    let content = &rest[1..end.map_or(rest.len(), |end| end + 1)];
                    length = (content.len() + 2).min(rest.len());
                    if self.key.is_none() && rest[length..].trim_start().starts_with(':') {
                        self.key = Some(content.to_owned());
                    } else {
                        self.value(content);
                    }
                }
                _ => {
                    length = rest.find([',', '}', ']']).unwrap_or(rest.len());
                    self.value(&rest[..length]);
                }
            }
            tokens += 1;
            rest = &rest[length..];
        }
        true
    }

    fn open(&mut self, ended: &mut Ended) {
        let key = self.key.take().unwrap_or_default();
        if self.path.len() == 1 && self.content.is_some() {
            let has_records = matches!(key.as_str(), "Jobs" | "nodes");
            self.content = Some(if has_records {
                Content::Records
            } else {
                Content::Others
            });
        }
        let is_job = || {
            key.starts_with(|first: char| first.is_ascii_digit()) && key.parse::<JobId>().is_ok()
        };
        let start = match self.path.last().map(String::as_str) {
            Some("nodes") if self.record.is_none() => Some((Kind::Node, "name")),
            _ if is_job() => Some((Kind::Job, "Job_Id")),
            _ => None,
        };
        if let Some((kind, name)) = start {
            self.cut_short(ended);
            self.record = Some(Record {
                kind,
                depth: self.path.len() + 1,
                attributes: [(name, &key)].into_iter().collect(),
                items: Vec::new(),
            });
        }
        self.path.push(key);
    }

    fn close(&mut self, ended: &mut Ended) {
        self.key = None;
        let closed = self.path.pop();
        if let Some(record) = self.record.take_if(|record| record.depth > self.path.len()) {
            ended.push(Ok((record.kind, record.attributes)));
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
            self.content = Some(Content::Nothing);
        }
        let Some(record) = &mut self.record else {
            return;
        };
        let name = self.path[record.depth..]
            .iter()
            .chain(&key)
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(".");
        if record.kind.wants(&name) {
            let value = value
                .replace("\\\"", "\"")
                .replace("\\/", "/")
                .replace("\\'", "'");
            match key {
                // Of a repeated key, the first counts.
                Some(_) => drop(record.attributes.insert(&name, &value)),
                None => record.items.push(value),
            }
        }
    }

    fn cut_short(&mut self, ended: &mut Ended) {
        if let Some(record) = self.record.take() {
            self.path.truncate(record.depth - 1);
            ended.push(Err(anyhow!(
                "the record of {:.80}{:.80} is cut short",
                record.attributes.get("Job_Id"),
                record.attributes.get("name")
            )));
        }
    }

    /// That of a client's whole answer, once it has ended.
    pub fn take_content(&mut self) -> Option<Content> {
        self.content.take_if(|_| self.path.is_empty())
    }

    pub fn is_cut_between_records(&self) -> bool {
        self.content.is_some() && self.record.is_none() && !self.path.is_empty()
    }

    pub fn finish(&mut self, ended: &mut Ended) {
        self.cut_short(ended);
        self.content = None;
        self.path.clear();
    }
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut escaped = false;
    text.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })
}
