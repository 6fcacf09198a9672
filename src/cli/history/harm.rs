//! `cpusetctl history --harm`: the observed jobs that confinement would have harmed.

use anyhow::Result;
use cpusetctl_inspect::history::{
    harm::{self, Kind},
    join::InOrder,
    packed::Runs,
    read::{Filter, History},
};
use cpusetctl_linux::{cgroup::Usage, text::printable};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::history::measure;
use cpusetctl_settings::Settings;
use serde::Serialize;
use serde_json::json;

use crate::cli::{
    moms::AnyMom,
    output::{self, cell},
};

const NONE_OBSERVED: &str = "no job of observe mode was found, so nothing can be predicted
  set mode = \"observe\", run cpusetctl setup, and let jobs run; then run this on the node, or give nodes' histories as files\n";

#[derive(Serialize)]
struct Harmed {
    id: String,
    user: Option<String>,
    host: String,
    kind: Kind,
    reason: String,
}

/// Adds the observed jobs that still run on this node. What they will use is not known yet.
pub fn add_running(settings: &Settings, filter: &Filter, history: &mut History) -> Result<()> {
    let mom = AnyMom::detect(settings);
    let node = PbsNode::of(mom.get())?;
    for job in node.all()? {
        if job
            .record
            .as_ref()
            .is_some_and(|it| it.run.forecast.is_some())
        {
            history.add(measure::so_far(&node, &job, Usage::default()), filter);
        }
    }
    Ok(())
}

pub fn print(runs: Runs, in_json: bool) -> Result<()> {
    let (mut observed, mut harmed, mut rows) = (0, 0, Vec::new());
    let mut unsampled = 0;
    for run in InOrder::of(runs).iter() {
        let (lines, before) = (run.lines.iter().chain(&run.parts), rows.len());
        observed += usize::from(lines.clone().any(|line| line.forecast.is_some()));
        unsampled += usize::from(lines.clone().any(harm::lacks_a_sample));
        for line in lines {
            rows.extend(harm::of(line).into_iter().map(|(kind, reason)| Harmed {
                id: line.id.to_string(),
                user: line.user.as_ref().map(ToString::to_string),
                host: line.host.to_string(),
                kind,
                reason,
            }));
        }
        harmed += usize::from(rows.len() > before);
    }
    if in_json {
        return output::json(
            &json!({ "observed": observed, "harmed": harmed, "unsampled": unsampled, "harm": rows }),
        );
    }
    if observed == 0 {
        return output::print(NONE_OBSERVED);
    }
    let mut text = String::new();
    if !rows.is_empty() {
        let row = |it: &Harmed| {
            let user = it.user.as_deref().unwrap_or("");
            let mut cells = [&it.id, user, &it.host, it.kind.name()]
                .map(|it| cell(&it))
                .to_vec();
            cells.push(printable(&it.reason));
            cells
        };
        text += &output::table("JOB\tUSER\tHOST\tWOULD BE\tWHY", rows.iter().map(row))?;
        text += "\n";
    }
    for kind in [Kind::Shrunk, Kind::Refused, Kind::Killed] {
        if rows.iter().any(|it| it.kind == kind) {
            text += &format!("{}: {}\n", kind.name(), kind.cure());
        }
    }
    text += &format!("jobs observed: {observed}; would have been harmed: {harmed}\n");
    if unsampled > 0 {
        text += &format!(
            "memory is unknown for {unsampled} of them, so a limit may kill those too: they still run, or the mom has no usable sample\n"
        );
    }
    output::print(&text)
}
