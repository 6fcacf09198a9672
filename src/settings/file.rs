//! Splits the text of a settings file into sections, and finds every line that is invalid. Does no I/O.
//!
//! Parsing never fails. An invalid line becomes a `Fault` and the other lines still count, because a
//! job has to be able to end whatever state the file is in.

use std::collections::HashSet;

use cpusetctl_linux::text::cut;
use toml::de::{DeTable, DeValue};

use super::{HostPattern, Settings, keys::QUEUE_KEYS};

/// The most sections of each kind. The limit is there because `config` compares every two sections.
pub const MAX_SECTIONS: usize = 2000;
const HEADER_CURE: &str = "start a section with [node.\"PATTERN\"] or [queue.NAME]";
pub const UNKNOWN_KEY_CURE: &str =
    "remove it; cpusetctl config --config /dev/null lists all settings";
const SYNTAX_CURE: &str = "put text in straight quotes, as in reserved = \"0-1\" or [node.\"n*\"], but not true, false or a number; close each bracket, and start other lines with #";

pub struct File<'a> {
    pub text: &'a str,
    /// The first of these holds the keys above all headers, even if there are none.
    pub sections: Vec<Section<'a>>,
    /// The faults that the file has on every host.
    pub faults: Vec<Fault<'a>>,
}

pub struct Section<'a> {
    pub scope: Scope,
    /// The header as messages show it, such as `[queue.batch]`. It is empty for `Scope::All`.
    pub header: String,
    /// Where the header is in the text, in bytes.
    pub offset: usize,
    /// The section's valid lines.
    pub entries: Vec<Entry<'a>>,
}

/// Which hosts or jobs a section applies to.
pub enum Scope {
    All,
    Nodes(HostPattern),
    Queue(String),
}

/// One `key = value` of the file.
#[derive(Clone)]
pub struct Entry<'a> {
    /// The key in lower case.
    pub key: String,
    pub value: DeValue<'a>,
    /// Where the key is in the text, in bytes.
    pub offset: usize,
}

/// Something that is wrong at one place in the file.
#[derive(Clone)]
pub struct Fault<'a> {
    /// Where the fault is in the text, in bytes.
    pub offset: usize,
    pub cause: String,
    /// What to do about the fault. This is a general rule, and no guess at what the admin meant.
    pub cure: String,
    pub clue: Option<Clue<'a>>,
}

/// What couldn't be read. From this, `review` guesses what the admin meant to write.
#[derive(Clone)]
pub enum Clue<'a> {
    UnknownKey(Entry<'a>),
    BadPattern(String),
    NotToml,
}

impl<'a> Fault<'a> {
    pub fn new(offset: usize, cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            offset,
            cause: cause.into(),
            cure: cure.into(),
            clue: None,
        }
    }

    fn with_clue(mut self, clue: Clue<'a>) -> Self {
        self.clue = Some(clue);
        self
    }
}

