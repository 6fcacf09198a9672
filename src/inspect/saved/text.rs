//! `qstat -f` and `pbsnodes`: a first line, and then `name = value` lines.
//!
//! A long value is folded anywhere, with a tab that pasting turns into blanks or loses. So a line
//! between two attributes of a record goes on from the first, however it is indented. After a
//! record's last attribute it could be prose, and has to look like a fold.

use cpusetctl_pbs::{Attributes, is_host_name};

use super::{Kind, Line, Saved, records};

/// qstat folds at about 78 columns, so a much shorter line was not folded.
const FOLDED_LENGTH: usize = 60;

#[derive(Default)]
pub struct Reader {
    record: Option<Record>,
    /// The line before, if it could be a node's name, and where it starts in the record's value.
    last_word: Option<(String, usize)>,
}

struct Record {
    kind: Kind,
    attributes: Attributes,
    /// The indentation of the record's first attribute.
    indent: Option<usize>,
    /// The attribute that is being read, if it is wanted.
    name: String,
    value: String,
    /// How much of `value` belongs to it even if no further attribute comes.
    certain: usize,
    last_length: usize,

    /// How many attributes came before `Variable_List`. From there on, a line can be a user's own.
    genuine: Option<usize>,
    /// About an attribute that came twice, and whether the first is known to be the server's.
    doubt: Option<(anyhow::Error, bool)>,
}

/// The id in `Job Id: 113051.server`.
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

    /// Whether the line is beyond doubt the next attribute of the record that is open.
    pub fn take_attribute(&mut self, line: &Line) -> bool {
        let is_plain = !line.is_continued && self.last_word.is_none() && !self.is_fold(line);
        let Some((record, (name, value))) =
            (self.record.as_mut().filter(|_| is_plain)).zip(attribute(line.text))
        else {
            return false;
        };
        record.begin(name, value, line);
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
            Some((name, value)) if !is_fold => record.begin(name, value, line),
            _ => record.go_on(line, is_fold),
        }
    }

    /// Torque starts a node with `state` and OpenPBS with `Mom`; grep may have left only the
    /// others.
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
        match record.doubt {
            Some((doubt, false)) => return saved.reject(&doubt.context(id.to_owned())),
            Some((doubt, true)) => saved.note(&format!(
                "{id}: {doubt}; the later one is taken for part of a variable"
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
            genuine: None,
            doubt: None,
        }
    }

    fn begin(&mut self, name: &str, value: &str, line: &Line) {
        self.store();
        self.indent.get_or_insert(line.indent);
        if name == "Variable_List" {
            self.genuine.get_or_insert(self.attributes.count());
        }
        if records::wants(self.kind, name) {
            self.name.push_str(name);
            self.value.push_str(value);
        }
        (self.certain, self.last_length) = (self.value.len(), line.text.len());
    }

    fn go_on(&mut self, line: &Line, is_fold: bool) {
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
        // A short line was not folded, so what follows it is a remark, or a piece of the user's
        // text.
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
                .take(self.genuine.unwrap_or(0))
                .any(|(name, _)| name == self.name);
            if self.doubt.is_none() || !is_settled {
                self.doubt = Some((error, is_settled));
            }
        }
        self.name.clear();
        self.value.clear();
    }
}
