//! Reads nodes' histories and accounting logs, in any mix. It streams, and keeps only what is wanted.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, anyhow, ensure};
use flate2::bufread::MultiGzDecoder;

use super::{Run, VERSION, accounting, packed::Runs};
use crate::{pbs::JobId, saved::AccountingRecord, text};

const GZIP: &[u8] = b"\x1f\x8b";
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
        self.since.is_none_or(|since| run.ended >= since)
            && self
                .until
                .is_none_or(|until| run.started.unwrap_or(run.ended) <= until)
    }
}

impl History {
    /// Adds one input, which may be compressed with gzip.
    pub fn read(&mut self, source: &str, input: impl Read, filter: &Filter) {
        let mut number = 0;
        if let Err(error) = self.read_lines(source, input, filter, &mut number) {
            self.reject(
                source,
                number,
                &anyhow!("{error}; the rest of it is left out"),
            );
        }
    }

    fn read_lines(
        &mut self,
        source: &str,
        input: impl Read,
        filter: &Filter,
        number: &mut usize,
    ) -> io::Result<()> {
        let mut bytes = BufReader::with_capacity(1 << 16, input);
        let unpacked: Box<dyn Read> = if bytes.fill_buf()?.starts_with(GZIP) {
            Box::new(MultiGzDecoder::new(bytes))
        } else {
            Box::new(bytes)
        };
        let mut input = BufReader::with_capacity(1 << 16, text::decode(unpacked));
        let mut line = String::new();
        loop {
            if self.runs.check_size().is_err() {
                return Ok(());
            }
            *number += 1;
            line.clear();
            match input.by_ref().take(LONGEST_LINE).read_line(&mut line)? as u64 {
                0 => return Ok(()),
                LONGEST_LINE => {
                    return Err(io::Error::other(
                        "a line is longer than the limit of 16 MiB",
                    ));
                }
                _ => match parse(line.trim(), filter) {
                    Ok(Some(run)) if filter.is_in_time(&run) => self.runs.push(run),
                    Ok(_) => {}
                    Err(error) => self.reject(source, *number, &error),
                },
            }
        }
    }

    fn reject(&mut self, source: &str, line: usize, error: &anyhow::Error) {
        self.damaged += 1;
        if self.damage.len() < MOST_NOTES {
            self.damage
                .push(format!("{source}, line {line}: {}", text::cause(error)));
        }
    }
}

/// `None` for a line that is sound, and not wanted.
fn parse(line: &str, filter: &Filter) -> Result<Option<Run>> {
    ensure!(
        !line.contains('\r'),
        "its lines end in CR alone, which tr '\\r' '\\n' mends"
    );
    if let Some(record) = AccountingRecord::of(line) {
        let is_wanted = matches!(record.kind, "E" | "R") && filter.wants(record.id, record.user());
        return if is_wanted {
            accounting::run_of(&record)
        } else {
            Ok(None)
        };
    }
    // pdsh and grep put a name in front of each line.
    let Some(start) = line.find('{') else {
        ensure!(
            line.is_empty(),
            "it is neither a line of a history nor an accounting record"
        );
        return Ok(None);
    };
    let run: Run = serde_json::from_str(&line[start..]).map_err(|error| match error.is_eof() {
        true => anyhow!("it is cut short"),
        false => anyhow!("{}", error.to_string().replace(" at line 1 ", " at ")),
    })?;
    ensure!(run.version <= VERSION, "it is from a later release");
    Ok(filter.wants(&run.id, run.user.as_deref()).then_some(run))
}
