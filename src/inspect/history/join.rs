//! Finds the lines that tell of the same run: one from each of its hosts, and one from the server.
//! Pure.

use std::collections::HashSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Run,
    packed::{Packed, Runs},
};
use crate::pbs::short_name;

/// Nodes' clocks differ, and a sister starts before the first node.
const SLACK_SECONDS: u64 = 5;

/// All that the input has about one run of a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Joined {
    /// The nodes' lines, which are the more exact. If the server names a host whose line is missing,
    /// the server's line stands here instead.
    pub lines: Vec<Run>,
    /// The server's line, if `lines` are the nodes'. It fills their gaps.
    pub servers: Option<Box<Run>>,
}

impl Joined {
    pub fn of_one(line: Run) -> Self {
        Self {
            lines: vec![line],
            servers: None,
        }
    }

    fn of(lines: Vec<Run>) -> Self {
        let (mut servers, nodes): (Vec<_>, Vec<_>) =
            lines.into_iter().partition(|line| line.from_server);
        let has_all_hosts = |servers: &Run| {
            let present: HashSet<_> = nodes.iter().map(|line| short_name(&line.host)).collect();
            let mut named = servers.host.split('+');
            named.all(|host| present.contains(&short_name(host)))
        };
        match servers.pop() {
            Some(servers) if !has_all_hosts(&servers) => Self::of_one(servers),
            servers => Self {
                lines: nodes,
                servers: servers.map(Box::new),
            },
        }
    }

    pub fn ended(&self) -> u64 {
        self.lines.iter().map(|line| line.ended).max().unwrap_or(0)
    }

    fn order(&self) -> (u64, &str) {
        (self.ended(), &self.lines[0].id)
    }
}

/// Runs in the order of their ends, which can be gone through more than once.
pub struct InOrder(Vec<Packed<Joined>>);

impl InOrder {
    pub fn of(runs: Runs) -> Self {
        let sort = |batch| {
            let (mut joined, mut packed) = (join(batch), Packed::default());
            joined.sort_by(|one, other| one.order().cmp(&other.order()));
            for run in &joined {
                packed.push(run);
            }
            packed
        };
        Self(runs.into_batches().map(sort).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = Joined> {
        let batches = self.0.iter().map(Packed::iter);
        batches.kmerge_by(|one, other| one.order() < other.order())
    }
}

/// A line that comes twice counts once.
pub fn join(mut lines: Vec<Run>) -> Vec<Joined> {
    // A killed call can have written a line twice. The first of the two has the counters.
    let start = |line: &Run| line.started.unwrap_or(line.ended);
    lines.sort_by_cached_key(|line| (line.id.clone(), start(line), line.run, line.ended));
    let mut runs: Vec<Vec<Run>> = Vec::new();
    let (mut seen, mut sources, mut ended) = (HashSet::new(), HashSet::new(), 0_u64);
    for line in lines {
        let same_job = runs.last_mut().filter(|run| run[0].id == line.id);
        if same_job.is_none() {
            seen = HashSet::new();
        }
        let source = (!line.from_server).then(|| line.host.clone());
        let identity = line.run.unwrap_or(start(&line));
        if !seen.insert((line.host.clone(), identity, line.from_server)) {
            continue;
        }
        let overlaps = start(&line) <= ended.saturating_add(SLACK_SECONDS);
        match same_job {
            Some(run) if overlaps && sources.insert(source.clone()) => {
                ended = ended.max(line.ended);
                run.push(line);
            }
            _ => {
                (sources, ended) = (HashSet::from([source]), line.ended);
                runs.push(vec![line]);
            }
        }
    }
    runs.into_iter().map(Joined::of).collect()
}
