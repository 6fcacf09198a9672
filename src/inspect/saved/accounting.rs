//! A line of either server's accounting log: `03/02/2024 08:30:05;E;119.head;user=bob queue=batch …`.

use anyhow::Result;
use cpusetctl_pbs::{Attributes, Flavor, Job, asked::L_REQUEST};
use memchr::{memchr, memchr2, memrchr2};

/// The most bytes before a record's first `;`: its time, and a file's name that grep has added.
const LONGEST_START: usize = 256;
/// The name that Torque's log has for the attribute `L_Request`, which holds qsub's `-L`.
const LOGGED_L_REQUEST: &str = "Resource_Request_2.0";

/// A note for figures that come from Torque's log alone.
pub const HIDES_EXCLUSIVE_JOBS: &str = "Torque's log doesn't mark a job that has its nodes to itself (qsub -n), so such a job counts with its slots alone";

pub struct AccountingRecord<'a> {
    time: &'a str,
    kind: &'a str,
    pub id: &'a str,
    fields: &'a str,
}

/// What a record says has happened to its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// `S`.
    Started,
    /// OpenPBS's `s`: the job has given its spare nodes back before its script began.
    Pruned,
    /// OpenPBS's `u`: the job releases vnodes. The record has the allocation up to now.
    PhaseEnded,
    /// OpenPBS's `c`, which follows `u` and has the allocation from now on.
    PhaseBegan,
    /// OpenPBS's `e`, which comes just before the `E` of a job whose allocation has changed, and has
    /// the last allocation. After a release, the `E` has the first.
    LastPhaseEnded,
    /// `E`.
    Ended,
    /// `R`. OpenPBS's has the last allocation and the run's figures, and Torque's has nothing.
    Requeued,
    /// `A`, or a `C` after which the job waits in its checkpoint. The job has left its nodes.
    Stopped,
    /// OpenPBS's `z`.
    Suspended,
    /// OpenPBS's `r`, or `T`, a restart from a checkpoint: the job runs on its earlier hosts. The
    /// same holds after the `C` that Torque writes for `qchkpt`. None of the three has attributes.
    GoesOn,
    /// Any record that leaves the job's CPUs as they are, such as `Q`, or the `D` before an `E`.
    Other,
}

impl<'a> AccountingRecord<'a> {
    /// `None` if the line is no such record. grep can have put a file's name in front of it.
    pub fn of(line: &'a str) -> Option<Self> {
        let (time, rest) = after_time(line)?;
        let (kind, rest) = rest.split_once(';')?;
        let (id, fields) = rest.split_once(';')?;
        (kind.len() == 1).then_some(Self {
            time,
            kind,
            id,
            fields,
        })
    }

    /// Whether a line that is no record looks like the start or the end of a record.
    pub fn is_fragment(line: &str) -> bool {
        let is_head = |(_, rest): (&str, &str)| rest.split(';').next().unwrap_or("").len() <= 1;
        // tracejob prints a record's fields after a date and blanks.
        let is_traced = || matches!(line.as_bytes(), [_, _, b'/', _, _, b'/', ..]);
        after_time(line).is_some_and(is_head)
            || line.contains(" exec_host=") && line.contains(" start=") && !is_traced()
    }

    pub fn event(&self) -> Event {
        match self.kind {
            "S" => Event::Started,
            "s" => Event::Pruned,
            "u" => Event::PhaseEnded,
            "c" => Event::PhaseBegan,
            "e" => Event::LastPhaseEnded,
            "E" => Event::Ended,
            "R" => Event::Requeued,
            "C" if self.fields.trim() == "Checkpointed" => Event::GoesOn,
            "A" | "C" => Event::Stopped,
            "z" => Event::Suspended,
            "T" | "r" => Event::GoesOn,
            _ => Event::Other,
        }
    }

    /// Whether this is a `D`: someone has deleted the job. If the job was running, its `E` follows.
    pub fn is_deletion(&self) -> bool {
        self.kind == "D"
    }

    /// When the record was written, in seconds. The log doesn't tell the server's time zone, so this
    /// can be compared with other records' clocks, but not with the fields `start` and `end`.
    pub fn clock(&self) -> Option<u64> {
        let mut numbers = self.time.rsplit(|sign: char| !sign.is_ascii_digit());
        let mut next = || numbers.next()?.parse::<u16>().ok().map(u64::from);
        let (second, minute, hour) = (next()?, next()?, next()?);
        let (year, day, month) = (next()?, next()?, next()?);
        // With years that start in March, the leap day comes last.
        let (year, month) = match month {
            3.. => (year, month - 3),
            _ => (year.checked_sub(1)?, month + 9),
        };
        let days = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day;
        Some(days.checked_sub(719_469)? * 86_400 + hour * 3600 + minute * 60 + second)
    }

    /// When the run began, in seconds since 1970. All records of one run have the same, unless it
    /// is restarted from a checkpoint.
    pub fn start(&self) -> Option<u64> {
        self.number("start").filter(|&start| start > 0)
    }

