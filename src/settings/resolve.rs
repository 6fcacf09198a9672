//! What a settings file comes to on one host. Pure.

use anyhow::Result;
use serde::Serialize;

use super::{
    Settings,
    file::{Entry, Fault, File, Scope, Section},
};
use crate::{
    host_name::short_name,
    placement::Mode,
    problem::{ErrorKind, Subject},
    text,
};

/// Nobody reads more.
pub const MAX_FAULTS: usize = 100;

pub struct Resolved {
    /// From the lines that are valid.
    pub settings: Settings,
    pub faults: Vec<BadLine>,
    /// The text that the settings and the faults are from.
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct BadLine {
    pub line: usize,
    pub text: String,
    pub cause: String,
    pub cure: String,
}

/// Where a value in force is from.
#[derive(Debug, PartialEq, Serialize)]
pub struct Origin {
    pub line: usize,
    /// `None` above the first one.
    pub section: Option<String>,
}

type Chosen<'a> = Vec<(&'a Section<'a>, &'a Entry<'a>)>;

impl File<'_> {
    pub fn on_host(&self, host: &str) -> Resolved {
        let mut faults = self.faults.clone();
        let settings = self.settings_of(host, &mut faults);
        Resolved {
            settings,
            faults: self.lines(faults),
            text: self.text.to_owned(),
        }
    }

    /// For any host that the file names. The second list has clashes on hosts that need not exist,
    /// such as `gpu-big` for `gpu*` and `*-big`.
    pub fn faults_anywhere(&self, this_host: &str) -> (Vec<BadLine>, Vec<BadLine>) {
        let (mut faults, mut doubts) = (self.faults.clone(), Vec::new());
        self.settings_of(this_host, &mut faults);
        let patterns = self.sections.iter().filter_map(|each| match &each.scope {
            Scope::Nodes(pattern) => Some((each, pattern, pattern.example())),
            _ => None,
        });
        let patterns: Vec<_> = patterns.collect();
        for (index, (section, pattern, example)) in patterns.iter().enumerate() {
            if faults.len() + doubts.len() > MAX_FAULTS {
                break;
            }
            self.settings_of_node(example, &mut faults);
            for (earlier, other, its_example) in &patterns[..index] {
                if let Some(name) = pattern.shared_name(other) {
                    let is_spelled_out = name.len() == example.len().max(its_example.len());
                    let list = if is_spelled_out {
                        &mut faults
                    } else {
                        &mut doubts
                    };
                    choose([*earlier, *section].into_iter(), &name, list);
                }
            }
        }
        (self.lines(faults), self.lines(doubts))
    }

    /// `None` for a key that has its default.
    pub fn origin(&self, key: &str, host: &str, queue: Option<&str>) -> Option<Origin> {
        let mut chosen = self.entries_of(host, &mut Vec::new());
        chosen.extend(self.entries_of_queue(queue.unwrap_or(""), &mut Vec::new()));
        let (section, entry) = chosen.iter().rfind(|(_, entry)| entry.key == key)?;
        Some(Origin {
            line: self.line_number(entry.at),
            section: Some(section.header.clone()).filter(|header| !header.is_empty()),
        })
    }

    /// The numbers of the lines, in any section, that give `key` the value `word`.
    pub fn lines_with(&self, key: &str, word: &str) -> Vec<usize> {
        let is_word = |value: &str| value.trim().eq_ignore_ascii_case(word);
        let entries = self.sections.iter().flat_map(|section| &section.entries);
        entries
            .filter(|entry| entry.key == key && entry.value.as_str().is_some_and(is_word))
            .take(MAX_FAULTS)
            .map(|entry| self.line_number(entry.at))
            .collect()
    }

    fn settings_of_node(&self, host: &str, faults: &mut Vec<Fault>) -> Settings {
        let chosen = self.entries_of(host, faults);
        let settings = with(Settings::default(), &chosen);
        if let Err(error) = settings.check()
            && let Some((_, entry)) = chosen.iter().rfind(|(_, entry)| entry.key == "publish")
        {
            faults.push(Fault {
                at: entry.at,
                cause: text::cause(&error),
                cure: text::cure(&error).unwrap_or_default(),
            });
        }
        settings
    }

