//! Helps an admin with a settings file: what a bad line was meant to be, which valid lines are
//! suspect, which sections clash on other hosts, and where each value comes from.
//!
//! Nothing here decides what a setting's value is. The loader doesn't import this folder, and this
//! folder uses only the loader's public items.

mod clashes;
mod cures;
mod host_list;
mod misread;
mod pattern;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

pub use self::{
    clashes::faults_anywhere,
    misread::{doubtful_lines, misread_lines},
    pattern::Pattern,
};
use crate as settings;

use crate::{File, MAX_FAULTS, Resolved};

/// The place in the file that a value in force comes from.
#[derive(Debug, PartialEq, Serialize)]
pub struct Origin {
    pub line: usize,
    /// The section's header, or `None` for a line above the first section.
    pub section: Option<String>,
}

/// Does what `File::parse` does, and has the cures say what was probably meant.
pub fn parse(text: &str) -> File<'_> {
    let mut file = File::parse(text);
    cures::improve(&mut file);
    file
}

/// Does what `settings::load` does, and has the cures say what was probably meant. For a valid file
/// it runs nothing but the loader.
pub fn load(path: &Path, host: &str) -> Result<Resolved> {
    let mut resolved = settings::load(path, host)?;
    if !resolved.faults.is_empty() {
        resolved.faults = parse(&resolved.text).on_host(host).faults;
    }
    Ok(resolved)
}

/// The line that sets `key` for that host and queue, or `None` if the key has its default.
pub fn origin(file: &File, key: &str, host: &str, queue: Option<&str>) -> Option<Origin> {
    let mut entries = file.entries_for_host(host, &mut Vec::new());
    entries.extend(file.entries_for_queue(queue.unwrap_or(""), &mut Vec::new()));
    let (section, entry) = entries.iter().rfind(|(_, entry)| entry.key == key)?;
    Some(Origin {
        line: file.line_number(entry.offset),
        section: Some(section.header.clone()).filter(|header| !header.is_empty()),
    })
}

/// The numbers of the lines, in any section, that give `key` the value `word`.
pub fn lines_with(file: &File, key: &str, word: &str) -> Vec<usize> {
    let is_word = |value: &str| value.trim().eq_ignore_ascii_case(word);
    let entries = file.sections.iter().flat_map(|section| &section.entries);
    entries
        .filter(|entry| entry.key == key && entry.value.as_str().is_some_and(is_word))
        .take(MAX_FAULTS)
        .map(|entry| file.line_number(entry.offset))
        .collect()
}
