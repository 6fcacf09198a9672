//! Reads the plain text of `qstat -f` and `pbsnodes`. A record has a first line with its name, and
//! then lines of the form `name = value`.
//!
//! The clients fold a long value at any point, and start the next line with a tab. Pasting turns
//! that tab into blanks, or loses it. So a line between two attributes can continue the first,
//! however it is indented. A line after a record's last attribute could be the sender's prose, so
//! it counts only if it clearly looks like a fold.

use cpusetctl_pbs::{Attributes, is_host_name};

use super::{Kind, Line, Saved, records};

/// qstat folds at about 78 columns, so a much shorter line was not folded.
const FOLDED_LENGTH: usize = 60;

#[derive(Default)]
pub struct Reader {
    record: Option<Record>,
    /// The previous line, if it could be the name of a node. The number is the length that the open
    /// value had before that line, so that the line can be taken out of the value again.
    last_word: Option<(String, usize)>,
}

struct Record {
    kind: Kind,
    attributes: Attributes,
    /// The indentation of the record's first attribute.
    indent: Option<usize>,
    /// The name of the attribute that is being read. Empty if that attribute isn't wanted.
    name: String,
    value: String,
    /// How many bytes of `value` certainly belong to the attribute. The rest counts only if another
    /// attribute follows.
    certain: usize,
    /// The length of the previous line.
    last_length: usize,

    /// How many attributes came before `Variable_List`. A user can forge any line after that point.
    before_variables: Option<usize>,
    /// Set if an attribute came twice with different values. The flag says whether the first value
    /// is known to be the server's, in which case the record can still be used.
    duplicate: Option<(anyhow::Error, bool)>,
}

/// If the line starts a job, as `Job Id: 113051.server` does, returns the id.
pub fn job_header<'a>(line: &Line<'a>) -> Option<&'a str> {
    let (_, rest) = line
        .text
        .split_at_checked(3)
        .filter(|(start, _)| start.eq_ignore_ascii_case("job") && !line.is_continued)?;
    let (label, id) = rest.split_once(':')?;
    label.trim().eq_ignore_ascii_case("id").then(|| id.trim())
}

fn attribute(text: &str) -> Option<(&str, &str)> {
    let length = text
        .bytes()
        .position(|byte| !byte.is_ascii_alphanumeric() && !b"_.".contains(&byte))?;
    let (name, rest) = text.split_at(length);
    let value = rest
        .strip_prefix([' ', '\t'])?
        .trim_ascii_start()
        .strip_prefix('=')?;
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        .then(|| (name, value.trim_ascii_start()))
}

impl Reader {
    pub fn start_job(&mut self, id: &str, line: &Line) {
        self.record = Some(Record::new(Kind::Job, "Job_Id", id, line));
    }

    /// Whether the line is indented well beyond the attributes of the record that is open.
    pub fn is_fold(&self, line: &Line) -> bool {
        self.record
            .as_ref()
            .and_then(|record| record.indent)
            .is_some_and(|indent| line.indent > indent + 2)
    }

    /// Takes the line if it is clearly the next attribute of the open record. Returns whether it
    /// was.
    pub fn take_attribute(&mut self, line: &Line) -> bool {
        let is_plain = !line.is_continued && self.last_word.is_none() && !self.is_fold(line);
        let Some((record, (name, value))) =
            (self.record.as_mut().filter(|_| is_plain)).zip(attribute(line.text))
        else {
            return false;
        };
        record.begin_attribute(name, value, line);
        true
    }

    pub fn feed(&mut self, line: &Line, saved: &mut Saved) {
        let last_word = self.last_word.take();
        let found = attribute(line.text).filter(|_| !line.is_continued);
        if let (Some((name, _)), Some((word, start))) = (found, last_word)
            && self.starts_node(name)
        {
            if let Some(record) = &mut self.record {
                record.certain = record.certain.min(start);
            }
            self.finish(saved);
            self.record = Some(Record::new(Kind::Node, "name", &word, line));
        }
        let is_fold = self.is_fold(line);
        // OpenPBS calls a NUMA vnode `host[0]`.
        if found.is_none()
            && is_host_name(line.text.split('[').next().unwrap_or(""))
            && !line.text.contains(' ')
        {
            self.last_word = Some((
                line.text.to_owned(),
                self.record.as_ref().map_or(0, |record| record.value.len()),
            ));
        }
        let Some(record) = &mut self.record else {
            if let Some((name @ ("exec_host" | "np" | "resources_available.ncpus"), _)) = found {
                saved.note(&format!(
                    "{name} is left out, since no line before it names its job or node"
                ));
            }
            return;
        };
        match found {
            Some((name, value)) if !is_fold => record.begin_attribute(name, value, line),
            _ => record.continue_value(line, is_fold),
        }
    }