    fn settings_of(&self, host: &str, faults: &mut Vec<Fault>) -> Settings {
        let mut settings = self.settings_of_node(host, faults);
        let queues = self.sections.iter().filter_map(|each| match &each.scope {
            Scope::Queue(name) => {
                let chosen = self.entries_of_queue(name, faults);
                Some((name.clone(), with(settings.clone(), &chosen)))
            }
            _ => None,
        });
        settings.queues = queues.collect();
        settings
    }

    /// A later one overrides an earlier.
    fn entries_of(&self, host: &str, faults: &mut Vec<Fault>) -> Chosen<'_> {
        let host = short_name(host);
        let fits = |each: &&Section| matches!(&each.scope, Scope::Nodes(its) if its.fits(&host));
        let mut chosen = choose(self.sections[..1].iter(), &host, faults);
        chosen.extend(choose(self.sections.iter().filter(fits), &host, faults));
        chosen
    }

    fn entries_of_queue(&self, queue: &str, faults: &mut Vec<Fault>) -> Chosen<'_> {
        let fits = |each: &&Section| matches!(&each.scope, Scope::Queue(name) if name.eq_ignore_ascii_case(queue));
        choose(self.sections.iter().filter(fits), queue, faults)
    }

    fn line_number(&self, at: usize) -> usize {
        1 + memchr::memchr_iter(b'\n', &self.text.as_bytes()[..at]).count()
    }

    pub(super) fn lines(&self, mut faults: Vec<Fault>) -> Vec<BadLine> {
        faults.sort_unstable();
        faults.dedup_by_key(|fault| fault.at);
        let locate = |Fault { at, cause, cure }| {
            let line = self.line_number(at);
            let whole = self.text.lines().nth(line - 1).unwrap_or("").trim();
            BadLine {
                line,
                text: text::cut(whole, 60),
                cause,
                cure,
            }
        };
        faults.into_iter().take(MAX_FAULTS).map(locate).collect()
    }
}

/// The entries of sections of equal rank, which all apply to `name`, and so have to agree.
fn choose<'a>(
    sections: impl Iterator<Item = &'a Section<'a>>,
    name: &str,
    faults: &mut Vec<Fault>,
) -> Chosen<'a> {
    let mut chosen = Chosen::new();
    for section in sections {
        for entry in &section.entries {
            let alone = |pair| with(Settings::default(), &[pair]);
            match chosen.iter().find(|(_, other)| other.key == entry.key) {
                None => chosen.push((section, entry)),
                Some(&first) if alone(first) == alone((section, entry)) => {}
                Some((first, _)) => faults.push(Fault {
                    at: entry.at,
                    cause: format!(
                        "{} and {} both fit {name}, and differ in {}",
                        first.header, section.header, entry.key
                    ),
                    cure: "keep the usual value above the first section, or narrow one of the two"
                        .to_owned(),
                }),
            }
        }
    }
    chosen
}

fn with(mut settings: Settings, chosen: &[(&Section, &Entry)]) -> Settings {
    for (_, entry) in chosen {
        let set = settings.set(&entry.key, &entry.value);
        set.expect("a section has only valid entries");
    }
    settings
}

impl Resolved {
    /// The first fault, if there is any.
    pub fn error(&self) -> Option<anyhow::Error> {
        let more = match self.faults.len().checked_sub(1)? {
            0 => String::new(),
            count => format!("; cpusetctl config lists {count} more"),
        };
        let error = ErrorKind::Input.error(
            self.faults[0].place_and_cause(),
            self.faults[0].cure.clone() + &more,
        );
        Some(Subject::Settings.mark(error.context(self.settings.path.display().to_string())))
    }

    pub fn valid(self) -> Result<Settings> {
        self.error().map_or(Ok(self.settings), Err)
    }

    /// Whether the file says so beyond doubt, whatever else is wrong with it.
    pub fn asks_to_observe(&self) -> bool {
        let may_change_that = |fault: &BadLine| {
            fault.text.starts_with('[') || fault.text.to_ascii_lowercase().starts_with("mode")
        };
        self.settings.mode == Mode::Observe && !self.faults.iter().any(may_change_that)
    }
}

impl BadLine {
    pub fn place_and_cause(&self) -> String {
        format!("line {} ({}): {}", self.line, self.text, self.cause)
    }
}
