//! Works out the settings of one host from the sections of the file. Does no I/O.
//!
//! The keys at the top of the file apply first. The node sections that fit the host override them,
//! and a queue's section overrides both. Among sections of one kind, none wins by its place in the
//! file: if two of them give a key different values, that is a fault.

use anyhow::Result;
use cpusetctl_linux::{
    host_name::short_name,
    problem::{ErrorKind, Subject},
    text,
};
use cpusetctl_place::{Mode, ThreadsPerCore};
use serde::Serialize;

use super::{
    PUBLISH_CURE, Settings,
    file::{Entry, Fault, File, Scope, Section},
};

/// The most faults that are reported for one file.
pub const MAX_FAULTS: usize = 100;

/// What a settings file means on one host.
pub struct Resolved {
    /// The settings that the valid lines give.
    pub settings: Settings,
    pub faults: Vec<BadLine>,
    /// The whole text of the file.
    pub text: String,
}

/// A fault as it is shown to the admin.
#[derive(Debug, Serialize)]
pub struct BadLine {
    pub line: usize,
    /// The line's text, cut short if it is long.
    pub text: String,
    pub cause: String,
    pub cure: String,
}

/// Entries that apply, each with its section. A later entry overrides an earlier entry.
type Applying<'a> = Vec<(&'a Section<'a>, &'a Entry<'a>)>;

impl File<'_> {
    pub fn on_host(&self, host: &str) -> Resolved {
        let mut faults = self.faults.clone();
        let settings = self.settings_with_queues(host, &mut faults);
        Resolved {
            settings,
            faults: self.bad_lines(faults),
            text: self.text.to_owned(),
        }
    }

    /// The settings of `host`, with those of each queue. Adds to `faults` what is wrong on that host.
    pub fn settings_with_queues(&self, host: &str, faults: &mut Vec<Fault>) -> Settings {
        let mut settings = self.settings_of_host(host, faults);
        let mut queues = Vec::new();
        for section in &self.sections {
            if let Scope::Queue(name) = &section.scope {
                let entries = self.entries_for_queue(name, faults);
                queues.push((name.clone(), apply(settings.clone(), &entries)));
            }
        }
        settings.queues = queues;
        settings
    }

    /// The settings of `host`, without any queue's. Adds to `faults` what is wrong on that host.
    pub fn settings_of_host(&self, host: &str, faults: &mut Vec<Fault>) -> Settings {
        let entries = self.entries_for_host(host, faults);
        let mut settings = apply(Settings::default(), &entries);
        // This is decided before any queue's section applies, since all queues share the node's slots.
        settings.reserves_whole_cores =
            settings.threads_per_core == ThreadsPerCore::One || settings.reports_size();
        if let Some(cause) = settings.why_publishing_is_needed()
            && let Some((_, entry)) = entries.iter().rfind(|(_, entry)| entry.key == "publish")
        {
            faults.push(Fault::new(entry.offset, cause, PUBLISH_CURE));
        }
        settings
    }

    /// The entries at the top of the file, and then those of the node sections that fit `host`.
    pub fn entries_for_host(&self, host: &str, faults: &mut Vec<Fault>) -> Applying<'_> {
        let host = short_name(host);
        let fits = |section: &&Section| match &section.scope {
            Scope::Nodes(pattern) => pattern.fits(&host),
            _ => false,
        };
        let mut entries = merge(&self.sections[..1], &host, faults);
        entries.extend(merge(self.sections.iter().filter(fits), &host, faults));
        entries
    }

    pub fn entries_for_queue(&self, queue: &str, faults: &mut Vec<Fault>) -> Applying<'_> {
        let fits = |section: &&Section| match &section.scope {
            Scope::Queue(name) => name.eq_ignore_ascii_case(queue),
            _ => false,
        };
        merge(self.sections.iter().filter(fits), queue, faults)
    }

    pub fn line_number(&self, offset: usize) -> usize {
        1 + memchr::memchr_iter(b'\n', &self.text.as_bytes()[..offset]).count()
    }

    /// The first `MAX_FAULTS` faults in the order of the file, with one fault for each place.
    pub fn bad_lines(&self, mut faults: Vec<Fault>) -> Vec<BadLine> {
        faults.sort_by(|a, b| (a.offset, &a.cause).cmp(&(b.offset, &b.cause)));
        faults.dedup_by_key(|fault| fault.offset);
        let bad_line = |fault: Fault| {
            let line = self.line_number(fault.offset);
            let whole = self.text.lines().nth(line - 1).unwrap_or("").trim();
            BadLine {
                line,
                text: text::cut(whole, 60),
                cause: fault.cause,
                cure: fault.cure,
            }
        };
        faults.into_iter().take(MAX_FAULTS).map(bad_line).collect()
    }
}

/// Gathers the entries of sections that all apply to the host or queue `name`. Where two sections
/// give a key different values, the first value is kept and the clash is added to `faults`.
pub fn merge<'a>(
    sections: impl IntoIterator<Item = &'a Section<'a>>,
    name: &str,
    faults: &mut Vec<Fault>,
) -> Applying<'a> {
    // Values are compared by their effect, so that `"0,1"` and `"0-1"` agree.
    let effect = |pair| apply(Settings::default(), &[pair]);
    let mut merged = Applying::new();
    for section in sections {
        for entry in &section.entries {
            match merged.iter().find(|(_, other)| other.key == entry.key) {
                None => merged.push((section, entry)),
                Some(&first) if effect(first) == effect((section, entry)) => {}
                Some((first, _)) => faults.push(Fault::new(
                    entry.offset,
                    format!(
                        "{} and {} both fit {name}, and differ in {}",
                        first.header, section.header, entry.key
                    ),
                    "keep the usual value above the first section, or narrow one of the two",
                )),
            }
        }
    }
    merged
}

fn apply(mut settings: Settings, entries: &[(&Section, &Entry)]) -> Settings {
    for (_, entry) in entries {
        let set = settings.set(&entry.key, &entry.value);
        set.expect("a section has only valid entries");
    }
    settings
}

impl Resolved {
    /// The file's first fault as an error, or `None` if the file is valid.
    pub fn error(&self) -> Option<anyhow::Error> {
        let (first, others) = self.faults.split_first()?;
        let cure = match others.len() {
            0 => first.cure.clone(),
            count => format!("{}; cpusetctl config lists {count} more", first.cure),
        };
        let error = ErrorKind::Input.error(first.place_and_cause(), cure);
        Some(Subject::Settings.mark(error.context(self.settings.path.display().to_string())))
    }

    /// The settings if the file is valid, and its first fault otherwise.
    pub fn valid(self) -> Result<Settings> {
        self.error().map_or(Ok(self.settings), Err)
    }

    /// Whether the file surely sets `mode = "observe"` for this host, even if it has faults. That is
    /// in doubt if a bad line is a section's header, or is itself about `mode`.
    pub fn asks_to_observe(&self) -> bool {
        let may_affect_mode = |fault: &BadLine| {
            fault.text.starts_with('[') || fault.text.to_ascii_lowercase().starts_with("mode")
        };
        self.settings.mode == Mode::Observe && !self.faults.iter().any(may_affect_mode)
    }
}

impl BadLine {
    pub fn place_and_cause(&self) -> String {
        format!("line {} ({}): {}", self.line, self.text, self.cause)
    }
}
