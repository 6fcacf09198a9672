//! Job ids. Root uses an id as the name of a file and of a cgroup. So the only way to make a
//! `JobId` from outside text is `parse`, which refuses anything like `../x`.

use std::{fmt, str::FromStr};

use anyhow::Result;
use cpusetctl_linux::host_name::same_host;
use cpusetctl_linux::{problem::ErrorKind, ticket::is_job_id};
use serde::Serialize;

/// An id such as `6`, `166[1].server`, `12.server:15001` or `12.server@other`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct JobId(compact_str::CompactString);

impl JobId {
    /// A placeholder for reports about processes that belong to no job.
    pub fn none() -> Self {
        Self("-".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The job's number with its array index, such as `166[1]`.
    pub fn sequence(&self) -> &str {
        &self.0[..self
            .0
            .bytes()
            .position(|byte| matches!(byte, b'.' | b'@' | b':'))
            .unwrap_or(self.0.len())]
    }

    /// The server's host name. Empty if the id leaves it out.
    pub fn server(&self) -> &str {
        let rest = self.0[self.sequence().len()..]
            .strip_prefix('.')
            .unwrap_or("");
        rest.split(['@', ':']).next().unwrap_or("")
    }

    /// Whether the two ids can name the same job. For example `12`, `12.srv` and
    /// `12.srv.example.org` all match.
    pub fn matches(&self, other: &Self) -> bool {
        self == other || self.sequence() == other.sequence() && self.has_server_of(other)
    }

    /// Whether the two ids can be from the same server. An id without a server fits any server.
    pub fn has_server_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.server(), other.server());
        ours.is_empty() || theirs.is_empty() || same_host(ours, theirs)
    }

    /// A key that sorts ids by number, so that 9 comes before 10.
    pub fn sort_key(&self) -> (Vec<u64>, String) {
        let numbers = self
            .sequence()
            .split(['[', ']'])
            .filter_map(|part| part.parse().ok());
        (numbers.collect(), self.0.to_string())
    }
}

impl FromStr for JobId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = Self(text.trim().into());
        let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let well_formed = match id.sequence().split_once('[') {
            Some((number, index)) => digits(number) && index.strip_suffix(']').is_some_and(digits),
            None => digits(id.sequence()),
        };
        if well_formed && is_job_id(&id.0) {
            return Ok(id);
        }
        let cure = "give the id as qstat -f shows it, such as 113051.server or 166[1].server";
        Err(ErrorKind::Input.error(format!("\"{text:.80}\" is not a job id"), cure))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(text: &str) -> JobId {
        text.parse().unwrap()
    }

    #[test]
    fn spellings_of_one_job_match() {
        for other in [
            "12",
            "12.srv",
            "12.SRV.example.org",
            "12.srv:15001",
            "12.srv@other",
        ] {
            assert!(id("12.srv").matches(&id(other)), "{other}");
        }
        for other in ["120.srv", "12.srv2", "12[1].srv"] {
            assert!(!id("12.srv").matches(&id(other)), "{other}");
        }
    }

    #[test]
    fn array_members_and_their_parent_are_different_jobs() {
        assert!(!id("12[3].srv").matches(&id("12[30].srv")));
        assert!(!id("12[3].srv").matches(&id("12[].srv")));
    }

    #[test]
    fn what_could_be_a_path_an_option_or_a_control_file_is_refused() {
        let long = format!("1.{}", "a".repeat(300));
        for text in [
            "", "..", "../1", "1/2", "1.a/..", "/1", "-1", "tasks", "1 2", "1.a\nb", "1[", "1[x]",
            &long,
        ] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
    }
}
