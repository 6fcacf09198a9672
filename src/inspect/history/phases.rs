//! Runs on OpenPBS whose allocation has changed: by `pbs_release_nodes`, or by giving spare nodes back
//! at the start. Their records can be in several daily files, which come in any order. Pure.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use anyhow::{Context, Result};
use compact_str::CompactString;

use super::{Run, accounting};
use crate::saved::{AccountingRecord, Event};

const DAY: u64 = 86_400;
/// Each phase's walltime is rounded.
const SLACK_SECONDS: f64 = 5.0;

#[derive(Default)]
pub struct Phases {
    /// By a job's id and its run's start.
    changes: BTreeMap<(CompactString, Option<u64>), Vec<Change>>,
    /// By a job's id: when it was suspended (`true`) and resumed.
    suspensions: HashMap<CompactString, Vec<(u64, bool)>>,
    waiting: Vec<End>,
}

/// A record with an allocation. All times here are on the server's wall clock.
struct Change {
    time: u64,
    event: Event,
    cpus: u32,
    walltime: Option<f64>,
    hosts: CompactString,
    request: Option<String>,
    memory_request: Option<u64>,
}

struct End {
    time: u64,
    is_requeued: bool,
    run: Run,
}

/// A time during which a run had the same CPUs.
struct Phase {
    from: u64,
    to: u64,
    cpus: u32,
}

impl Phases {
    /// Takes an `s`, `u`, `c` or `e` record.
    pub fn add_change(&mut self, record: &AccountingRecord) -> Result<()> {
        let run = accounting::phase_of(record)?;
        let change = Change {
            time: record
                .clock()
                .context("its time is not MM/DD/YYYY HH:MM:SS")?,
            event: record.event(),
            cpus: run.cpu_count.unwrap_or(0),
            walltime: run.walltime,
            hosts: run.host,
            request: run.request,
            memory_request: run.memory_request,
        };
        let of_run = self.changes.entry((run.id, run.started));
        of_run.or_default().push(change);
        Ok(())
    }

    /// Takes a record that stops a job, or lets it go on.
    pub fn add_suspension(&mut self, record: &AccountingRecord) {
        let change = record
            .clock()
            .map(|time| (time, record.event() == Event::Suspended));
        let of_job = self.suspensions.entry(record.id.into());
        of_job.or_default().extend(change);
    }

    /// Returns the run of an `E` or `R` record, unless it has to wait for `finish`. Few do: an `e` comes
    /// just before its `E`, and a day's records are in order.
    pub fn add_end(
        &mut self,
        record: &AccountingRecord,
        run: Run,
        starts_input: bool,
    ) -> Option<Run> {
        let Some(time) = record.clock().filter(|_| record.has("exec_vnode")) else {
            return Some(run);
        };
        let is_requeued = record.event() == Event::Requeued;
        let began_earlier = run.ended.saturating_sub(run.started.unwrap_or(run.ended)) > time % DAY;
        let sign_may_be_elsewhere =
            starts_input || began_earlier && (is_requeued || time % DAY < 60);
        if !sign_may_be_elsewhere && !self.changes.contains_key(&(run.id.clone(), run.started)) {
            return Some(run);
        }
        self.waiting.push(End {
            time,
            is_requeued,
            run,
        });
        None
    }

    /// The runs that have waited, and the jobs that have an `e` record without an `E` after it.
    pub fn finish(mut self) -> (Vec<Run>, Vec<CompactString>) {
        for changes in self.changes.values_mut() {
            // Within a second the allocation only shrinks. A file that is given twice counts once.
            let key = |change: &Change| {
                (
                    change.time,
                    Reverse(change.cpus),
                    change.is_end(),
                    change.event as u8,
                )
            };
            changes.sort_by_key(key);
            changes.dedup_by_key(|change| key(change));
        }
        self.suspensions
            .values_mut()
            .for_each(|times| times.sort_by_key(|&(time, _)| time));
        let completed = |end: End| {
            let Some(changes) = self.changes.get(&(end.run.id.clone(), end.run.started)) else {
                return end.run;
            };
            let suspensions = self.suspensions.get(&end.run.id);
            with_phases(end, changes, suspensions.map_or(&[], Vec::as_slice))
        };
        let runs: Vec<_> = self.waiting.into_iter().map(completed).collect();
        for run in &runs {
            self.changes.remove(&(run.id.clone(), run.started));
        }
        let is_last = |change: &Change| change.event == Event::LastPhaseEnded;
        self.changes
            .retain(|_, changes| changes.iter().any(is_last));
        (runs, self.changes.into_keys().map(|(id, _)| id).collect())
    }
}

