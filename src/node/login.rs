//! Which of a user's jobs an ssh login belongs to.

use std::{process::Command, time::Duration};

use anyhow::Result;

use super::{Node, Resident};
use crate::{
    machine,
    pbs::{Answer, ExecHost},
    sets::Cpus,
    sys::{affinity, child, process::Pid},
};

/// A login doesn't wait longer for the server and the name service together.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct OwnJob {
    pub resident: Resident,
    pub is_suspended: bool,
    /// Empty if neither the server nor the mom tells.
    hosts: ExecHost,
}

/// The newest first.
pub fn jobs_of(node: &Node, uid: u32) -> Result<Vec<OwnJob>> {
    let all = node.residents()?;
    let mut own: Vec<_> = all
        .iter()
        .filter(|job| job.is_ready() && job.uid() == Some(uid))
        .collect();
    own.sort_by_key(|job| std::cmp::Reverse(job.record.as_ref().map(|record| record.created)));
    let server = node.server();
    // OpenPBS's hook has noted any suspension, which leaves nothing to ask about a single job.
    let asked = own
        .iter()
        .filter(|_| own.len() > 1 || !node.mom.is_openpbs());
    let answers = server
        .answers(&asked.map(|job| &job.id).collect::<Vec<_>>())
        .unwrap_or_default();
    let is_refused = answers
        .values()
        .any(|answer| matches!(answer, Answer::Refused));
    let here = is_refused
        .then(|| server.node(&node.settings.node_name().ok()?).ok())
        .flatten();
    let describe = |job: &Resident| {
        let answer = answers.get(&job.id);
        let known = answer
            .and_then(Answer::found)
            .cloned()
            .or_else(|| node.mom.job(&job.id));
        OwnJob {
            resident: job.clone(),
            is_suspended: job.is_suspended(answer, here.as_ref(), &all),
            hosts: known.map(|job| job.exec_host).unwrap_or_default(),
        }
    };
    Ok(own.into_iter().map(describe).collect())
}

/// The running jobs that also have the host that the login comes from, or all of them if none has.
pub fn candidates<'a>(node: &Node, jobs: &'a [OwnJob], from: Option<&str>) -> Vec<&'a Resident> {
    let running: Vec<_> = jobs.iter().filter(|job| !job.is_suspended).collect();
    let names = from
        .filter(|_| running.len() > 1)
        .map(|from| names_of(node, from))
        .unwrap_or_default();
    let has_origin = |job: &OwnJob| names.iter().any(|name| job.hosts.host(name).is_ok());
    let any_has = running.iter().any(|job| has_origin(job));
    running
        .into_iter()
        .filter(|job| !any_has || has_origin(job))
        .map(|job| &job.resident)
        .collect()
}

/// sshd gives an address, unless it has `UseDNS`.
fn names_of(node: &Node, host: &str) -> Vec<String> {
    let answer = child::run(
        Command::new("getent").args(["hosts", "--", host]),
        node.deadline,
    );
    let entry = answer.map(|answer| answer.output).unwrap_or_default();
    entry
        .split_whitespace()
        .chain([host])
        .map(str::to_owned)
        .collect()
}

/// For a user whose jobs are all suspended. Returns the CPUs that the login gets; none if all are lent.
pub fn keep_off_lent_cpus(node: &Node, jobs: &[OwnJob], login: Pid) -> Result<Cpus> {
    let (mut lent, mut taken) = (Cpus::default(), Cpus::default());
    for resident in node.residents()? {
        let is_own = jobs.iter().any(|job| job.resident.id == resident.id);
        let set = if is_own { &mut lent } else { &mut taken };
        *set = set.union(
            &resident
                .record
                .map(|record| record.layout.cpus)
                .unwrap_or_default(),
        );
    }
    let online = machine::online_cpus()?;
    let choices = [lent.union(&taken), lent, taken].map(|avoided| online.without(&avoided));
    let Some(cpus) = choices.into_iter().find(|cpus| !cpus.is_empty()) else {
        return Ok(Cpus::default());
    };
    let mask = std::array::from_fn(|word| {
        (0..64)
            .filter(|bit| cpus.contains(word as u32 * 64 + bit))
            .map(|bit| 1 << bit)
            .sum()
    });
    affinity::set(login, &mask)?;
    Ok(cpus)
}
