//! Reads nodes' histories and accounting logs, in any mix. Input is read a line at a time, and only
//! the runs that pass the filter are kept.

use std::{
    collections::HashSet,
    io::{BufRead, Read},
};

use anyhow::{Context, Result, anyhow, ensure};
use compact_str::CompactString;
use cpusetctl_linux::{sys::input, text};
use cpusetctl_pbs::{JobId, ending};

use super::{
    Line, VERSION, accounting,
    packed::Runs,
    phases::{Before, Phases},
    starts::Starts,
};
use crate::saved::{AccountingRecord, Event, HIDES_EXCLUSIVE_JOBS};

/// A line can be long, because an accounting record names every host of its job.
const LONGEST_LINE: u64 = 16 << 20;
const MOST_NOTES: usize = 100;

#[derive(Default)]
pub struct Filter {
    pub job: Option<JobId>,
    pub user: Option<String>,
    /// `since` and `until` are in seconds since 1970. A run counts if any part of it lies between them.
    pub since: Option<u64>,
    pub until: Option<u64>,
}

#[derive(Default)]
pub struct History {
    pub runs: Runs,
    /// The place and the cause of the first few damaged lines. `damaged` counts them all.
    pub damage: Vec<String>,
    pub damaged: usize,
    /// What the input lacks, though nothing in it is damaged.
    pub notes: Vec<String>,
    phases: Phases,
    starts: Starts,
    /// The jobs that have a `D` record, and no `E` yet.
    deleted: HashSet<CompactString>,
    /// What the present input had before the line that is being read.
    before: Before,
    has_torques_runs: bool,
    has_nodes_lines: bool,
}

impl Filter {
    /// An array's id stands for its members, so both `21` and `21[]` find `21[1].head`.
    fn wants(&self, id: &str, user: Option<&str>) -> bool {
        let is_that_job = |wanted: &JobId| {
            let number = wanted.sequence().trim_end_matches("[]");
            let Some(rest) = id.strip_prefix(number) else {
                return false;
            };
            let server = match rest.strip_prefix('[') {
                Some(member) => member.split_once(']').map_or("", |(_, server)| server),
                None => rest,
            };
            let [one, other] = [
                format!("{number}{server}"),
                wanted.as_str().replacen("[]", "", 1),
            ]
            .map(|id| id.parse::<JobId>());
            one.is_ok_and(|one| other.is_ok_and(|other| one.matches(&other)))
        };
        self.user
            .as_deref()
            .is_none_or(|wanted| user == Some(wanted))
            && self.job.as_ref().is_none_or(is_that_job)
    }

    fn is_in_time(&self, run: &Line) -> bool {
        // After a restart from a checkpoint, the server's `start` is the time of the restart. The
        // walltime then shows that the job began earlier.
        let by_walltime = run.ended.saturating_sub(run.walltime.unwrap_or(0.0) as u64);
        let started = run.started.unwrap_or(run.ended).min(by_walltime);
        self.since.is_none_or(|since| run.ended >= since)
            && self.until.is_none_or(|until| started <= until)
    }
}

impl History {
    /// Adds one input, which has to be UTF-8 already. Fails only past a limit. Call `finish` after the
    /// last input.
    pub fn read(&mut self, source: &str, mut input: impl BufRead, filter: &Filter) -> Result<()> {
        let (mut line, mut has_runs, damaged) = (String::new(), false, self.damaged);
        self.before = Before::Nothing;
        for number in 1.. {
            line.clear();
            let added = match input.by_ref().take(LONGEST_LINE).read_line(&mut line) {
                Ok(0) => break,
                Ok(length) if length as u64 == LONGEST_LINE => {
                    let cause = format!("line {number} is longer than the limit of 16 MiB");
                    return Err(input::too_large(source, cause));
                }
                Ok(_) => self.add_line(line.trim(), line.ends_with('\n'), filter),
                Err(error) if input::is_past_limit(&error) => {
                    return Err(input::too_large(source, error));
                }
                Err(error) => {
                    self.reject(format!(
                        "{source}, line {number}: {error}; the rest of it is left out"
                    ));
                    break;
                }
            };
            match added {
                Ok(is_run) => has_runs |= is_run,
                Err(error) => {
                    self.reject(format!("{source}, line {number}: {}", text::cause(&error)))
                }
            }
            self.runs.check_size()?;
            if self.damaged > input::MAX_DAMAGED {
                let first = &self.damage[0];
                let cause =
                    format!("more than the limit of 100,000 lines are damaged; the first: {first}");
                return Err(input::too_large(source, cause));
            }
        }
        if !has_runs && self.damaged == damaged {
            self.note(format!("{source} has no run that has ended"));
        }
        Ok(())
    }

