//! Reads nodes' histories and accounting logs, in any mix. It streams, and keeps only what is wanted.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Run, VERSION, accounting, packed::Runs, phases::Phases};
use crate::{
    pbs::JobId,
    saved::{AccountingRecord, Event},
    sys::input,
    text,
};

/// An accounting record names every host of its job.
const LONGEST_LINE: u64 = 16 << 20;
const MOST_NOTES: usize = 100;

#[derive(Default)]
pub struct Filter {
    pub job: Option<JobId>,
    pub user: Option<String>,
    /// In seconds since 1970. A run counts if any of it lies between the two.
    pub since: Option<u64>,
    pub until: Option<u64>,
}

#[derive(Default)]
pub struct History {
    pub runs: Runs,
    /// The place and cause of the first few.
    pub damage: Vec<String>,
    pub damaged: usize,
    /// What the input lacks, though nothing in it is damaged.
    pub notes: Vec<String>,
    phases: Phases,
    /// Torque's `R` records.
    requeued: usize,
    /// No line of the present input has been read yet.
    starts_input: bool,
}

impl Filter {
    /// An array's id, with or without its brackets, stands for its members.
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

    fn is_in_time(&self, run: &Run) -> bool {
        // After a restart from a checkpoint, the server's start is that of the restart.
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
        self.starts_input = true;
        for number in 1.. {
            line.clear();
            let added = match input.by_ref().take(LONGEST_LINE).read_line(&mut line) {
                Ok(0) => break,
                Ok(length) if length as u64 == LONGEST_LINE => {
                    let cause = format!("line {number} is longer than the limit of 16 MiB");
                    return Err(input::too_large(source, cause));
                }
                Ok(_) => self.add_line(line.trim(), filter),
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

    /// Adds the runs whose records can be in several inputs.
    pub fn finish(&mut self, filter: &Filter) {
        let (runs, without_end) = std::mem::take(&mut self.phases).finish();
        for run in runs {
            if run.lacks_phases && filter.is_in_time(&run) {
                self.note(format!(
                    "job {} has released nodes, and its CPU time held is unknown: add the logs of each day that it ran",
                    run.id
                ));
            }
            self.keep(run, filter);
        }
        for id in without_end {
            self.reject(format!("job {id}: no E record follows its e record"));
        }
        if self.requeued > 0 {
            self.notes.push(format!(
                "runs that Torque requeued are left out, since its log has no figures of them; the logs have {} in all",
                self.requeued
            ));
        }
    }

    /// Returns whether the line tells of a run that has ended, wanted or not.
    fn add_line(&mut self, line: &str, filter: &Filter) -> Result<bool> {
        if line.is_empty() {
            return Ok(false);
        }
        ensure!(
            !line.contains('\r'),
            "its lines end in CR alone, which tr '\\r' '\\n' mends"
        );
        let starts_input = std::mem::take(&mut self.starts_input);
        let Some(record) = AccountingRecord::of(line) else {
            let run = parse(line)?;
            if filter.wants(&run.id, run.user.as_deref()) {
                self.keep(run, filter);
            }
            return Ok(true);
        };
        let is_wanted = || filter.wants(record.id, record.user());
        // For a record that doesn't name its user.
        let may_be_wanted = || filter.wants(record.id, filter.user.as_deref());
        match record.event() {
            Event::Started | Event::Stopped | Event::Other => return Ok(false),
            Event::Suspended | Event::GoesOn => {
                self.phases.add_suspension(&record);
                return Ok(false);
            }
            Event::Requeued if record.user().is_none() => {
                self.requeued += usize::from(may_be_wanted())
            }
            _ if !is_wanted() => {}
            Event::Ended | Event::Requeued => {
                let run = accounting::run_of(&record)?;
                if let Some(run) =
                    run.and_then(|run| self.phases.add_end(&record, run, starts_input))
                {
                    self.keep(run, filter);
                }
            }
            Event::Pruned | Event::PhaseEnded | Event::PhaseBegan | Event::LastPhaseEnded => {
                self.phases.add_change(&record)?
            }
        }
        Ok(true)
    }

    fn keep(&mut self, run: Run, filter: &Filter) {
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

/// A line of a node's history.
fn parse(line: &str) -> Result<Run> {
    // pdsh and grep put a name in front of each line.
    let start = line
        .find('{')
        .context("it is neither a line of a history nor an accounting record")?;
    let run: Run = serde_json::from_str(&line[start..]).map_err(|error| match error.is_eof() {
        true => anyhow!("it is cut short"),
        false => anyhow!("{}", error.to_string().replace(" at line 1 ", " at ")),
    })?;
    ensure!(run.version <= VERSION, "it is from a later release");
    Ok(run)
}
