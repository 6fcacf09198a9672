//! Asks the server and the moms, by running PBS's own clients.

use std::{
    collections::BTreeMap, ffi::OsStr, io::BufRead, path::Path, process::Command, time::Duration,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault, Subject},
    sys::{
        Deadline,
        child::{self, Finished},
    },
    text,
};

use super::{
    Answer, ArrayId, Attributes, Flavor, Job, JobId, ServerNode, access::not_an_operator,
    clients::Clients, find_host, json, xml,
};

// These are exit statuses of the clients.
pub(crate) const UNKNOWN_JOB: i32 = 153;
const READ_ONLY: i32 = 155;
pub(crate) const UNAUTHORIZED: i32 = 159;
/// OpenPBS's status for a job that has finished, and is now only in the server's history.
const FINISHED: i32 = 35;
const NO_TRQAUTHD: i32 = 33;
const NO_SERVER: i32 = 111;
/// Linux refuses to start a program with an argument of 128 KiB.
const LONGEST_COMMENT: usize = 131_000;

/// What `Server::list` can list.
#[derive(Clone, Copy)]
pub enum Listing {
    Hosts,
    /// Torque has no vnodes, so there this is the same as `Hosts`.
    Vnodes,
    /// All the jobs that the caller may see.
    Jobs,
}

pub struct Server {
    clients: Clients,
    timeout: Duration,
    deadline: Deadline,
}

impl Server {
    /// No client may run for longer than `timeout`, or past `deadline`. Only `list` ignores
    /// `timeout`.
    pub fn new(clients: Clients, timeout: Duration, deadline: Deadline) -> Self {
        Self {
            clients,
            timeout,
            deadline,
        }
    }

    /// The same server, for questions that may together take at most `limit`.
    pub fn within(&self, limit: Duration) -> Self {
        Self::new(
            self.clients.clone(),
            self.timeout,
            self.deadline.at_most(limit),
        )
    }

