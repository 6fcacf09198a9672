//! Finds out which of a job's hosts are missing from some lines of the history. Pure.

use std::collections::HashSet;

use cpusetctl_linux::host_name::short_name;
use cpusetctl_node::history::Line;
use itertools::Itertools;
use serde::Serialize;

use crate::asked;

#[derive(Debug, Default, Serialize)]
pub struct MissingHosts<'a> {
    /// The missing hosts that the lines name. A line names only a few of its job's hosts.
    #[serde(rename = "missing_hosts")]
    pub names: Vec<&'a str>,
    /// How many hosts are missing. `None` if some are, and nothing tells how many.
    #[serde(rename = "missing_host_count")]
    pub count: Option<usize>,
}

impl<'a> MissingHosts<'a> {
    pub fn none() -> Self {
        Self {
            names: Vec::new(),
            count: Some(0),
        }
    }

    pub fn among(lines: &'a [Line]) -> Self {
        let Some(all) = lines.iter().filter_map(|line| line.host_count).max() else {
            return match lacks_requested_cpus(lines) {
                true => Self::default(),
                false => Self::none(),
            };
        };
        if all as usize <= lines.len() {
            return Self::none();
        }
        let present: HashSet<_> = lines.iter().map(|line| short_name(&line.host)).collect();
        let named = lines.iter().flat_map(|line| &line.other_hosts);
        let absent = named.filter(|host| !present.contains(&short_name(host)));
        Self {
            names: absent.map(|host| host.as_str()).sorted().dedup().collect(),
            count: Some(all as usize - lines.len()),
        }
    }
}

/// Whether the job has asked for more CPUs than the lines have. This is the only sign of a missing
/// host if no line has a `host_count`, as on a Torque sister that isn't allowed to see the job.
fn lacks_requested_cpus(lines: &[Line]) -> bool {
    let granted: Option<u64> = lines.iter().map(Line::cpus_granted).sum();
    let request = lines[0]
        .request
        .as_deref()
        .filter(|_| !lines[0].from_server);
    let asked = request.and_then(asked::cpus_in_resources);
    asked
        .zip(granted)
        .is_some_and(|(asked, granted)| asked as u64 > granted)
}

impl MissingHosts<'_> {
    /// The missing hosts for a message, such as `n2, n3 and 5 more of its hosts`.
    pub fn in_words(&self) -> String {
        let named = &self.names[..self.names.len().min(4)];
        let unnamed = self.count.map(|all| all.saturating_sub(named.len()));
        match (named.join(", "), unnamed) {
            (_, None) => "its other hosts".to_owned(),
            (names, Some(0)) => names,
            (names, Some(count)) if names.is_empty() => format!("{count} more of its hosts"),
            (names, Some(count)) => format!("{names} and {count} more of its hosts"),
        }
    }
}
