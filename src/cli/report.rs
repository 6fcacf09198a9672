//! `cpusetctl report`. pbs_mom waits for it, so it takes no lock and asks no server.

use anyhow::Result;

use super::{Call, Outcome, output};
use crate::node::Node;

pub fn run(call: &Call) -> Result<Outcome> {
    output::print(&format!("{}\n", Node::open(call.settings()?).report()?))?;
    Ok(Outcome::Fine)
}
