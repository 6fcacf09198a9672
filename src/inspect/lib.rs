//! This crate looks at a cluster and changes nothing. It reads saved output, audits, counts usage,
//! and sums up the history.
//!
//! Users run this code on files from anywhere. Nothing that starts or ends a job imports it.

pub mod audit;
pub mod history;
pub mod saved;
#[cfg(test)]
mod tests;
