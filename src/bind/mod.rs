//! Divides what a job has on one host among the job's ranks there, for `cpusetctl bind` and
//! `plan --ranks`. None of this runs as root.
//!
//! Every rank works out all the shares by itself, and takes its own. The ranks agree without talking
//! to each other, because everything but `job.rs` is a pure function.

pub mod gpus;
pub mod job;
pub mod rank;
pub mod shares;
#[cfg(test)]
mod tests;
pub mod variables;

use std::{env, ffi::OsString};

/// The caller's environment variables, in their order.
pub struct Environment(pub Vec<(OsString, OsString)>);

impl Environment {
    pub fn of_this_process() -> Self {
        Self(env::vars_os().collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(other, _)| other == name)?;
        value.to_str()
    }

    /// Like `get`, but an empty variable counts as unset.
    pub fn filled(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.is_empty())
    }

    pub fn with(mut self, changes: Vec<(&str, String)>) -> Vec<(OsString, OsString)> {
        (self.0).retain(|(name, _)| !changes.iter().any(|(changed, _)| name == changed));
        let added = changes.into_iter();
        (self.0).extend(added.map(|(name, value)| (name.into(), value.into())));
        self.0
    }
}
