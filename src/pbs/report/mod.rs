//! A node's report: the cpusets of its jobs, as one line that pbs_mom hands to `momctl` and
//! `pbsnodes`. For example: `v1;1798199124;0-15;@tgadm1;113051:8-15/1/p;113072:4-5_7/0/p;end`.
//!
//! After the version come the time, the CPUs that jobs may use, and the jobs. Each job is
//! `NUMBER:CPUS/MEMS/FLAGS`, with `/GPUS` added if the node's other GPUs are hidden from it.
//!
//! The server's name is given once, as `@NAME`, for the jobs that follow. `pbsnodes` separates its
//! own fields by commas, so a list here has `_` in place of each comma.
//!
//! A Torque mom sends the report twice in its status. It cuts the field `gres` at 1,023 characters,
//! which is about 50 jobs, but sends the field `varattr` whole. A line that lacks
//! its `end` is known to have been cut.
//!
//! What the node says of itself comes after `end`, and is described in `tail.rs`.

mod tail;

use std::fmt;

use anyhow::{Context, Result, bail};
use cpusetctl_linux::sets::{Cpus, Gpus, Mems, Set};

pub use self::tail::{Profile, Refusal, Tail};
use super::JobId;

/// The error for a report without its end.
pub const CUT_SHORT: &str = "the report is cut short";
/// What helps when a Torque node's report is cut short.
pub const CURE_FOR_CUT: &str = "Torque has cut a node's report short. After cpusetctl setup on that node, its mom sends the whole report. \
    A mom can't if its config has a $varattr line, if the report has over 16,000 characters (about 500 jobs), or before Torque 4.5: then run cpusetctl audit or show on the node itself.";
/// The start of the report as a `varattr`. That field is a list of `NAME=VALUE` with `;` between
/// them, so the report has `|` there in place of each `;`.
const VARATTR_NAME: &str = "cpusets=";

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// When the report was made, in seconds since 1970.
    pub time: u64,
    pub cpus: Cpus,
    pub jobs: Vec<Reported>,
    pub tail: Box<Tail>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reported {
    pub id: JobId,
    /// Empty for a job that has no cpuset.
    pub cpus: Cpus,
    pub mems: Mems,
    pub flags: Flags,
    /// The GPUs that the job can open, if it was started with the others hidden.
    pub gpus: Option<Gpus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flags {
    /// `p`: the job's layout should be published on the server.
    pub published: bool,
    /// `x`: the job has the whole node.
    pub exclusive: bool,
    /// `u`: the job's tasks run unconfined, because the node only observes or because the job was
    /// already running at setup.
    pub unconfined: bool,
    /// `s`: the job has ended, but its processes can't be killed.
    pub stuck: bool,
    /// `n`: the job's start or its end is under way.
    pub not_ready: bool,
    /// `m`: the job's memory limit isn't the limit that it was given.
    pub wrong_limit: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "v1;{};{};", self.time, list(&self.cpus))?;
        let mut current = "";
        for Reported {
            id,
            cpus,
            mems,
            flags,
            gpus,
        } in &self.jobs
        {
            let (sequence, server) = id.as_str().split_once('.').unwrap_or((id.as_str(), ""));
            if server != current {
                write!(out, "@{server};")?;
                current = server;
            }
            let letters = [
                (flags.published, 'p'),
                (flags.exclusive, 'x'),
                (flags.unconfined, 'u'),
                (flags.stuck, 's'),
                (flags.not_ready, 'n'),
                (flags.wrong_limit, 'm'),
            ];
            let letters: String = letters
                .iter()
                .filter_map(|&(set, letter)| set.then_some(letter))
                .collect();
            let gpus = gpus
                .as_ref()
                .map_or(String::new(), |gpus| format!("/{}", list(gpus)));
            write!(
                out,
                "{sequence}:{}/{}/{letters}{gpus};",
                list(cpus),
                list(mems)
            )?;
        }
        write!(out, "end{}", self.tail)
    }
}

impl std::str::FromStr for Report {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let Some(body) = line.trim().strip_prefix("v1;") else {
            bail!("\"{:.80}\" is no report", line.trim())
        };
        let (body, tail) = body.split_once(";end").context(CUT_SHORT)?;
        let mut fields = body.split(';');
        let time = fields
            .next()
            .and_then(|time| time.parse().ok())
            .context("the report has no time")?;
        let cpus = parse_list(fields.next())?;
        let (mut jobs, mut server) = (Vec::new(), "");
        for field in fields {
            if let Some(name) = field.strip_prefix('@') {
                server = name;
                continue;
            }
            let (sequence, layout) = field.rsplit_once(':').context("the report is damaged")?;
            let id = if server.is_empty() {
                sequence.parse()?
            } else {
                format!("{sequence}.{server}").parse()?
            };
            let mut parts = layout.split('/');
            let (cpus, mems) = (parse_list(parts.next())?, parse_list(parts.next())?);
            // Unknown letters and parts are ignored, so that a later release can add some.
            let letters = parts.next().unwrap_or("");
            let flags = Flags {
                published: letters.contains('p'),
                exclusive: letters.contains('x'),
                unconfined: letters.contains('u'),
                stuck: letters.contains('s'),
                not_ready: letters.contains('n'),
                wrong_limit: letters.contains('m'),
            };
            jobs.push(Reported {
                id,
                cpus,
                mems,
                flags,
                gpus: parts
                    .next()
                    .map(|gpus| parse_list(Some(gpus)))
                    .transpose()?,
            });
        }
        jobs.shrink_to_fit();
        let tail = Box::new(Tail::parse(tail));
        Ok(Self {
            time,
            cpus,
            jobs,
            tail,
        })
    }
}

/// Respells a report's line for the field `varattr`, and cuts it to `limit` characters.
pub fn to_varattr(line: &str, limit: usize) -> String {
    let whole = VARATTR_NAME.to_owned() + &line.replace(';', "|");
    whole.chars().take(limit).collect()
}

/// Returns the report's line, or `None` if the field is the site's own.
pub fn from_varattr(field: &str) -> Option<String> {
    Some(field.strip_prefix(VARATTR_NAME)?.replace('|', ";"))
}

fn list<K>(set: &Set<K>) -> String {
    set.to_string().replace(',', "_")
}

fn parse_list<K>(field: Option<&str>) -> Result<Set<K>> {
    Ok(field
        .context("the report is damaged")?
        .replace('_', ",")
        .parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str =
        "v1;1798199124;0-15;@adm.example.org;51:8-15/1/p/0_2;72[3]:4-5_7/0/xsnm/;@;6://u;end";

    #[test]
    fn a_report_reads_back_as_it_was_written() {
        let report: Report = LINE.parse().unwrap();
        let ids: Vec<_> = report.jobs.iter().map(|job| job.id.as_str()).collect();
        assert_eq!(ids, ["51.adm.example.org", "72[3].adm.example.org", "6"]);
        assert_eq!(report.jobs[1].cpus.to_string(), "4-5,7");
        assert_eq!(report.to_string(), LINE);
    }

    #[test]
    fn a_report_that_is_cut_anywhere_is_refused() {
        for length in 0..LINE.len() {
            assert!(LINE[..length].parse::<Report>().is_err(), "{length}");
        }
    }
}