    /// Repeats `attempt` after a transient error, for up to half of the time until the deadline.
    pub fn retry<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.deadline.retry(attempt)
    }

    pub fn flavor(&self) -> Flavor {
        self.clients.flavor
    }

    pub fn is_installed(&self) -> bool {
        self.clients.are_installed()
    }

    pub fn client_path(&self, client: &str) -> Option<std::path::PathBuf> {
        self.clients.path(client)
    }

    pub fn job(&self, id: &JobId) -> Result<Answer<Job>> {
        let finished = self.with_id(id, |id| self.read("qstat", &[id]))?;
        match finished.status {
            Some(0) => {
                let jobs = match finished.output {
                    Ok(records) => records.jobs,
                    Err(cause) if NodeFault::of(&cause).is_some() => return Err(cause),
                    Err(cause) => return Err(unreadable("qstat", cause)),
                };
                let job = jobs.into_iter().find(|job| job.id.matches(id));
                job.map(Answer::Found).ok_or_else(|| {
                    NodeFault::Clients.mark(ErrorKind::Transient.error(
                        format!("qstat {id} printed no such job"),
                        "check the server",
                    ))
                })
            }
            _ => self.without_job(&finished),
        }
    }

    /// On Torque, the job's comment alone. `qstat -s` has the server send only a few attributes,
    /// while the whole job grows with its hosts.
    pub fn comment(&self, id: &JobId) -> Result<Answer<String>> {
        let finished = self.with_id(id, |id| self.run("qstat", &["-s", id]))?;
        if finished.status != Some(0) {
            return self.without_job(&finished);
        }
        let comment = comment_in_table(&finished.output).context("it has no table");
        comment
            .map(Answer::Found)
            .map_err(|cause| unreadable("qstat", cause))
    }

    /// Reads why a `qstat` for one job has failed.
    fn without_job<T, U>(&self, finished: &Finished<U>) -> Result<Answer<T>> {
        match finished.status {
            // A wrapper or a broken client can end with any status. So believe that a job is
            // unknown only if the message says so too.
            Some(UNKNOWN_JOB) if finished.message.contains("Unknown Job") => Ok(Answer::Unknown),
            Some(FINISHED)
                if self.clients.flavor == Flavor::OpenPbs
                    && finished.message.contains("has finished") =>
            {
                Ok(Answer::Unknown)
            }
            Some(UNAUTHORIZED) => Ok(Answer::Refused),
            _ => Err(failure("qstat", finished)),
        }
    }

    /// Finds the jobs that a person means by `id`. Unlike `job`, this also finds a job that has
    /// ended, and the members of an array.
    pub fn jobs_named(&self, id: &JobId) -> Result<Answer<Vec<Job>>> {
        for id in [Some(id.clone()), id.as_array()].into_iter().flatten() {
            let ask = |options: &[&str]| {
                self.with_id(&id, |id| self.read("qstat", &[options, &[id]].concat()))
            };
            let mut finished = ask(&["-t"])?;
            if finished.status == Some(FINISHED) && self.clients.flavor == Flavor::OpenPbs {
                finished = ask(&["-t", "-x"])?;
            }
            match finished.status {
                Some(0) => {}
                Some(UNKNOWN_JOB) => continue,
                Some(UNAUTHORIZED) => return Ok(Answer::Refused),
                _ => return Err(failure("qstat", &finished)),
            }
            let records = finished.output.map_err(|cause| unreadable("qstat", cause));
            let mut jobs = records?.jobs;
            // For another user's array, Torque lists nothing and reports no error.
            if jobs.is_empty() && id.is_array_parent() {
                return Ok(Answer::Refused);
            }
            jobs.retain(|job| !job.id.is_array_parent() && id.includes(&job.id));
            if !jobs.is_empty() {
                return Ok(Answer::Found(jobs));
            }
        }
        Ok(Answer::Unknown)
    }

    /// Calls a client with the job's id, and tries a second spelling if the job is unknown.
    ///
    /// Before 6.0.2, Torque's clients turn `12.head` into `12.head.cluster` if the node resolves
    /// `head` that way. The server then knows no such job. The clients leave `12.head@head` as it
    /// is.
    fn with_id<T>(
        &self,
        id: &JobId,
        call: impl Fn(&str) -> Result<Finished<T>>,
    ) -> Result<Finished<T>> {
        let first = call(id.as_str())?;
        if first.status != Some(UNKNOWN_JOB)
            || self.clients.flavor == Flavor::OpenPbs
            || id.server().is_empty()
            || id.as_str().contains('@')
        {
            return Ok(first);
        }
        let second = call(&format!("{id}@{}", id.server()))?;
        Ok(if matches!(second.status, Some(0 | UNAUTHORIZED)) {
            second
        } else {
            first
        })
    }

    /// Asks the server about each of `ids`. One call is enough if the server knows and shows them
    /// all.
    pub fn answers(&self, ids: &[&JobId]) -> Result<BTreeMap<JobId, Answer<Job>>> {
        let mut found: BTreeMap<_, _> = BTreeMap::new();
        if ids.len() > 1 {
            let arguments: Vec<_> = ids.iter().map(|id| id.as_str()).collect();
            // qstat has only one exit status for all the jobs. So a job that is missing from this
            // answer is asked for again, alone.
            let jobs = self
                .read("qstat", &arguments)?
                .output
                .unwrap_or_default()
                .jobs;
            for job in jobs {
                // A job that comes twice is also asked for alone. In OpenPBS's JSON, one job's text
                // can imitate another job's record.
                found
                    .entry(job.id.clone())
                    .and_modify(|first| *first = None)
                    .or_insert(Some(job));
            }
        }
        ids.iter()
            .map(|&id| {
                Ok((
                    id.clone(),
                    found
                        .remove(id)
                        .flatten()
                        .map_or_else(|| self.job(id), |job| Ok(Answer::Found(job)))?,
                ))
            })
            .collect()
    }

    /// Runs the client that lists the whole cluster. `read` gets the command line, for messages,
    /// and the output as a stream.
    pub fn list(
        &self,
        listing: Listing,
        read: impl FnOnce(&str, &mut dyn BufRead) -> Result<()>,
    ) -> Result<()> {
        let (client, arguments) = match listing {
            Listing::Vnodes if self.clients.flavor == Flavor::OpenPbs => {
                ("pbsnodes", &["-a", "-v"][..])
            }
            Listing::Hosts | Listing::Vnodes => ("pbsnodes", self.all_nodes()),
            Listing::Jobs => ("qstat", &["-t"][..]),
        };
        let arguments = [self.format(client), arguments].concat();
        let name = format!("{client} {}", arguments.join(" "));
        let finished = child::stream(
            self.clients.command(client)?.args(arguments),
            self.deadline,
            |output| read(&name, output),
        )?;
        if finished.status != Some(0) {
            return Err(failure(client, &finished));
        }
        finished.output
    }

    /// The server's own attributes. The attribute `Server` has its name.
    pub fn attributes(&self) -> Result<Attributes> {
        let finished = self.run("qstat", &["-B", "-f"])?;
        if finished.status != Some(0) {
            return Err(failure("qstat", &finished));
        }
        Ok(attributes_in(&finished.output))
    }

    /// Asks `pbsnodes` about one node. Unlike `qstat`, it answers any caller.
    pub fn node(&self, name: &str) -> Result<ServerNode> {
        let finished = self.read("pbsnodes", &[name])?;
        let nodes = match finished.status {
            Some(0) => {
                finished
                    .output
                    .map_err(|cause| unreadable("pbsnodes", cause))?
                    .nodes
            }
            // The server may spell the name with more or less of its domain, so search all nodes.
            _ if finished.message.contains("Unknown node")
                || self.clients.flavor == Flavor::OpenPbs =>
            {
                self.nodes()?
            }
            _ => return Err(failure("pbsnodes", &finished)),
        };
        find_host(&nodes, |node| &node.name, name)
            .cloned()
            .ok_or_else(|| {
                NodeFault::Name.mark(ErrorKind::Input.error(
                    format!("this node is {name}, but the server has no such node"),
                    "set node_name in the settings to the name that pbsnodes shows",
                ))
            })
    }

    pub fn nodes(&self) -> Result<Vec<ServerNode>> {
        self.pbsnodes(self.all_nodes())
    }

    /// On OpenPBS, the vnode with exactly that name.
    pub fn vnode(&self, name: &str) -> Result<Option<ServerNode>> {
        let listed = self.pbsnodes(&["-v", name])?;
        Ok(listed
            .into_iter()
            .find(|vnode| vnode.vnode.eq_ignore_ascii_case(name)))
    }

    /// On OpenPBS, the vnodes with those names. Asking by a vnode's name avoids the listing of the
    /// whole cluster that a host's name can need.
    pub fn vnodes_named<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<ServerNode>> {
        self.pbsnodes(&Vec::from_iter(["-v"].into_iter().chain(names)))
    }

    pub fn vnodes(&self) -> Result<Vec<ServerNode>> {
        self.pbsnodes(&["-a", "-v"])
    }

    fn pbsnodes(&self, arguments: &[&str]) -> Result<Vec<ServerNode>> {
        let finished = self.read("pbsnodes", arguments)?;
        if finished.status != Some(0) {
            return Err(failure("pbsnodes", &finished));
        }
        Ok(finished
            .output
            .map_err(|cause| unreadable("pbsnodes", cause))?
            .nodes)
    }

    pub fn set_comment(&self, id: &JobId, comment: &str, node: &str) -> Result<()> {
        if comment.len() > LONGEST_COMMENT {
            return Err(NodeFault::NotThisNode.mark(ErrorKind::Input.error(
                format!(
                    "its comment would have {} characters, and qalter takes {LONGEST_COMMENT}",
                    comment.len()
                ),
                "ask for fewer hosts or for whole nodes, or shorten the other text in its comment",
            )));
        }
        let finished = self.with_id(id, |id| {
            self.run("qalter", &["-W", &comment_argument(comment), id])
        })?;
        match finished.status {
            Some(0) => Ok(()),
            Some(UNAUTHORIZED | READ_ONLY) => Err(not_an_operator(node)),
            Some(UNKNOWN_JOB) => Err(unknown_job()),
            _ => Err(failure("qalter", &finished)),
        }
    }

    /// Runs one command of qmgr, and returns its output. `file` is added as the command's last
    /// word.
    pub fn qmgr(&self, command: &str, file: Option<&Path>) -> Result<String> {
        let command = file.map_or(command.to_owned(), |file| {
            format!("{command} {}", file.display())
        });
        let finished = self.run("qmgr", &["-c", &command])?;
        if finished.status == Some(0) {
            return Ok(finished.output);
        }
        let cure = "run this as root on the server's host, with the server up";
        Err(ErrorKind::Node.error(
            format!("qmgr -c '{command}' failed: {}", finished.message),
            cure,
        ))
    }

    /// Runs a `list` command of qmgr, and returns the attributes that it prints. Returns `None` if
    /// there is no such object.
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

    /// The options that make a client print XML or JSON. OpenPBS has `-x` too, but there it lists
    /// finished jobs.
    fn format(&self, client: &str) -> &'static [&'static str] {
        match (self.clients.flavor, client) {
            (Flavor::Torque, _) => &["-x"],
            (Flavor::OpenPbs, "qstat") => &["-f", "-F", "json"],
            (Flavor::OpenPbs, _) => &["-F", "json"],
        }
    }

    fn all_nodes(&self) -> &'static [&'static str] {
        if self.clients.flavor == Flavor::OpenPbs {
            &["-a"]
        } else {
            &[]
        }
    }

    fn read(&self, client: &str, arguments: &[&str]) -> Result<Finished<Result<xml::Records>>> {
        let arguments = [self.format(client), arguments].concat();
        self.stream(client, &arguments, |output| match self.clients.flavor {
            Flavor::Torque => xml::read(output),
            Flavor::OpenPbs => json::read(output),
        })
    }

    pub(crate) fn stream<T>(
        &self,
        client: &str,
        arguments: &[impl AsRef<OsStr>],
        consume: impl FnOnce(&mut dyn BufRead) -> T,
    ) -> Result<Finished<T>> {
        self.finish(self.command(client)?.args(arguments), consume)
    }

    pub(crate) fn command(&self, client: &str) -> Result<Command> {
        self.clients.command(client)
    }

    pub(crate) fn finish<T>(
        &self,
        client: &mut Command,
        consume: impl FnOnce(&mut dyn BufRead) -> T,
    ) -> Result<Finished<T>> {
        child::stream(client, self.deadline.at_most(self.timeout), consume).map_err(unfinished)
    }

    pub(crate) fn run(
        &self,
        client: &str,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<Finished<String>> {
        child::run(
            self.clients.command(client)?.args(arguments),
            self.deadline.at_most(self.timeout),
        )
        .map_err(unfinished)
    }
}

