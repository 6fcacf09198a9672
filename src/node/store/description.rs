//! What a job is called and what it has asked for. Only the history and messages need this.

use compact_str::CompactString;
use cpusetctl_linux::host_name::same_host;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Each start reads every job's record, and a job can name thousands of hosts. So long texts and
/// lists of hosts are cut short.
const LONGEST_TEXT: usize = 256;
const MOST_OTHER_HOSTS: usize = 16;

/// The texts were written by the job's owner. A text that is unknown is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: String,
    pub queue: String,
    /// The job's request as the mom spells it, such as `nodes=2:ppn=4,mem=1gb`.
    pub request: String,
    /// This host's share of the job's memory, in bytes.
    pub memory_request: Option<u64>,
    /// How many hosts the job has. `None` if this host can't tell.
    pub host_count: Option<u32>,
    /// The next few hosts after this host in the job's list. With them, `cpusetctl history` can
    /// name a host whose line it lacks.
    pub other_hosts: Vec<CompactString>,
}

impl Description {
    pub fn new(name: &str, queue: &str, request: &str, memory: u64) -> Self {
        let cut = |text: &str| text.chars().take(LONGEST_TEXT).collect();
        Self {
            name: cut(name),
            queue: cut(queue),
            request: cut(request),
            memory_request: (memory > 0).then_some(memory),
            ..Self::default()
        }
    }

    /// Adds the job's hosts. `own` is this host, and `all` can name a host several times.
    ///
    /// Each host notes only the hosts that follow it in the list, wrapping around at the end. So
    /// every host is noted by some other hosts, however many the job has.
    pub fn on_hosts<'a>(self, own: &str, all: impl IntoIterator<Item = &'a str>) -> Self {
        let all: Vec<_> = all.into_iter().unique().collect();
        let exact = all.iter().position(|host| *host == own);
        let Some(index) = exact.or_else(|| all.iter().position(|host| same_host(host, own))) else {
            return self;
        };
        let others = all[index + 1..].iter().chain(&all[..index]);
        Self {
            host_count: u32::try_from(all.len()).ok(),
            other_hosts: others
                .take(MOST_OTHER_HOSTS)
                .map(|&host| host.into())
                .collect(),
            ..self
        }
    }

    /// The request, unless it was too long to keep whole.
    pub fn whole_request(&self) -> Option<&str> {
        Some(self.request.as_str()).filter(|_| !self.is_request_cut())
    }

    fn is_request_cut(&self) -> bool {
        self.request.chars().count() >= LONGEST_TEXT
    }

    /// Whether it is certain that the job has stated no memory, for any of its hosts.
    pub fn states_no_memory(&self) -> bool {
        let is_known = !self.request.is_empty() && !self.is_request_cut();
        is_known && self.memory_request.is_none() && !self.request.contains("mem=")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_notes_how_many_hosts_its_job_has_and_the_next_few() {
        let names: Vec<_> = (0..100).map(|number| format!("n{}", number / 2)).collect();
        let noted = Description::default().on_hosts("n48.site", names.iter().map(String::as_str));
        assert_eq!(noted.host_count, Some(50));
        assert_eq!(noted.other_hosts[..3], ["n49", "n0", "n1"]);
        assert_eq!(noted.other_hosts.len(), MOST_OTHER_HOSTS);
    }
}