impl Change {
    /// Whether its allocation is the one before it.
    fn is_end(&self) -> bool {
        matches!(self.event, Event::PhaseEnded | Event::LastPhaseEnded)
    }
}

/// The run, with the allocation that its script began with, its whole walltime, and what it held.
fn with_phases(end: End, changes: &[Change], suspensions: &[(u64, bool)]) -> Run {
    let mut run = end.run.clone();
    let first = &changes[0];
    if first.event == Event::Pruned || end.is_requeued && first.event == Event::PhaseEnded {
        (run.host, run.cpu_count) = (first.hosts.clone(), Some(first.cpus));
        (run.request, run.memory_request) = (first.request.clone(), first.memory_request);
    } else if changes.len() == 1 && run.cpu_count == Some(first.cpus) && !end.is_requeued {
        // The `E` of a job that was only pruned has the hosts that it kept, and the first request.
        (run.request, run.memory_request) = (first.request.clone(), first.memory_request);
    }
    let began = (end.time).saturating_sub(run.ended.saturating_sub(run.started.unwrap_or(0)));
    let phases = phases(began, run.cpu_count, changes, &end);
    let running = |from, to| seconds_running(from, to, suspensions);
    match phases.as_deref() {
        Some([_]) => {}
        Some(phases) => {
            let held = held_as_logged(changes, run.walltime).unwrap_or_else(|| {
                run.walltime = Some(running(began, end.time));
                let held = |phase: &Phase| running(phase.from, phase.to) * f64::from(phase.cpus);
                phases.iter().map(held).sum()
            });
            run.extra_held_seconds = run.held_seconds().map(|throughout| held - throughout);
        }
        None => (run.walltime, run.lacks_phases) = (Some(running(began, end.time)), true),
    }
    run
}

/// `None` if the input lacks some: the allocation with which one ends is not the one that it began with.
fn phases(
    began: u64,
    first_cpus: Option<u32>,
    changes: &[Change],
    end: &End,
) -> Option<Vec<Phase>> {
    let (mut phases, mut from, mut cpus) = (Vec::new(), began, first_cpus);
    for change in changes {
        let to = change.time.clamp(from, end.time.max(from));
        match change.event {
            _ if change.is_end() && cpus.is_some_and(|cpus| cpus != change.cpus) => return None,
            Event::LastPhaseEnded => cpus = Some(change.cpus),
            Event::PhaseEnded => {
                phases.push(Phase {
                    from,
                    to,
                    cpus: change.cpus,
                });
                (from, cpus) = (to, None);
            }
            Event::Pruned if phases.is_empty() => {}
            Event::PhaseBegan if phases.is_empty() => return None,
            _ => {
                phases.extend(cpus.map(|cpus| Phase { from, to, cpus }));
                (from, cpus) = (to, Some(change.cpus));
            }
        }
    }
    let last = end.run.cpu_count.filter(|_| end.is_requeued);
    if cpus.zip(last).is_some_and(|(cpus, last)| cpus != last) {
        return None;
    }
    phases.push(Phase {
        from,
        to: end.time,
        cpus: cpus.or(last)?,
    });
    Some(phases)
}

/// From the phases' own walltimes, if those add up to the run's. Often they don't: after a release,
/// OpenPBS can write the last phase's walltime into the `E`, and after a second one too little.
fn held_as_logged(changes: &[Change], walltime: Option<f64>) -> Option<f64> {
    let (mut seconds, mut held) = (0.0, 0.0);
    for change in changes.iter().filter(|change| change.is_end()) {
        seconds += change.walltime?;
        held += change.walltime? * f64::from(change.cpus);
    }
    let has_last = changes
        .iter()
        .any(|change| change.event == Event::LastPhaseEnded);
    // Before the mom's first report a phase has no walltime, and any sum would fit.
    let first_is_counted = changes.iter().find(|change| change.is_end())?.walltime? > SLACK_SECONDS;
    (has_last && first_is_counted && (seconds - walltime?).abs() <= SLACK_SECONDS).then_some(held)
}

/// The seconds between two times, without those in which the job was suspended. A job can't release
/// vnodes while it is suspended, so it runs at `from`.
fn seconds_running(from: u64, to: u64, suspensions: &[(u64, bool)]) -> f64 {
    let (mut seconds, mut since) = (0, Some(from));
    let later = &suspensions[suspensions.partition_point(|&(time, _)| time < from)..];
    for &(time, stops) in later.iter().take_while(|&&(time, _)| time <= to) {
        seconds += since.map_or(0, |since| time - since);
        since = (!stops).then_some(time);
    }
    (seconds + since.map_or(0, |since| to.saturating_sub(since))) as f64
}