/// The error for a client that hangs, or that can't be run at all.
fn unfinished(error: anyhow::Error) -> anyhow::Error {
    if ErrorKind::of(&error) == ErrorKind::Transient {
        return NodeFault::Server.mark(error);
    }
    NodeFault::Clients.mark(ErrorKind::Node.error(
        text::cause(&error),
        "mend or reinstall PBS's clients on this node",
    ))
}

/// Reads the `name = value` lines of `qstat -B -f` or of qmgr. A tab starts a continued line.
fn attributes_in(listing: &str) -> Attributes {
    let text = listing.replace("\n\t", "");
    let pairs = text
        .lines()
        .filter_map(|line| line.split_once(" = ").or(line.split_once(": ")));
    pairs
        .map(|(name, value)| (name.trim(), value.trim()))
        .collect()
}

/// Reads the output of Torque's `qstat -s` for one job: a head that ends with a line of dashes, the
/// job's row, and then the whole comment or `--`.
fn comment_in_table(table: &str) -> Option<String> {
    let (_, below_head) = table.split_once("\n-----")?;
    let comment = below_head.splitn(3, '\n').nth(2)?.trim();
    Some(if comment == "--" { "" } else { comment }.to_owned())
}

pub fn unknown_job() -> anyhow::Error {
    Subject::NoSuchJob.mark(NodeFault::NotThisNode.mark(ErrorKind::Input.error(
        "the server doesn't know this job",
        "check the id with qstat; a job that was just deleted needs nothing",
    )))
}

