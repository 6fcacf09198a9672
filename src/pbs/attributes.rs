//! The attributes of one job or node, as names and values. The reader of each format produces
//! these.

use std::ops::Range;

use anyhow::{Result, ensure};

/// The limit on the attributes that are kept for one record. A record has a few dozen, unless its
/// request has hundreds of `-L` parts.
const MAX_ATTRIBUTES: usize = 1024;

/// The prefix of the attributes that Torque gives each task of a job. A job can have thousands of
/// tasks.
pub const TASK_USAGE: &str = "req_information.task_usage.";

/// The names are those that `qstat -f` and `pbsnodes` print, such as `Resource_List.mem`.
///
/// A listing of a cluster can have 100,000 records. To save allocations, all the names and values
/// of a record are kept in one string.
#[derive(Debug)]
pub struct Attributes {
    text: String,
    /// For each attribute, the place of its name in `text`, and the end of its value. The value
    /// follows the name directly.
    entries: Vec<(Range<usize>, usize)>,
    /// The attributes under `TASK_USAGE`, in the same form. They are kept apart so that a search
    /// for a name needn't go through them.
    of_tasks: Vec<(Range<usize>, usize)>,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            text: String::with_capacity(512),
            entries: Vec::with_capacity(24),
            of_tasks: Vec::new(),
        }
    }
}

impl Attributes {
    /// Fails if the attribute already has another value, and keeps the first value. A user's text
    /// can imitate an attribute, so a later value can't be trusted.
    pub fn insert(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        if let Some(name) = name.strip_prefix(TASK_USAGE) {
            let entry = self.add_text(name, value);
            self.of_tasks.push(entry);
            return Ok(());
        }
        if let Some(kept) = self.find(name) {
            ensure!(kept == value, "{name} is given twice");
            return Ok(());
        }
        ensure!(
            self.entries.len() < MAX_ATTRIBUTES,
            "it has more than {MAX_ATTRIBUTES} attributes"
        );
        let entry = self.add_text(name, value);
        self.entries.push(entry);
        Ok(())
    }

    fn add_text(&mut self, name: &str, value: &str) -> (Range<usize>, usize) {
        let start = self.text.len();
        self.text.extend([name, value]);
        (start..start + name.len(), self.text.len())
    }

    /// The attributes under `TASK_USAGE`, in their order and without that prefix.
    pub fn of_tasks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.of_tasks
            .iter()
            .map(|(name, end)| (&self.text[name.clone()], &self.text[name.end..*end]))
    }

    fn find(&self, name: &str) -> Option<&str> {
        let is_it = |(range, _): &&(Range<usize>, usize)| {
            range.len() == name.len() && self.text[range.clone()] == *name
        };
        self.entries
            .iter()
            .find(is_it)
            .map(|(range, end)| &self.text[range.end..*end])
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The attribute's value, or an empty string if the record lacks it.
    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or("")
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Each attribute whose name starts with `prefix`, as the rest of its name and its value. They
    /// come in the order in which they were inserted.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.entries.iter().filter_map(move |(name, end)| {
            Some((
                self.text[name.clone()].strip_prefix(prefix)?,
                &self.text[name.end..*end],
            ))
        })
    }
}

/// If a name comes twice, its first value counts.
impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut attributes = Self::default();
        pairs
            .into_iter()
            .for_each(|(name, value)| drop(attributes.insert(name.as_ref(), value.as_ref())));
        attributes
    }
}
