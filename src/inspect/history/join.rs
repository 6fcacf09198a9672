//! Finds the lines that tell of the same run: one from each of its hosts, and one from the server.
//! Pure.

use std::collections::HashSet;

use cpusetctl_pbs::short_name;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Line,
    packed::{Packed, Runs},
};

/// Lines of one run may be this far apart in time. Nodes' clocks differ, and a sister starts the job
/// before the first node does.
const SLACK_SECONDS: u64 = 5;

/// All that the input has about one run of a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Joined {
    /// The lines whose figures are summed. These are the nodes' lines, which are the more exact. If
    /// some of the nodes' lines are missing, the server's line stands here instead.
    pub lines: Vec<Line>,
    /// The server's line, if `lines` are the nodes'. It gives the figures that they lack.
    pub servers: Option<Box<Line>>,
    /// The nodes' lines, if `lines` is the server's. They still give lower bounds, and show kills.
    pub parts: Vec<Line>,
}

impl Joined {
    fn of(lines: Vec<Line>) -> Self {
        let (mut servers, nodes): (Vec<_>, Vec<_>) =
            lines.into_iter().partition(|line| line.from_server);
        let has_all_hosts = |servers: &Line| {
            let present: HashSet<_> = nodes.iter().map(|line| short_name(&line.host)).collect();
            let mut named = servers.host.split('+');
            named.all(|host| present.contains(&short_name(host)))
        };
        let (lines, servers, parts) = match servers.pop() {
            Some(servers) if has_all_hosts(&servers) => (nodes, Some(servers), Vec::new()),
            // Some nodes' figures tell more than a record that has none.
            Some(servers) if !servers.lacks_end || nodes.is_empty() => (vec![servers], None, nodes),
            _ => (nodes, None, Vec::new()),
        };
        Self {
            lines,
            servers: servers.map(Box::new),
            parts,
        }
    }

    fn servers_line(&self) -> Option<&Line> {
        let in_lines = self.lines.first().filter(|line| line.from_server);
        self.servers.as_deref().or(in_lines)
    }

    /// After a restart from a checkpoint, the server's record has the restart as its start, but the
    /// figures of the whole job. The runs before the checkpoint would then count twice. So they are
    /// taken from the end of `earlier`, and become parts of this run.
    fn take_runs_before_restart(&mut self, earlier: &mut Vec<Joined>) {
        let mut seconds = self.servers_line().map_or(0, seconds_before_start);
        let id = self.lines[0].id.clone();
        let is_uncounted = |run: &mut Joined| {
            run.lines[0].id == id && run.servers_line().is_none_or(|line| line.lacks_end)
        };
        while seconds > 0
            && let Some(run) = earlier.pop_if(is_uncounted)
        {
            if let Some(servers) = self.servers.take() {
                self.parts = std::mem::replace(&mut self.lines, vec![*servers]);
            }
            let took = run.ended().saturating_sub(start(&run.lines[0]));
            seconds = seconds.saturating_sub(took.saturating_add(SLACK_SECONDS));
            let nodes = run.lines.into_iter().filter(|line| !line.from_server);
            self.parts.extend(nodes);
        }
    }

    /// The nodes' own lines, whether or not they are all there.
    pub fn hosts(&self) -> impl Iterator<Item = &Line> {
        self.lines
            .iter()
            .chain(&self.parts)
            .filter(|line| !line.from_server)
    }

    pub fn ended(&self) -> u64 {
        self.lines.iter().map(|line| line.ended).max().unwrap_or(0)
    }

    fn order(&self) -> (u64, &str) {
        (self.ended(), &self.lines[0].id)
    }
}

/// All runs, in the order of their ends. They stay compressed, and can be read more than once.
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

/// Groups lines into runs. A line that comes twice counts once.
pub fn join(mut lines: Vec<Line>) -> Vec<Joined> {
    // A call that was killed and run again can have written its line twice. Only the first of the two
    // has the counters, so it has to sort first.
    lines.sort_by_cached_key(|line| {
        let id = line.id.clone();
        (id, start(line), line.run, line.lacks_end, line.ended)
    });
    // A run's `S` record stands for the run only if the input lacks its `E` record.
    lines.dedup_by(|line, kept| {
        line.lacks_end && kept.from_server && (&line.id, line.started) == (&kept.id, kept.started)
    });
    let mut runs: Vec<Vec<Line>> = Vec::new();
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
        // The end of an `S` record's run can be the next run's start. A node's line belongs to the
        // nearer of the two starts.
        let lines_end = match line.lacks_end {
            true => start(&line).midpoint(line.ended),
            false => line.ended,
        };
        let overlaps = start(&line) <= ended.saturating_add(SLACK_SECONDS);
        match same_job {
            Some(run) if overlaps && sources.insert(source.clone()) => {
                ended = ended.max(lines_end);
                run.push(line);
            }
            _ => {
                (sources, ended) = (HashSet::from([source]), lines_end);
                runs.push(vec![line]);
            }
        }
    }
    let mut joined = Vec::with_capacity(runs.len());
    for mut run in runs.into_iter().map(Joined::of) {
        run.take_runs_before_restart(&mut joined);
        joined.push(run);
    }
    joined
}

fn start(line: &Line) -> u64 {
    line.started.unwrap_or(line.ended)
}

/// How much of the walltime in the server's record doesn't fit between its start and its end.
pub(super) fn seconds_before_start(servers: &Line) -> u64 {
    let elapsed = servers.ended.saturating_sub(start(servers));
    let walltime = servers.walltime.unwrap_or(0.0) as u64;
    walltime.saturating_sub(elapsed.saturating_add(SLACK_SECONDS))
}
