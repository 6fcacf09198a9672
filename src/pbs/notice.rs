//! On Torque, passes a sister's lines for the job's output to the job's first node.
//!
//! A sister's epilogue has no output, and `qmsg` hangs in Torque 6. The first node's epilogue runs after
//! the sisters'. So a sister leaves its lines in an attribute of the job, and the first node prints them.
//!
//! Only an operator may write a job's comment. But the job's owner may write `checkpoint_restart_status`
//! from any host, and may always read it. The server acts on that attribute only if its second word is
//! `failure` or `restarted`, and ours is `job`. Of several sisters' lines, the last stay.

use std::io;

use anyhow::Result;
use cpusetctl_linux::{sys::privilege, text::printable};

use crate::{JobId, Server, server::failure, xml};

const ATTRIBUTE: &str = "checkpoint_restart_status";
const START: &str = "cpusetctl: ";

impl Server {
    /// Leaves `lines` on the server. `now` is in seconds since 1970.
    pub fn leave_notice(&self, id: &JobId, owner: u32, lines: &[String], now: u64) -> Result<()> {
        let argument = format!("{ATTRIBUTE}=\"{}\"", write(lines, now));
        self.run_as(owner, "qalter", &["-W", &argument, id.as_str()])
            .map(drop)
    }

    /// The lines that a sister has left since the run `started`.
    pub fn notice(&self, id: &JobId, owner: u32, started: u64) -> Result<Vec<String>> {
        let answer = self.run_as(owner, "qstat", &["-f", "-x", id.as_str()])?;
        let jobs = xml::jobs(&answer, |name| name == ATTRIBUTE)?;
        Ok(jobs
            .first()
            .and_then(|job| read(job.get(ATTRIBUTE), started))
            .unwrap_or_default())
    }

    fn run_as(&self, owner: u32, client: &str, arguments: &[&str]) -> Result<String> {
        let mut command = self.command(client)?;
        privilege::run_as_user(command.args(arguments), owner);
        let finished = self.finish(&mut command, |output| io::read_to_string(output))?;
        match finished.status {
            Some(0) => Ok(finished.output?),
            _ => Err(failure(client, &finished)),
        }
    }
}

/// The attribute outlasts a requeue, so it ends with the time.
fn write(lines: &[String], now: u64) -> String {
    format!("{} @{now}", lines.join(" ").replace('"', "'"))
}

fn read(value: &str, started: u64) -> Option<Vec<String>> {
    let (lines, time) = value.strip_prefix(START)?.trim_end().rsplit_once(" @")?;
    let line = |line: &str| format!("{START}{}", printable(line.trim_end()));
    (time.parse::<u64>().ok()? >= started).then(|| lines.split(START).map(line).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_back_unless_they_are_an_earlier_runs_or_torques_own() {
        let lines = [
            "cpusetctl: job 1.s: ask for -l mem=1gb, or a@b",
            "cpusetctl: job 1.s: fewer",
        ]
        .map(String::from);
        let value = write(&lines, 100) + " ";
        assert_eq!(read(&value, 100).unwrap(), lines);
        assert_eq!(
            [
                read(&value, 101),
                read("Successfully restarted job @200", 0)
            ],
            [None, None]
        );
    }
}
