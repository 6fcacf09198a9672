//! Asks the server and the moms, through their own clients.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result};

use super::{
    Attributes, Job, JobId, Mom, ServerNode, access::not_an_operator, clients::Clients, find_host,
    report::Report, saved::Saved, xml,
};
use crate::{
    problem::{Blame, Lasting},
    settings::Settings,
    sys::{
        Deadline,
        child::{self, Finished},
    },
};

const UNKNOWN_JOB: i32 = 153;
const READ_ONLY: i32 = 155;
const UNAUTHORIZED: i32 = 159;
/// OpenPBS's, for a job that is only in its history.
const FINISHED: i32 = 35;
const NO_TRQAUTHD: i32 = 33;

pub enum Answer<T> {
    Found(T),
    /// The server says that there is no such thing.
    Unknown,
    /// The server won't tell this caller.
    Refused,
}

impl<T> Answer<T> {
    pub fn found(&self) -> Option<&T> {
        if let Self::Found(found) = self { Some(found) } else { None }
    }
}

pub struct Server {
    clients: Clients,
    is_openpbs: bool,
    timeout: Duration,
    deadline: Deadline,
}

impl Server {
    /// No call takes longer than `client_timeout`, or lasts past `deadline`.
    pub fn new(settings: &Settings, mom: &Mom, deadline: Deadline) -> Self {
        let clients = Clients::find(settings, mom);
        // Only OpenPBS has reservations.
        let is_openpbs = clients.include("pbs_rsub") || mom.is_openpbs();
        Self { clients, is_openpbs, timeout: settings.client_timeout, deadline }
    }

    pub fn is_installed(&self) -> bool {
        self.clients.are_installed()
    }

    pub fn job(&self, id: &JobId) -> Result<Answer<Job>> {
        let finished = self.read("qstat", &[id.as_str()])?;
        match finished.status {
            Some(0) => {
                let jobs = finished.output.context("can't read the output of qstat")?.jobs;
                let job = jobs.into_iter().find(|job| job.id.matches(id));
                job.map(Answer::Found).ok_or_else(|| {
                    Blame::Passing.error(format!("qstat {id} printed no such job"), "check the server")
                })
            }
            Some(UNKNOWN_JOB) => Ok(Answer::Unknown),
            Some(FINISHED) if self.is_openpbs => Ok(Answer::Unknown),
            Some(UNAUTHORIZED) => Ok(Answer::Refused),
            _ => Err(failure("qstat", &finished)),
        }
    }

    /// What the server says about each of `ids`, in one call where it knows and shows them all.
    pub fn answers(&self, ids: &[&JobId]) -> Result<BTreeMap<JobId, Answer<Job>>> {
        let mut found: BTreeMap<_, _> = BTreeMap::new();
        if ids.len() > 1 {
            let arguments: Vec<_> = ids.iter().map(|id| id.as_str()).collect();
            // The status tells of only one of the jobs, so any that is missing is asked for alone.
            let jobs = self.read("qstat", &arguments)?.output.unwrap_or_default().jobs;
            for job in jobs {
                // So is one that comes twice: OpenPBS's JSON lets one job's text pass for another's record.
                found.entry(job.id.clone()).and_modify(|first| *first = None).or_insert(Some(job));
            }
        }
        ids.iter()
            .map(|&id| {
                Ok((
                    id.clone(),
                    found.remove(id).flatten().map_or_else(|| self.job(id), |job| Ok(Answer::Found(job)))?,
                ))
            })
            .collect()
    }

    /// Every node, and every job that this caller may see, in two calls.
    pub fn everything(&self) -> Result<Saved> {
        let mut saved = Saved::default();
        for (client, arguments) in [("pbsnodes", self.all_nodes()), ("qstat", &["-t"][..])] {
            let arguments = [self.format(client), arguments].concat();
            let name = format!("{client} {}", arguments.join(" "));
            let finished =
                child::stream(self.clients.command(client)?.args(arguments), self.deadline, |output| {
                    saved.read(&name, output)
                })?;
            if finished.status != Some(0) {
                return Err(failure(client, &finished));
            }
            finished.output?;
        }
        Ok(saved)
    }

    /// The server's own attributes, and its name under `Server`.
    pub fn attributes(&self) -> Result<Attributes> {
        let finished = self.run("qstat", &["-B", "-f"])?;
        if finished.status != Some(0) {
            return Err(failure("qstat", &finished));
        }
        Ok(attributes_in(&finished.output))
    }

    /// `pbsnodes` needs no permission.
    pub fn node(&self, name: &str) -> Result<ServerNode> {
        let finished = self.read("pbsnodes", &[name])?;
        let nodes = match finished.status {
            Some(0) => finished.output.context("can't read the output of pbsnodes")?.nodes,
            // The server may spell the name with more or less of its domain.
            _ if finished.message.contains("Unknown node") || self.is_openpbs => self.nodes()?,
            _ => return Err(failure("pbsnodes", &finished)),
        };
        find_host(&nodes, |node| &node.name, name).cloned().ok_or_else(|| {
            Lasting::Name.mark(Blame::Input.error(
                format!("this node is {name}, but the server has no such node"),
                "set node_name in the settings to the name that pbsnodes shows",
            ))
        })
    }

    pub fn nodes(&self) -> Result<Vec<ServerNode>> {
        let finished = self.read("pbsnodes", self.all_nodes())?;
        if finished.status != Some(0) {
            return Err(failure("pbsnodes", &finished));
        }
        Ok(finished.output.context("can't read the output of pbsnodes")?.nodes)
    }

