//! `cpusetctl destroy`

use anyhow::{Context, Result};

use super::{Call, Outcome};
use crate::{
    node::{
        Node,
        stop::{self, Goal},
    },
    pbs::JobId,
    sys::privilege,
};

#[derive(clap::Args)]
pub struct Args {
    /// One that is gone already is no error
    #[arg(value_name = "JOBID")]
    job: String,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let id: JobId = args.job.parse()?;
    privilege::require_root("destroy")?;
    let node = Node::open(call.settings()?);
    let resident = node.find(&id)?.map_or_else(|| node.resident(&id), Ok)?;
    stop::end(&node, &resident, Goal::Gone).with_context(|| format!("job {}", resident.id))?;
    Ok(Outcome::Fine)
}