    /// Whether an attribute of that name shows that the line before it named a node. A node's first
    /// attribute is `state` on Torque and `Mom` on OpenPBS, but grep may have left only `np` or
    /// `jobs`.
    fn starts_node(&self, name: &str) -> bool {
        let open_node = self
            .record
            .as_ref()
            .filter(|record| record.kind == Kind::Node);
        let is_new = |record: &Record| {
            record.attributes.has(name) || record.name == name || record.last_length < FOLDED_LENGTH
        };
        matches!(name, "state" | "Mom")
            || matches!(name, "np" | "jobs") && open_node.is_none_or(is_new)
    }

    pub fn finish(&mut self, saved: &mut Saved) {
        let Some(mut record) = self.record.take() else {
            return;
        };
        record.value.truncate(record.certain);
        record.store();
        let id = record.attributes.get(if record.kind == Kind::Job {
            "Job_Id"
        } else {
            "name"
        });
        match record.duplicate {
            Some((duplicate, false)) => return saved.reject(&duplicate.context(id.to_owned())),
            Some((duplicate, true)) => saved.note(&format!(
                "{id}: {duplicate}; the later one is taken for part of a variable"
            )),
            None => {}
        }
        saved.add(record.kind, record.attributes);
    }
}

impl Record {
    fn new(kind: Kind, key: &str, id: &str, line: &Line) -> Self {
        Self {
            kind,
            attributes: [(key, id)].into_iter().collect(),
            indent: None,
            name: String::with_capacity(32),
            value: String::with_capacity(128),
            certain: 0,
            last_length: line.text.len(),
            before_variables: None,
            duplicate: None,
        }
    }

    fn begin_attribute(&mut self, name: &str, value: &str, line: &Line) {
        self.store();
        self.indent.get_or_insert(line.indent);
        if name == "Variable_List" {
            self.before_variables.get_or_insert(self.attributes.count());
        }
        if records::wants(self.kind, name) {
            self.name.push_str(name);
            self.value.push_str(value);
        }
        (self.certain, self.last_length) = (self.value.len(), line.text.len());
    }

    /// Handles a line that is no attribute, and so may continue the current value.
    fn continue_value(&mut self, line: &Line, is_fold: bool) {
        if self.name.is_empty() {
            return;
        }
        let was_cut = self.last_length >= FOLDED_LENGTH
            || self.value.ends_with([',', '+', '-'])
            || line
                .text
                .strip_prefix([',', '+', '-'])
                .is_some_and(|rest| rest.starts_with(char::is_alphanumeric));
        let looks_like_data = !line.text.contains(' ')
            && line
                .text
                .contains(|character: char| character.is_ascii_digit());
        let is_certain = self.certain == self.value.len()
            && (is_fold || line.is_continued || was_cut && looks_like_data);
        // A short line wasn't folded, so the line after it is a remark or a piece of a user's text.
        if is_certain || was_cut {
            self.value.push_str(line.text);
        }
        if is_certain {
            self.certain = self.value.len();
        }
        self.last_length = line.text.len();
    }

    fn store(&mut self) {
        if !self.name.is_empty()
            && let Err(error) = self.attributes.insert(&self.name, &self.value)
        {
            let is_settled = self
                .attributes
                .under("")
                .take(self.before_variables.unwrap_or(0))
                .any(|(name, _)| name == self.name);
            if self.duplicate.is_none() || !is_settled {
                self.duplicate = Some((error, is_settled));
            }
        }
        self.name.clear();
        self.value.clear();
    }
}