/// The error for a client that has failed, with the cure that its exit status suggests.
pub(crate) fn failure<T>(client: &str, finished: &Finished<T>) -> anyhow::Error {
    let status = match finished.status {
        Some(UNKNOWN_JOB) => {
            "status 153 but no message, so it is unproven that the server doesn't know this job"
                .to_owned()
        }
        Some(status) => format!("status {status}: {}", finished.message),
        None => format!("a signal: {}", finished.message),
    };
    let by_hand = format!("run {client} as root on this node, and mend or reinstall it");
    let (blame, lasting, cure) = match finished.status {
        Some(NO_TRQAUTHD) => (
            ErrorKind::Transient,
            NodeFault::Clients,
            "start trqauthd on this node".to_owned(),
        ),
        Some(NO_SERVER) => (
            ErrorKind::Transient,
            NodeFault::Server,
            "see that pbs_server is up and can be reached from this node".to_owned(),
        ),
        None | Some(126 | 127 | UNKNOWN_JOB) => (ErrorKind::Node, NodeFault::Clients, by_hand),
        Some(_) => (
            ErrorKind::Transient,
            NodeFault::Server,
            format!("see that pbs_server is up; if it is, {by_hand}"),
        ),
    };
    lasting.mark(blame.error(format!("{client} ended with {status}"), cure))
}

