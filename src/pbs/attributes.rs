//! One record of any format, as names and values.

use anyhow::{Result, ensure};

/// Under the names that `qstat -f` and `pbsnodes` give them, such as `Resource_List.mem`.
#[derive(Debug, Default)]
pub struct Attributes(std::collections::BTreeMap<String, String>);

impl Attributes {
    /// Users' text can imitate an attribute, so a second value is refused and the first stays.
    pub fn insert(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        let kept = self.0.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        ensure!(kept == value, "{name} is given twice");
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn take(&mut self, name: &str) -> String {
        self.0.remove(name).unwrap_or_default()
    }

    /// The rest of the name, and the value, of each attribute whose name starts with `prefix`.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value.as_str())))
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