    pub fn set_comment(&self, id: &JobId, comment: &str, node: &str) -> Result<()> {
        let finished = self.run("qalter", &["-W", &comment_argument(comment), id.as_str()])?;
        match finished.status {
            Some(0) => Ok(()),
            Some(UNAUTHORIZED | READ_ONLY) => Err(not_an_operator(node)),
            Some(UNKNOWN_JOB) => Err(unknown_job()),
            _ => Err(failure("qalter", &finished)),
        }
    }

    /// What another node's mom gets from `cpusetctl report`.
    pub fn report_of(&self, host: &str, port: Option<u16>) -> Result<Report> {
        let port = port.map(|port| port.to_string());
        let mut arguments = vec!["-h", host];
        arguments.extend(port.iter().flat_map(|port| ["-p", port]));
        let finished = self.run("momctl", &[&arguments[..], &["-q", "cpusets"]].concat())?;
        let line = finished.output.find("v1;").map(|start| &finished.output[start..]);
        line.context("no report").and_then(str::parse).map_err(|cause| {
            let said = format!("{} {}", finished.output.trim(), finished.message);
            Blame::Passing.error(
                format!("momctl -q cpusets on {host} gave {cause}: {:.200}", said.trim()),
                format!("run cpusetctl setup on {host}, and see that its mom is up"),
            )
        })
    }

    /// Runs one command, and returns its output.
    pub fn qmgr(&self, command: &str, file: Option<&Path>) -> Result<String> {
        let command = file.map_or(command.to_owned(), |file| format!("{command} {}", file.display()));
        let finished = self.run("qmgr", &["-c", &command])?;
        if finished.status == Some(0) {
            return Ok(finished.output);
        }
        let cure = "run this as root on the server's host, with the server up";
        Err(Blame::Node.error(format!("qmgr -c '{command}' failed: {}", finished.message), cure))
    }

    /// The attributes that a `list` command of qmgr prints; `None` if there is no such object.
    pub fn describe(&self, command: &str) -> Result<Option<Attributes>> {
        match self.qmgr(command, None) {
            Err(error)
                if ["not found", "Unknown resource"]
                    .iter()
                    .any(|words| error.to_string().contains(words)) =>
            {
                Ok(None)
            }
            listed => Ok(Some(attributes_in(&listed?))),
        }
    }

    /// The options for output that is meant for programs. OpenPBS's `-x` is for its history.
    fn format(&self, client: &str) -> &'static [&'static str] {
        match (self.is_openpbs, client) {
            (false, _) => &["-x"],
            (true, "qstat") => &["-f", "-F", "json"],
            (true, _) => &["-F", "json"],
        }
    }

    fn all_nodes(&self) -> &'static [&'static str] {
        if self.is_openpbs { &["-a"] } else { &[] }
    }

    fn read(&self, client: &str, arguments: &[&str]) -> Result<Finished<Result<xml::Records>>> {
        let deadline = self.deadline.at_most(self.timeout);
        child::stream(
            self.clients.command(client)?.args(self.format(client)).args(arguments),
            deadline,
            |output| {
                if !self.is_openpbs {
                    return xml::read(output);
                }
                let mut saved = Saved::default();
                saved.read(client, output)?;
                anyhow::ensure!(saved.damage.is_empty(), "{}", saved.damage.join("; "));
                Ok(xml::Records { jobs: saved.jobs, nodes: saved.nodes })
            },
        )
    }

    fn run(&self, client: &str, arguments: &[&str]) -> Result<Finished<String>> {
        child::run(self.clients.command(client)?.args(arguments), self.deadline.at_most(self.timeout))
    }
}

fn attributes_in(listing: &str) -> Attributes {
    let text = listing.replace("\n\t", "");
    let pairs = text.lines().filter_map(|line| line.split_once(" = ").or(line.split_once(": ")));
    pairs.map(|(name, value)| (name.trim(), value.trim())).collect()
}

pub fn unknown_job() -> anyhow::Error {
    Blame::Input.error(
        "the server doesn't know this job",
        "check the id with qstat; a job that was just deleted needs nothing",
    )
}

fn failure<T>(client: &str, finished: &Finished<T>) -> anyhow::Error {
    let status = finished.status.map_or("a signal".to_owned(), |status| format!("status {status}"));
    let cure = match finished.status {
        Some(NO_TRQAUTHD) => "start trqauthd on this node",
        _ => "see that pbs_server is up and can be reached from this node",
    };
    let error = Blame::Passing.error(format!("{client} ended with {status}: {}", finished.message), cure);
    if finished.status == Some(NO_TRQAUTHD) { Lasting::Clients.mark(error) } else { error }
}

/// qalter takes `=` for the start of another attribute unless the value is quoted, refuses a comma
/// at the end, and has no way to escape a quote.
fn comment_argument(comment: &str) -> String {
    if !comment.contains('=') && !comment.ends_with(',') {
        format!("comment={comment}")
    } else if comment.contains('"') && !comment.contains('\'') {
        format!("comment='{comment}'")
    } else {
        format!("comment=\"{}\"", comment.replace('"', "'"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_text_in_a_comment_cannot_set_another_attribute() {
        assert_eq!(comment_argument("a:0,2 | ok"), "comment=a:0,2 | ok");
        assert_eq!(comment_argument("x,depend=y"), "comment=\"x,depend=y\"");
        assert_eq!(comment_argument("x\",depend=y"), "comment='x\",depend=y'");
        assert_eq!(comment_argument("x\"',depend=y"), "comment=\"x'',depend=y\"");
    }
}
