//! Puts an ssh login into the job that it belongs to.

use std::{cmp::Reverse, process::Command, time::Duration};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    machine,
    sets::Cpus,
    sys::{Deadline, affinity, child, process::Identity, syslog},
};
use cpusetctl_moms::{PbsNode, described};
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::{Answer, ExecHost};

/// The longest that a login waits for the server and the name service together.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct Login<'a> {
    pub user: &'a str,
    /// The sshd of this one connection.
    pub sshd: Identity,
    /// The name or address of the host that the login comes from.
    pub origin: Option<&'a str>,
}

pub struct UsersJob {
    pub job: LocalJob,
    pub is_suspended: bool,
    /// The job's hosts. Empty if neither the server nor the mom describes the job.
    hosts: ExecHost,
}

/// Lists the user's jobs on this node that have a ticket, with the newest job first.
pub fn jobs_of(node: &PbsNode, uid: u32, deadline: Deadline) -> Result<Vec<UsersJob>> {
    let all = node.all()?;
    let mut own: Vec<_> = all
        .iter()
        .filter(|job| job.ticket.is_some() && job.uid() == Some(uid))
        .collect();
    own.sort_by_key(|job| Reverse(job.record.as_ref().map(|record| record.run.began)));
    // The server is needed to choose among several jobs, and to learn of a suspension.
    let needs_server = own.len() > 1 || !node.mom.behaviour().reports_suspension;
    let ids: Vec<_> = own
        .iter()
        .filter(|_| needs_server)
        .map(|job| &job.id)
        .collect();
    let server = node.mom.server(deadline);
    let answers = server.answers(&ids).unwrap_or_default();
    let is_refused = answers
        .values()
        .any(|answer| matches!(answer, Answer::Refused));
    let listing = if is_refused {
        server.node(&node.host).ok()
    } else {
        None
    };
    let describe = |job: &LocalJob| {
        let answer = answers.get(&job.id);
        let described = answer
            .and_then(Answer::found)
            .cloned()
            .or_else(|| node.mom.job(&job.id));
        UsersJob {
            job: job.clone(),
            is_suspended: described::is_suspended(
                job,
                node.mom.behaviour(),
                answer,
                listing.as_ref(),
                &all,
            ),
            hosts: described.map(|job| job.exec_host).unwrap_or_default(),
        }
    };
    Ok(own.into_iter().map(describe).collect())
}

/// Moves the login into one of the user's jobs. `own` comes from `jobs_of`, and must not be empty.
pub fn adopt(node: &PbsNode, own: &[UsersJob], login: &Login, deadline: Deadline) -> Result<()> {
    let user = login.user;
    let candidates = candidates(own, login.origin, deadline);
    // An MPI launcher logs in just after its job has started, so the login most likely belongs to
    // the newest job.
    let Some((job, others)) = candidates.split_first() else {
        let place = match keep_off_lent_cpus(node, own, login.sshd)? {
            Some(cpus) => format!("it gets cpus {cpus}"),
            None => "other jobs have every CPU".to_owned(),
        };
        syslog::info(&format!(
            "login of {user}: not adopted, since the user's jobs are suspended; {place}"
        ));
        return Ok(());
    };
    if job.cgroup.is_none() {
        return Ok(());
    }
    node.attach(job, login.sshd)
        .with_context(|| format!("job {}", job.id))?;
    let mut line = format!("job {}: adopted a login of {user}", job.id);
    if !others.is_empty() {
        let ids: Vec<_> = others.iter().map(|other| other.id.as_str()).collect();
        line += &format!(
            ", which could also belong to {}; cpusetctl enter names the job",
            ids.join(" ")
        );
    }
    syslog::info(&line);
    Ok(())
}

/// Lists the running jobs that also run on `origin`, the host that the login comes from. If no job
/// does, all running jobs are listed.
fn candidates<'a>(
    own: &'a [UsersJob],
    origin: Option<&str>,
    deadline: Deadline,
) -> Vec<&'a LocalJob> {
    let mut running: Vec<_> = own.iter().filter(|own| !own.is_suspended).collect();
    if let Some(origin) = origin.filter(|_| running.len() > 1) {
        let names = names_of(origin, deadline);
        let has_origin = |own: &&UsersJob| names.iter().any(|name| own.hosts.host(name).is_ok());
        if running.iter().any(has_origin) {
            running.retain(has_origin);
        }
    }
    running.into_iter().map(|own| &own.job).collect()
}

/// Looks up a host's names. sshd gives us only an address, unless it has `UseDNS`.
fn names_of(host: &str, deadline: Deadline) -> Vec<String> {
    let answer = child::run(Command::new("getent").args(["hosts", "--", host]), deadline);
    let entry = answer.map(|answer| answer.output).unwrap_or_default();
    entry
        .split_whitespace()
        .chain([host])
        .map(str::to_owned)
        .collect()
}

/// Sets the affinity of a login whose user has only suspended jobs, which have lent their CPUs to
/// other jobs. The login gets the CPUs that no job has. Failing that, it avoids the lent CPUs, and
/// failing that, the other jobs' CPUs. Returns the CPUs that the login gets.
fn keep_off_lent_cpus(node: &PbsNode, own: &[UsersJob], sshd: Identity) -> Result<Option<Cpus>> {
    let (mut lent, mut taken) = (Cpus::default(), Cpus::default());
    for job in node.all()? {
        let is_own = own.iter().any(|own| own.job.id == job.id);
        let set = if is_own { &mut lent } else { &mut taken };
        *set = set.union(
            &job.record
                .map(|record| record.placement.layout.cpus)
                .unwrap_or_default(),
        );
    }
    let online = machine::online_cpus()?;
    let choices = [lent.union(&taken), lent, taken].map(|avoided| online.without(&avoided));
    let Some(cpus) = choices.into_iter().find(|cpus| !cpus.is_empty()) else {
        return Ok(None);
    };
    let mut mask: affinity::Mask = [0; _];
    for (word, bits) in (0..).zip(&mut mask) {
        *bits = (0..64)
            .filter(|bit| cpus.contains(word * 64 + bit))
            .map(|bit| 1 << bit)
            .sum();
    }
    anyhow::ensure!(sshd.is_alive(), "the login has ended");
    affinity::set(sshd.pid, &mask)?;
    Ok(Some(cpus))
}