fn unreadable(client: &str, cause: anyhow::Error) -> anyhow::Error {
    NodeFault::Clients.mark(ErrorKind::Node.error(
        format!("can't read the output of {client}: {}", text::cause(&cause)),
        format!(
            "set pbs_bin to the directory of PBS's own {client}, where a wrapper adds nothing to its output"
        ),
    ))
}

/// Quotes a comment for `qalter -W`. Without quotes, qalter takes `=` for the start of another
/// attribute, and refuses a comma at the end. It has no way to escape a quote.
fn comment_argument(comment: &str) -> String {
    if comment.is_empty() {
        "comment=\"\"".to_owned()
    } else if !comment.contains('=') && !comment.ends_with(',') {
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
    fn the_comment_is_what_follows_the_jobs_row() {
        let table = "\nhead:\nJob ID  S\n------- -\n1.head  R\n";
        for (printed, comment) in [("    -- \n", ""), ("   a\n-----b\n", "a\n-----b"), ("", "")] {
            let read = comment_in_table(&format!("{table}{printed}"));
            assert_eq!(read.as_deref(), Some(comment));
        }
        assert_eq!(comment_in_table("<Data></Data>\n"), None);
    }

    #[test]
    fn others_text_in_a_comment_cannot_set_another_attribute() {
        assert_eq!(comment_argument("a:0,2 | ok"), "comment=a:0,2 | ok");
        assert_eq!(comment_argument("x,depend=y"), "comment=\"x,depend=y\"");
        assert_eq!(comment_argument("x\",depend=y"), "comment='x\",depend=y'");
        assert_eq!(
            comment_argument("x\"',depend=y"),
            "comment=\"x'',depend=y\""
        );
    }
}