impl<'a> File<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut file = Self {
            text,
            sections: Vec::new(),
            faults: Vec::new(),
        };
        let (table, syntax_errors) = DeTable::parse_recoverable(text);
        let (groups, top): (Vec<_>, Vec<_>) = entries_in_order(table.into_inner())
            .into_iter()
            .partition(|entry| entry.value.is_table() || matches!(&*entry.key, "node" | "queue"));
        file.add_section(Scope::All, String::new(), 0, top);
        for group in groups {
            file.add_group(group);
        }
        file.add_syntax_errors(&syntax_errors);
        file
    }

    /// Adds all the sections of one kind. TOML gathers `[node.a]` and `[node.b]` in one table, whose
    /// key is `node`, and `group` is such a table.
    fn add_group(&mut self, group: Entry<'a>) {
        let kind = group.key;
        let (DeValue::Table(sections), "node" | "queue") = (group.value, &*kind) else {
            let cause = format!("\"{}\" is no kind of section", cut(&kind, 60));
            return self.add_fault(group.offset, cause, HEADER_CURE);
        };
        if sections.len() > MAX_SECTIONS {
            let cause = format!("more than {MAX_SECTIONS} {kind} sections");
            return self.add_fault(group.offset, cause, "let one pattern stand for many nodes");
        }
        for Entry { key, value, offset } in entries_in_order(sections) {
            let DeValue::Table(entries) = value else {
                self.add_fault(offset, format!("its [{kind}] has no name"), HEADER_CURE);
                continue;
            };
            match read_header(&kind, key, offset) {
                Ok((scope, header)) => {
                    self.add_section(scope, header, offset, entries_in_order(entries));
                }
                Err(fault) => self.faults.push(*fault),
            }
        }
    }

    fn add_section(
        &mut self,
        scope: Scope,
        header: String,
        offset: usize,
        entries: Vec<Entry<'a>>,
    ) {
        let mut section = Section {
            scope,
            header,
            offset,
            entries: Vec::new(),
        };
        for entry in entries {
            match section.fault_of(&entry) {
                Some(fault) => self.faults.push(fault),
                None => section.entries.push(entry),
            }
        }
        self.sections.push(section);
    }

    /// Adds one fault for each line that isn't TOML. The parser carries on after such a line by
    /// guessing, so the entries and faults that came from that line are dropped.
    fn add_syntax_errors(&mut self, errors: &[toml::de::Error]) {
        if errors.is_empty() {
            return;
        }
        let line_ends: Vec<_> = memchr::memchr_iter(b'\n', self.text.as_bytes()).collect();
        let line_of = |offset: usize| line_ends.partition_point(|&end| end < offset);
        let (mut bad_lines, mut faults) = (HashSet::new(), Vec::new());
        for error in errors {
            let offset = error.span().map_or(0, |span| span.start);
            if bad_lines.insert(line_of(offset)) {
                let fault = Fault::new(offset, error.message(), SYNTAX_CURE);
                faults.push(fault.with_clue(Clue::NotToml));
            }
        }
        let is_toml = |offset: usize| !bad_lines.contains(&line_of(offset));
        self.faults.retain(|fault| is_toml(fault.offset));
        self.faults.extend(faults);
        for section in &mut self.sections {
            section.entries.retain(|entry| is_toml(entry.offset));
        }
    }

    fn add_fault(&mut self, offset: usize, cause: String, cure: &str) {
        self.faults.push(Fault::new(offset, cause, cure));
    }
}

impl<'a> Section<'a> {
    /// Why `entry` can't be added to this section, if there is a reason.
    fn fault_of(&self, entry: &Entry<'a>) -> Option<Fault<'a>> {
        let (key, header) = (&*entry.key, &self.header);
        let fault = |cause: String, cure: &str| Fault::new(entry.offset, cause, cure);
        // TOML reads `[node.n1.example.org]` as the table `example` inside the section of `n1`.
        if entry.value.is_table() {
            return Some(fault(
                format!("{header} has a section in it"),
                "leave the domain out of a node's name, and put a queue's in quotes",
            ));
        }
        let trial = Settings::default().set(key, &entry.value);
        if let Ok(false) = trial {
            let cause = format!("unknown setting \"{}\"", cut(key, 60));
            return Some(fault(cause, UNKNOWN_KEY_CURE).with_clue(Clue::UnknownKey(entry.clone())));
        }
        if matches!(self.scope, Scope::Queue(_)) && !QUEUE_KEYS.contains(&key) {
            return Some(fault(
                format!("{key} is for a whole node, and can't be in {header}"),
                &format!(
                    "move it above the first section, or into a node's; a queue can have {}",
                    QUEUE_KEYS.join(", ")
                ),
            ));
        }
        // The parser refuses a repeated key, but it takes `mode` and `MODE` for two keys.
        if self.entries.iter().any(|earlier| earlier.key == key) {
            return Some(fault(format!("{key} is set twice"), "remove one"));
        }
        let wanted = trial.err()?;
        Some(fault(
            format!("bad value for {key}"),
            &format!("give it {wanted:#}"),
        ))
    }
}

/// The scope of the section `[kind.name]`, and its header as messages show it.
fn read_header(
    kind: &str,
    name: String,
    offset: usize,
) -> Result<(Scope, String), Box<Fault<'static>>> {
    let fault = |cure: &str| Fault::new(offset, format!("bad name for a {kind} section"), cure);
    if kind == "node" {
        match name.parse() {
            Ok(pattern) => Ok((Scope::Nodes(pattern), format!("[node.\"{name}\"]"))),
            Err(rule) => Err(fault(&rule.to_string())
                .with_clue(Clue::BadPattern(name))
                .into()),
        }
    } else if is_queue_name(&name) {
        let header = format!("[queue.{name}]");
        Ok((Scope::Queue(name), header))
    } else {
        Err(fault("name one queue in full").into())
    }
}

pub fn is_queue_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && name.bytes().all(is_plain)
}

/// The entries of a table, in the order in which the file has them.
fn entries_in_order(table: DeTable) -> Vec<Entry> {
    let entries = table.into_iter().map(|(key, value)| Entry {
        offset: key.span().start,
        key: key.get_ref().trim().to_ascii_lowercase(),
        value: value.into_inner(),
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| entry.offset);
    entries
}
