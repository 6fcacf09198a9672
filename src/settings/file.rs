//! From the text of a settings file to its sections, and all that is wrong with it. Pure.

use std::collections::HashSet;

use toml::de::{DeTable, DeValue};

use super::{
    MAX_FAULTS, Pattern, Settings, cures,
    keys::{self, OF_ONE_JOB},
};
use crate::text::cut;

/// `config` compares every two.
pub const MAX_SECTIONS: usize = 2000;
const SECTIONS: &str = "start a section with [node.\"PATTERN\"] or [queue.NAME]";

pub struct File<'a> {
    pub(super) text: &'a str,
    /// The part before any section comes first.
    pub(super) sections: Vec<Section<'a>>,
    pub(super) faults: Vec<Fault>,
}

pub(super) struct Section<'a> {
    pub scope: Scope,
    /// As in `[queue.batch]`.
    pub header: String,
    /// The header's offset in the text.
    pub at: usize,
    /// Only those that are valid.
    pub entries: Vec<Entry<'a>>,
}

pub(super) enum Scope {
    All,
    Nodes(Pattern),
    Queue(String),
}

pub(super) struct Entry<'a> {
    pub key: String,
    pub value: DeValue<'a>,
    /// Its offset in the text.
    pub at: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fault {
    /// Its offset in the text.
    pub at: usize,
    pub cause: String,
    pub cure: String,
}

impl<'a> File<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut file = Self {
            text,
            sections: Vec::new(),
            faults: Vec::new(),
        };
        let (table, errors) = DeTable::parse_recoverable(text);
        let (headers, entries): (Vec<_>, Vec<_>) = items(table.into_inner())
            .partition(|item| item.value.is_table() || matches!(&*item.key, "node" | "queue"));
        file.add_section(Scope::All, String::new(), 0, entries);
        for header in headers {
            file.add_sections(header);
        }
        file.add_syntax_errors(&errors);
        file
    }

    /// `kind` is the first word of their headers, with all that is below it.
    fn add_sections(&mut self, kind: Entry<'a>) {
        let (DeValue::Table(table), "node" | "queue") = (kind.value, &*kind.key) else {
            let cause = format!("\"{}\" is no kind of section", cut(&kind.key, 60));
            return self.fault(kind.at, cause, SECTIONS);
        };
        if table.len() > MAX_SECTIONS {
            let cause = format!("more than {MAX_SECTIONS} {} sections", kind.key);
            return self.fault(kind.at, cause, "let one pattern stand for many nodes");
        }
        for Entry { key, value, at } in items(table) {
            let DeValue::Table(entries) = value else {
                self.fault(at, format!("its [{}] has no name", kind.key), SECTIONS);
                continue;
            };
            let (scope, header) = match &*kind.key {
                "node" => {
                    let pattern = key.parse().map_err(|rule| cures::for_pattern(&key, &rule));
                    (pattern.map(Scope::Nodes), format!("[node.\"{key}\"]"))
                }
                _ if cures::is_queue_name(&key) => {
                    (Ok(Scope::Queue(key.clone())), format!("[queue.{key}]"))
                }
                _ => (Err("name one queue in full".to_owned()), String::new()),
            };
            match scope {
                Ok(scope) => self.add_section(scope, header, at, items(entries)),
                Err(cure) => self.fault(at, format!("bad name for a {} section", kind.key), cure),
            }
        }
    }

    fn add_section(
        &mut self,
        scope: Scope,
        header: String,
        at: usize,
        entries: impl IntoIterator<Item = Entry<'a>>,
    ) {
        let (mut valid, mut trial) = (Vec::<Entry>::new(), Settings::default());
        for entry in entries {
            let key = &entry.key;
            let (cause, cure) = match trial.set(key, &entry.value) {
                _ if entry.value.is_table() => (
                    format!("{header} has a section in it"),
                    "leave the domain out of a node's name, and put a queue's in quotes".to_owned(),
                ),
                Ok(false) => {
                    let mut cure = cures::for_unknown_key(key);
                    let meant = keys::nearest(key);
                    if let Some(Err(wanted)) = meant.map(|key| trial.set(key, &entry.value)) {
                        cure += &format!(" and give it {wanted:#}");
                    }
                    (format!("unknown setting \"{}\"", cut(key, 60)), cure)
                }
                _ if matches!(scope, Scope::Queue(_)) && !OF_ONE_JOB.contains(&&**key) => (
                    format!("{key} is for a whole node, and can't be in {header}"),
                    format!(
                        "move it above the first section, or into a node's; a queue can have {}",
                        OF_ONE_JOB.join(", ")
                    ),
                ),
                _ if valid.iter().any(|earlier| earlier.key == *key) => {
                    (format!("{key} is set twice"), "remove one".to_owned())
                }
                Err(wanted) => (
                    format!("bad value for {key}"),
                    format!("give it {wanted:#}"),
                ),
                Ok(true) => {
                    valid.push(entry);
                    continue;
                }
            };
            self.fault(entry.at, cause, cure);
        }
        self.sections.push(Section {
            scope,
            header,
            at,
            entries: valid,
        });
    }

    /// What the parser has made of such a line is a guess, and is dropped.
    fn add_syntax_errors(&mut self, errors: &[toml::de::Error]) {
        if errors.is_empty() {
            return;
        }
        let ends: Vec<_> = memchr::memchr_iter(b'\n', self.text.as_bytes()).collect();
        let line_of = |at: usize| ends.partition_point(|&end| end < at);
        let (mut lines, mut faults) = (HashSet::new(), Vec::new());
        for error in errors {
            let at = error.span().map_or(0, |span| span.start);
            let line = line_of(at);
            if lines.insert(line) {
                let start = line.checked_sub(1).map_or(0, |before| ends[before] + 1);
                let code = self.text[start..].split(['#', '\n']).next().unwrap_or("");
                // Nobody reads the cures of a whole file that is no TOML, and each takes a while.
                let meant = (faults.len() < MAX_FAULTS).then(|| cures::for_syntax(code));
                let (cause, cure) = meant.flatten().unwrap_or_else(|| {
                    (
                        error.message().to_owned(),
                        cures::for_message(error.message()).to_owned(),
                    )
                });
                // Text that is pasted from a page can look right, and have its quotes and blanks.
                let cause = match code.chars().find(|each| !each.is_ascii()) {
                    Some(odd) => format!(
                        "it has the character U+{:04X}, which is not ASCII",
                        u32::from(odd)
                    ),
                    None => cause,
                };
                faults.push(Fault { at, cause, cure });
            }
        }
        let is_sound = |at: usize| !lines.contains(&line_of(at));
        self.faults.retain(|fault| is_sound(fault.at));
        self.faults.extend(faults);
        for section in &mut self.sections {
            section.entries.retain(|entry| is_sound(entry.at));
        }
    }

    fn fault(&mut self, at: usize, cause: String, cure: impl ToString) {
        let cure = cure.to_string();
        self.faults.push(Fault { at, cause, cure });
    }
}

/// In the order of the text, with the keys in lower case.
fn items(table: DeTable) -> impl Iterator<Item = Entry> {
    let entries = table.into_iter().map(|(key, value)| Entry {
        at: key.span().start,
        key: key.get_ref().trim().to_ascii_lowercase(),
        value: value.into_inner(),
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| entry.at);
    entries.into_iter()
}