    /// Adds the runs that had to wait, because their records can be spread over several inputs.
    pub fn finish(&mut self, filter: &Filter) {
        let (runs, without_end) = std::mem::take(&mut self.phases).finish();
        for run in runs {
            if run.lacks_phases && filter.is_in_time(&run) {
                self.note(format!(
                    "job {} has released nodes or seems to have, and its CPU time held is unknown: add the whole log of each day that it ran",
                    run.id
                ));
            }
            self.keep_ended(run, filter);
        }
        for id in without_end {
            self.reject(format!("job {id}: no E record follows its e record"));
        }
        let (runs, requeued_without_start) = std::mem::take(&mut self.starts).finish();
        for run in runs {
            match run {
                Ok(run) => self.add(run, filter),
                Err(error) => self.reject(text::cause(&error)),
            }
        }
        if self.has_torques_runs && !self.has_nodes_lines {
            self.note(HIDES_EXCLUSIVE_JOBS.to_owned());
        }
        if requeued_without_start > 0 {
            self.notes.push(format!(
                "runs that Torque requeued are left out if the input has neither their S record nor a node's line; jobs that lack that record: {requeued_without_start}"
            ));
        }
    }

    /// Returns whether the line tells of a run that has ended, wanted or not.
    fn add_line(&mut self, line: &str, has_newline: bool, filter: &Filter) -> Result<bool> {
        if line.is_empty() {
            return Ok(false);
        }
        ensure!(
            !line.contains('\r'),
            "its lines end in CR alone, which tr '\\r' '\\n' mends"
        );
        let Some(record) = AccountingRecord::of(line) else {
            let run = parse(line)?;
            self.has_nodes_lines = true;
            self.add(run, filter);
            return Ok(true);
        };
        let is_wanted = || filter.wants(record.id, record.user());
        // A record without fields doesn't name its user, so only its id can be checked.
        let may_be_wanted = || filter.wants(record.id, filter.user.as_deref());
        let before = self.before.advance(record.event());
        match record.event() {
            Event::Other => {
                if record.is_deletion() && may_be_wanted() {
                    self.deleted.insert(record.id.into());
                }
                return Ok(false);
            }
            Event::Started => {
                if may_be_wanted() {
                    self.starts.add(&record, line);
                }
                return Ok(false);
            }
            Event::Suspended | Event::GoesOn => {
                self.phases.add_suspension(&record);
                return Ok(false);
            }
            Event::Stopped if may_be_wanted() => self.starts.add_stop(&record),
            Event::Requeued if record.user().is_none() && may_be_wanted() => {
                self.starts.add_stop(&record)
            }
            Event::Stopped => {}
            _ if !is_wanted() => self.starts.forget(&record),
            Event::Ended | Event::Requeued => {
                let was_deleted = self.deleted.remove(record.id);
                if let Some(mut run) = accounting::run_of(&record, has_newline)? {
                    if was_deleted {
                        run.ending = Some(ending::of_deleted_job(run.ending));
                    }
                    self.has_torques_runs = self.has_torques_runs || !record.has("exec_vnode");
                    let has_start = self.starts.has(&run);
                    if let Some(run) = self.phases.add_end(&record, run, before, has_start) {
                        self.keep_ended(run, filter);
                    }
                }
            }
            Event::Pruned | Event::PhaseEnded | Event::PhaseBegan | Event::LastPhaseEnded => {
                self.phases.add_change(&record)?
            }
        }
        Ok(true)
    }

    /// Keeps the run of an `E` or `R` record.
    fn keep_ended(&mut self, mut run: Line, filter: &Filter) {
        self.starts.close(&mut run);
        self.keep(run, filter);
    }

    /// Adds a run that has not come from a text.
    pub fn add(&mut self, run: Line, filter: &Filter) {
        if filter.wants(&run.id, run.user.as_deref()) {
            self.keep(run, filter);
        }
    }

    fn keep(&mut self, run: Line, filter: &Filter) {
        if filter.is_in_time(&run) {
            self.runs.push(run);
        }
    }

    fn reject(&mut self, place_and_cause: String) {
        self.damaged += 1;
        if self.damage.len() < MOST_NOTES {
            self.damage.push(place_and_cause);
        }
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MOST_NOTES {
            self.notes.push(note);
        }
    }
}

/// Parses a line of a node's history.
fn parse(line: &str) -> Result<Line> {
    // pdsh and grep put a name in front of each line.
    let start = line
        .find('{')
        .context("it is neither a line of a history nor an accounting record")?;
    let run: Line = serde_json::from_str(&line[start..]).map_err(|error| match error.is_eof() {
        true => anyhow!("it is cut short"),
        false => anyhow!("{}", error.to_string().replace(" at line 1 ", " at ")),
    })?;
    ensure!(run.version <= VERSION, "it is from a later release");
    Ok(run)
}
