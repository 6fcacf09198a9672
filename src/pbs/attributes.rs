//! One record of any format, as names and values.

use std::ops::Range;

use anyhow::{Result, ensure};

/// Of those that are wanted. Only a request of hundreds of `-L` parts has more than a few dozen.
const MAX_ATTRIBUTES: usize = 1024;

/// A job has these for each of its tasks, which can be thousands.
pub const TASK_USAGE: &str = "req_information.task_usage.";

/// Under the names that `qstat -f` and `pbsnodes` give them, such as `Resource_List.mem`.
///
/// A cluster has 100,000 of these, so all of one record's text is in one string.
#[derive(Debug)]
pub struct Attributes {
    text: String,
    /// Where each name is, and where its value, which follows it, ends.
    entries: Vec<(Range<usize>, usize)>,
    /// The same for `TASK_USAGE`, which is never searched.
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
    /// Users' text can imitate an attribute, so a second value is refused and the first stays.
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

    /// Those under `TASK_USAGE`, without that, in their order.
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

    /// Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or("")
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// The rest of the name, and the value, of each attribute whose name starts with `prefix`,
    /// oldest first.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.entries.iter().filter_map(move |(name, end)| {
            Some((
                self.text[name.clone()].strip_prefix(prefix)?,
                &self.text[name.end..*end],
            ))
        })
    }
}

/// Of a name that comes twice, the first value counts.
impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut attributes = Self::default();
        pairs
            .into_iter()
            .for_each(|(name, value)| drop(attributes.insert(name.as_ref(), value.as_ref())));
        attributes
    }
}
