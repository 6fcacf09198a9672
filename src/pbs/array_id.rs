//! What a job's id says about job arrays. `12[]` is a whole array, and `12[3]` is one member.

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;

use crate::JobId;

pub trait ArrayId {
    /// The array's number, such as `12` for `12[3]` or `12[]`. `None` for an ordinary job.
    fn array(&self) -> Option<&str>;

    /// Whether the id stands for a whole array. Only an array's members run.
    fn is_array_parent(&self) -> bool;

    /// `12[].server` for `12.server`. `None` if the id has brackets already.
    fn as_array(&self) -> Option<JobId>;

    /// Whether this id names `job` or its array. Both `12` and `12[]` include `12[3]`.
    fn includes(&self, job: &JobId) -> bool;

    /// Fails for the id of a whole array.
    fn check_runs(&self) -> Result<()>;
}

impl ArrayId for JobId {
    fn array(&self) -> Option<&str> {
        Some(self.sequence().split_once('[')?.0)
    }

    fn is_array_parent(&self) -> bool {
        self.sequence().ends_with("[]")
    }

    fn as_array(&self) -> Option<JobId> {
        let (number, rest) = self.as_str().split_at(self.sequence().len());
        format!("{number}[]{rest}").parse().ok()
    }

    fn includes(&self, job: &JobId) -> bool {
        let number = self.sequence().trim_end_matches("[]");
        self.matches(job) || job.array() == Some(number) && self.has_server_of(job)
    }

    fn check_runs(&self) -> Result<()> {
        if self.is_array_parent() {
            return Err(ErrorKind::Input.error(
                "it stands for a whole array, which has no cpuset",
                "name one member, such as 12[3]",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_empty_brackets_stand_for_a_whole_array() {
        let is_whole = |id: &str| id.parse::<JobId>().unwrap().is_array_parent();
        assert!(is_whole("12[].srv"));
        assert!(!is_whole("12[3].srv"));
    }
}
