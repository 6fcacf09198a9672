//! The `S` records of accounting logs, each of which says that a run has started. Pure.
//!
//! A run's `E` record repeats nearly all of its `S` record. The `S` record still matters twice. On
//! OpenPBS it counts the CPUs that an exclusive job holds. And it is the only record of a run that
//! Torque has requeued or aborted.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use compact_str::CompactString;

use super::{Line, accounting};
use crate::saved::{AccountingRecord, Event};

#[derive(Default)]
pub struct Starts {
    /// The `S` records whose `E` hasn't been read, by the job's id and the run's start. Most of them
    /// are never needed, so the lines are kept unparsed.
    open: BTreeMap<(CompactString, u64), Box<str>>,
    /// For each job, the clock and the kind of every record which shows that an earlier run is over.
    stops: HashMap<CompactString, Vec<(u64, Event)>>,
}

impl Starts {
    /// Takes an `S` record and its line.
    pub fn add(&mut self, record: &AccountingRecord, line: &str) {
        // An array's parent has an `S` record too, but never runs.
        let Some(start) = record.start().filter(|_| !record.id.contains("[]")) else {
            return;
        };
        let key = |start| (CompactString::from(record.id), start);
        let has_earlier_run = self.open.range(key(0)..key(start)).next().is_some();
        if has_earlier_run || record.number("start_count") > Some(1) {
            self.add_stop(record);
        }
        self.open.insert(key(start), line.into());
    }

    /// Takes a record without figures after which the job's earlier run is over.
    pub fn add_stop(&mut self, record: &AccountingRecord) {
        let of_job = self.stops.entry(record.id.into()).or_default();
        of_job.extend(record.clock().map(|clock| (clock, record.event())));
    }

    pub fn has(&self, run: &Line) -> bool {
        self.open.contains_key(&key(run))
    }

    /// Forgets the `S` record of a run that has ended, and gives the run the CPUs that it held.
    pub fn close(&mut self, run: &mut Line) {
        if let Some(line) = self.open.remove(&key(run))
            && let Some(record) = AccountingRecord::of(&line)
        {
            count_held_cpus(run, &record);
        }
    }

    /// Forgets the `S` record of a run that is another user's.
    pub fn forget(&mut self, record: &AccountingRecord) {
        let start = record.start().unwrap_or(0);
        self.open.remove(&(record.id.into(), start));
    }

    /// Returns the runs that are over and have no `E` record. Also counts the jobs that Torque has
    /// requeued, and whose `S` record from before that is not in the input.
    pub fn finish(mut self) -> (Vec<Result<Line>>, usize) {
        self.stops.values_mut().for_each(|stops| stops.sort());
        let (mut runs, mut first_starts) = (Vec::new(), HashMap::new());
        for ((id, start), line) in &self.open {
            let Some(record) = AccountingRecord::of(line) else {
                continue;
            };
            let (Some(clock), Some(stops)) = (record.clock(), self.stops.get(id)) else {
                continue;
            };
            first_starts.entry(id).or_insert(clock);
            // The `S` record of a second run is among the stops itself, and is passed over here.
            let later = stops.partition_point(|&stop| stop <= (clock, Event::Started));
            if let Some((stopped, _)) = stops.get(later) {
                let run = accounting::start_of(&record).map(|run| Line {
                    ended: start.saturating_add(stopped - clock),
                    lacks_end: true,
                    ..run
                });
                runs.push(run.with_context(|| format!("the S record of job {id}")));
            }
        }
        let lacks_start = |(id, stops): &(_, &Vec<(u64, Event)>)| {
            let requeue = stops.iter().find(|(_, event)| *event == Event::Requeued);
            requeue.is_some_and(|(clock, _)| first_starts.get(id).is_none_or(|first| first > clock))
        };
        (runs, self.stops.iter().filter(lacks_start).count())
    }
}

fn key(run: &Line) -> (CompactString, u64) {
    (run.id.clone(), run.started.unwrap_or(0))
}

/// OpenPBS's `resource_assigned.ncpus` counts all CPUs of the vnodes that a job has to itself.
fn count_held_cpus(run: &mut Line, start: &AccountingRecord) {
    let Some(assigned) = start.number("resource_assigned.ncpus") else {
        return;
    };
    let asked = start.number("Resource_List.ncpus");
    let is_unchanged = run.cpus_granted() == asked && run.extra_held_seconds.is_none();
    if is_unchanged && Some(assigned) > asked {
        run.cpu_count = u32::try_from(assigned).ok();
    }
    // With `exclhost`, a job also keeps others from the host's other vnodes, such as `n1[1]`.
    let has = |name, part| start.get(name).is_some_and(|value| value.contains(part));
    let holds_other_vnodes = has("Resource_List.place", "exclhost") && has("exec_vnode", "[");
    run.cpu_count_is_at_least = holds_other_vnodes || !is_unchanged && Some(assigned) > asked;
}