    /// The value of a field that holds a number.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    /// The value of a field. Of two values the last counts, as in `attributes`.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        if !self.fields.contains(name) {
            return None;
        }
        let (_, value) = self.pairs().filter(|(other, _)| *other == name).last()?;
        Some(value)
    }

    /// The name and the value with which the line ends.
    pub fn last_field(&self) -> (&'a str, &'a str) {
        let last = self.fields.rsplit([' ', '\t']).next().unwrap_or("");
        last.split_once('=').unwrap_or((last, ""))
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains(name) && self.pairs().any(|(other, _)| other == name)
    }

    /// The job's owner. Here the first value counts, since it comes before any text that users control.
    pub fn user(&self) -> Option<&'a str> {
        self.pairs()
            .find_map(|(name, value)| (name == "user").then_some(value))
    }

    /// The fields whose names are wanted. A job's name or account can imitate a field, as in
    /// `jobname=x end=1`. The server's own field comes later, so of two values the last counts.
    pub fn attributes(&self, wants: impl Fn(&str) -> bool) -> Attributes {
        let pairs: Vec<_> = self.pairs().filter(|(name, _)| wants(name)).collect();
        [("Job_Id", self.id)]
            .into_iter()
            .chain(pairs.into_iter().rev())
            .collect()
    }

    /// The job, from this record's `attributes`.
    pub fn job(&self, attributes: Attributes) -> Result<Job> {
        let names_gpus = attributes.has("exec_gpus");
        let mut job = Job::from_attributes(attributes)?;
        job.user = self.user().unwrap_or("").into();
        // Torque logs that a job has asked for GPUs, and not which it has got.
        if job.flavor == Flavor::Torque && !names_gpus && self.asks_for_gpus() {
            job.exec_gpus = None;
        }
        Ok(job)
    }

    fn asks_for_gpus(&self) -> bool {
        let is_some = |count: &str| !count.starts_with('0');
        self.fields.contains("gpus=")
            && self.pairs().any(|(name, value)| match name {
                "Resource_List.gpus" => is_some(value),
                "Resource_List.nodes" | "Resource_List.neednodes" | L_REQUEST => {
                    value.split(":gpus=").skip(1).any(is_some)
                }
                _ => false,
            })
    }

    /// Each field's name and value. OpenPBS puts a value that has blanks into quotes.
    fn pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut rest = self.fields;
        std::iter::from_fn(move || {
            // `memchr` finds these bytes several times faster than `split_once` does.
            let sign = memchr(b'=', rest.as_bytes())?;
            let (before, after) = (&rest[..sign], &rest[sign + 1..]);
            let blank = memrchr2(b' ', b'\t', before.as_bytes());
            let name = &before[blank.map_or(0, |blank| blank + 1)..];
            if name == LOGGED_L_REQUEST {
                let value;
                (value, rest) = split_l_request(after);
                return Some((L_REQUEST, value));
            }
            let quoted = |quote| after.strip_prefix(quote)?.split_once(quote);
            // Torque quotes nothing, so in its log a job's name can start with a stray quote.
            let quoted = quoted('\'')
                .or_else(|| quoted('"'))
                .filter(|(value, _)| !value.contains(" exec_host="));
            let to_blank = || match memchr2(b' ', b'\t', after.as_bytes()) {
                Some(blank) => (&after[..blank], &after[blank + 1..]),
                None => (after, ""),
            };
            let (value, others) = quoted.unwrap_or_else(to_blank);
            rest = others;
            Some((name, value))
        })
    }
}

/// The time with which a record starts, and what follows its `;`.
fn after_time(line: &str) -> Option<(&str, &str)> {
    let end = memchr(b';', &line.as_bytes()[..line.len().min(LONGEST_START)])?;
    let time = &line[..end];
    let is_time = time.ends_with(|last: char| last.is_ascii_digit())
        && time.contains('/')
        && time.contains(':')
        && !time.contains('{');
    is_time.then(|| (time, &line[end + 1..]))
}

/// Splits a request such as `-L tasks=2:lprocs=8 -L tasks=1` from the fields that follow it.
fn split_l_request(text: &str) -> (&str, &str) {
    let words = text.split_inclusive([' ', '\t']);
    let is_part = |word: &&str| word.starts_with("-L") || word.starts_with("tasks=");
    text.split_at(words.take_while(is_part).map(str::len).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_counts_through_months_and_leap_days() {
        for (time, expected) in [
            ("03/10/2025 09:46:40", Some(1_741_600_000)),
            ("logs/20240229:02/29/2024 23:59:59", Some(1_709_251_199)),
            ("n1: 01/01/2025 00:00:00", Some(1_735_689_600)),
            ("1/1 0:0", None),
        ] {
            let line = format!("{time};T;1.s;");
            assert_eq!(AccountingRecord::of(&line).unwrap().clock(), expected);
        }
    }
}
