//! Works out the CPU time that a run on OpenPBS has held, if its allocation changed while it ran. Pure.
//!
//! An allocation changes with `pbs_release_nodes`, or when a job gives spare nodes back at its start.
//! The records of one run can be in several daily files, and the files can come in any order.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use anyhow::{Context, Result};
use compact_str::CompactString;

use super::{Line, accounting};
use crate::saved::{AccountingRecord, Event};

const DAY: u64 = 86_400;
/// Two walltimes may differ by this much and still agree, because each phase's walltime is rounded.
const SLACK_SECONDS: f64 = 5.0;

#[derive(Default)]
pub struct Phases {
    /// The changes of each run, by the job's id and the run's start.
    changes: BTreeMap<(CompactString, Option<u64>), Vec<Change>>,
    /// For each job, when it was suspended (`true`) and resumed (`false`).
    suspensions: HashMap<CompactString, Vec<(u64, bool)>>,
    /// The runs that have ended, and of which more records may still come.
    waiting: Vec<End>,
}

/// Which accounting records a file had before the present one.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Before {
    #[default]
    Nothing,
    /// The file can be the output of `grep ';E;'`, which drops the records of a release.
    OnlyEnds,
    Others,
}

impl Before {
    /// Moves past one record, and returns what came before that record.
    pub fn advance(&mut self, event: Event) -> Self {
        let has_only_ends = *self != Self::Others && event == Event::Ended;
        let next = if has_only_ends {
            Self::OnlyEnds
        } else {
            Self::Others
        };
        std::mem::replace(self, next)
    }
}

/// A record that has an allocation. All times in this file are from `AccountingRecord::clock`.
struct Change {
    time: u64,
    event: Event,
    cpus: u32,
    walltime: Option<f64>,
    hosts: CompactString,
    request: Option<String>,
    memory_request: Option<u64>,
}

/// An `E` or `R` record.
struct End {
    time: u64,
    is_requeued: bool,
    /// The record looks like that of a job that has released nodes, and came without the others.
    seems_released: bool,
    run: Line,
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

    /// Takes a record that suspends a job, or lets it go on.
    pub fn add_suspension(&mut self, record: &AccountingRecord) {
        let change = record
            .clock()
            .map(|time| (time, record.event() == Event::Suspended));
        let of_job = self.suspensions.entry(record.id.into());
        of_job.or_default().extend(change);
    }

    /// Takes the run of an `E` or `R` record. Returns it, unless it has to wait for `finish` because
    /// other files can have more records of it. `has_start` says that its `S` record has been read.
    ///
    /// Waiting costs memory, but few runs wait. A day's records are in order, and the `e` record that
    /// shows a change comes just before its `E`.
    pub fn add_end(
        &mut self,
        record: &AccountingRecord,
        run: Line,
        before: Before,
        has_start: bool,
    ) -> Option<Line> {
        let Some(time) = record.clock().filter(|_| record.has("exec_vnode")) else {
            return Some(run);
        };
        let is_requeued = record.event() == Event::Requeued;
        let began_earlier = elapsed(&run) > time % DAY;
        // After a release, the walltime in the `E` can be that of the last phase alone.
        let has_gap = (run.walltime).is_some_and(|logged| !agree(logged, elapsed(&run) as f64));
        let has_several_vnodes = || {
            record
                .get("exec_vnode")
                .is_some_and(|all| all.contains('+'))
        };
        let seems_released =
            before != Before::Others && !has_start && has_gap && has_several_vnodes();
        let change_may_be_elsewhere =
            before == Before::Nothing || began_earlier && (is_requeued || time % DAY < 60);
        let start_may_be_elsewhere =
            began_earlier && !has_start && (before == Before::Others || run.cpu_count_is_at_least);
        let has_changes = self.changes.contains_key(&(run.id.clone(), run.started));
        if !(has_changes || seems_released || change_may_be_elsewhere || start_may_be_elsewhere) {
            return Some(run);
        }
        self.waiting.push(End {
            time,
            is_requeued,
            seems_released,
            run,
        });
        None
    }

