//! From the text of a settings file to its sections, and all that is wrong with it. Pure.

use std::collections::HashSet;

use toml::de::{DeTable, DeValue};

use super::{
    Settings,
    keys::{self, OF_ONE_JOB},
    pattern::Pattern,
};

/// `config` compares every two.
const MAX_SECTIONS: usize = 2000;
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
        file.add_section(Scope::All, String::new(), entries);
        for header in headers {
            file.add_sections(header);
        }
        file.add_syntax_errors(&errors);
        file
    }

    /// `kind` is the first word of their headers, with all that is below it.
    fn add_sections(&mut self, kind: Entry<'a>) {
        let (DeValue::Table(table), "node" | "queue") = (kind.value, &*kind.key) else {
            let cause = format!("\"{:.60}\" is no kind of section", kind.key);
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
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
            let (scope, header) = match &*kind.key {
                "node" => (key.parse().map(Scope::Nodes), format!("[node.\"{key}\"]")),
                _ if !key.is_empty() && key.bytes().all(is_plain) => {
                    (Ok(Scope::Queue(key.clone())), format!("[queue.{key}]"))
                }
                _ => (
                    Err(anyhow::anyhow!("name one queue in full")),
                    String::new(),
                ),
            };
            match scope {
                Ok(scope) => self.add_section(scope, header, items(entries)),
                Err(cure) => self.fault(at, format!("bad name for a {} section", kind.key), cure),
            }
        }
    }

    fn add_section(
        &mut self,
        scope: Scope,
        header: String,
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
                Ok(false) => (
                    format!("unknown setting \"{key:.60}\""),
                    format!("remove it, or spell it {}", keys::nearest(key)),
                ),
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
                let mut code = self.text[start..]
                    .chars()
                    .take_while(|&each| !"#\n".contains(each));
                // Text that is pasted from a page can look right, and have its quotes and blanks.
                let cause = match code.find(|each| !each.is_ascii()) {
                    Some(odd) => format!(
                        "it has the character U+{:04X}, which is not ASCII",
                        u32::from(odd)
                    ),
                    None => error.message().to_owned(),
                };
                faults.push(Fault {
                    at,
                    cause,
                    cure: "put text in straight quotes, as in reserved = \"0-1\" or [node.\"n*\"]; write each setting and section once, and start other lines with #".to_owned(),
                });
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
