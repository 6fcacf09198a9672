//! The result of one check.

use anyhow::Result;
use cpusetctl_linux::{problem::ErrorKind, text};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// The node works, but could work better.
    Advice,
    Fault,
    /// The check couldn't be made.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Check {
    pub fn of(name: &'static str, result: Result<Verdict>) -> Self {
        Self {
            name,
            verdict: Verdict::of(result),
        }
    }
}

impl Verdict {
    /// Turns a check's error into a fault.
    pub fn of(result: Result<Self>) -> Self {
        result.unwrap_or_else(|error| Self {
            status: Status::Fault,
            detail: text::cause(&error),
            cure: text::cure(&error),
        })
    }
}

pub fn fine(detail: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Ok,
        detail: detail.to_string(),
        cure: None,
    })
}

pub fn skipped(reason: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Skipped,
        detail: reason.to_string(),
        cure: None,
    })
}

pub fn advice(detail: impl ToString, cure: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Advice,
        detail: detail.to_string(),
        cure: Some(cure.to_string()),
    })
}

pub fn fault<T>(detail: impl std::fmt::Display, cure: impl std::fmt::Display) -> Result<T> {
    Err(ErrorKind::Node.error(detail, cure))
}

/// The verdict of a check that needs the server's description of this node, when there is none.
pub fn unlisted() -> Result<Verdict> {
    skipped("the server gave no description of this node")
}