    /// Returns the runs that have waited. Also returns the jobs that have an `e` record and no `E`.
    pub fn finish(mut self) -> (Vec<Line>, Vec<CompactString>) {
        for changes in self.changes.values_mut() {
            // Records of one second are ordered by their CPUs, since a release only takes CPUs away.
            // Equal records are dropped, so a file that is given twice counts once.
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
                return match end.seems_released {
                    true => without_phases(end.run.clone(), elapsed(&end.run) as f64),
                    false => end.run,
                };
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
    /// Whether the record ends a phase, and so has the allocation from before its own time.
    fn is_end(&self) -> bool {
        matches!(self.event, Event::PhaseEnded | Event::LastPhaseEnded)
    }
}

/// Completes a run from its changes. The run gets the allocation with which its script began, its
/// whole walltime, and the CPU time that it held.
fn with_phases(end: End, changes: &[Change], suspensions: &[(u64, bool)]) -> Line {
    let mut run = end.run.clone();
    let first = &changes[0];
    if first.event == Event::Pruned || end.is_requeued && first.event == Event::PhaseEnded {
        (run.host, run.cpu_count) = (first.hosts.clone(), Some(first.cpus));
        (run.request, run.memory_request) = (first.request.clone(), first.memory_request);
    } else if changes.len() == 1 && run.cpu_count == Some(first.cpus) && !end.is_requeued {
        // The `E` of a job that was only pruned has the hosts that it kept, and the first request.
        (run.request, run.memory_request) = (first.request.clone(), first.memory_request);
    }
    let began = (end.time).saturating_sub(elapsed(&run));
    let phases = phases(began, run.cpu_count, changes, &end);
    let running = |from, to| seconds_running(from, to, suspensions);
    let by_the_clock = running(began, end.time);
    let phases = match phases {
        None => return without_phases(run, by_the_clock),
        Some(phases) if phases.len() == 1 => return run,
        Some(phases) => phases,
    };
    let held = held_as_logged(changes, &end).unwrap_or_else(|| {
        // The server's clock includes hooks, and the mom's figures lag behind by up to a poll. So the
        // truth lies between the two.
        let (logged, held) = sum_of_logged_phases(changes, &end);
        run.walltime = Some(by_the_clock);
        if !agree(logged, by_the_clock) {
            run.walltime_at_least = Some(logged);
            return held;
        }
        let held = |phase: &Phase| running(phase.from, phase.to) * f64::from(phase.cpus);
        phases.iter().map(held).sum()
    });
    run.extra_held_seconds = run.held_seconds().map(|throughout| held - throughout);
    run
}

/// A run that has released nodes at an unknown time. It ran for at least its logged walltime.
fn without_phases(run: Line, by_the_clock: f64) -> Line {
    let logged = run.walltime.unwrap_or(0.0);
    Line {
        walltime: Some(by_the_clock),
        walltime_at_least: (!agree(logged, by_the_clock)).then_some(logged),
        lacks_phases: true,
        ..run
    }
}

/// The seconds from the run's start to its end.
fn elapsed(run: &Line) -> u64 {
    run.ended.saturating_sub(run.started.unwrap_or(run.ended))
}

/// Whether a walltime from the mom is within a few seconds, or a hundredth, of the server's clock.
fn agree(logged: f64, by_the_clock: f64) -> bool {
    by_the_clock - logged <= SLACK_SECONDS.max(by_the_clock / 100.0)
}

/// The walltime and the CPU time held that the phases' own records add up to. A requeued run has its
/// last phase in the `R` record.
fn sum_of_logged_phases(changes: &[Change], end: &End) -> (f64, f64) {
    let ends = changes.iter().filter(|change| change.is_end());
    let last = (end.run.walltime, end.run.cpu_count.unwrap_or(0));
    let all = ends.map(|change| (change.walltime, change.cpus));
    let (mut seconds, mut held) = (0.0, 0.0);
    for (walltime, cpus) in all.chain(end.is_requeued.then_some(last)) {
        seconds += walltime.unwrap_or(0.0);
        held += walltime.unwrap_or(0.0) * f64::from(cpus);
    }
    (seconds, held)
}

/// The run's phases, in order. `None` if the input lacks a change, which shows in a phase that ends
/// with other CPUs than it began with.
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

/// The CPU time held, from the phases' own walltimes. `None` unless these add up to the run's walltime.
/// Often they don't, because OpenPBS can write only the last phase's walltime into the `E`.
fn held_as_logged(changes: &[Change], end: &End) -> Option<f64> {
    let (seconds, held) = sum_of_logged_phases(changes, end);
    let has_last = changes
        .iter()
        .any(|change| change.event == Event::LastPhaseEnded);
    // A phase that ends before the mom's first report has a walltime of about 0. The sum would then
    // equal the last phase's walltime, and prove nothing.
    let first_is_counted = changes.iter().find(|change| change.is_end())?.walltime? > SLACK_SECONDS;
    let adds_up = (seconds - end.run.walltime?).abs() <= SLACK_SECONDS;
    (has_last && first_is_counted && adds_up).then_some(held)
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
