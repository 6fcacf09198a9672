//! A job as the server describes it, whichever format that came in.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::{ExecHost, JobId, comment, exec_host::Host, find_host, parse_size, same_host};
use crate::sets::{Cpus, Mems};

/// A record's attributes under the names that `qstat -f` gives them, such as `Resource_List.mem`.
#[derive(Debug, Default)]
pub struct Attributes(pub BTreeMap<String, String>);

impl Attributes {
    /// Users' text can imitate an attribute, so a second value is never taken on trust.
    pub fn insert(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        let kept = self.0.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        ensure!(kept == value, "{name} is given twice");
        Ok(())
    }

    pub fn take(&mut self, name: &str) -> String {
        self.0.remove(name).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    pub state: String,
    pub user: String,
    /// Only the mom's job file has it.
    pub uid: Option<u32>,
    pub exec_host: ExecHost,
    pub exec_port: String,
    pub exec_gpus: String,
    pub exclusive: bool,
    pub comment: String,
    /// `Resource_List`, without that prefix.
    pub resources: BTreeMap<String, String>,
}

/// The CPUs that a user takes a job to have on one host.
#[derive(Clone, Debug, PartialEq)]
pub enum Shown {
    Published { cpus: Cpus, mems: Option<Mems> },
    WholeNode,
    Literal(Cpus),
}

impl Job {
    /// A job of which nothing is known yet.
    pub fn new(id: JobId) -> Self {
        Self {
            id,
            state: String::new(),
            user: String::new(),
            uid: None,
            exec_host: ExecHost::default(),
            exec_port: String::new(),
            exec_gpus: String::new(),
            exclusive: false,
            comment: String::new(),
            resources: BTreeMap::new(),
        }
    }

    /// Whether `from_attributes` has a use for it. Readers skip the rest, which is most.
    pub fn wants(attribute: &str) -> bool {
        matches!(
            attribute,
            "Job_Id"
                | "jobid"
                | "job_state"
                | "euser"
                | "Job_Owner"
                | "execution_uid"
                | "exec_host"
                | "exec_port"
                | "exec_gpus"
                | "node_exclusive"
                | "comment"
        ) || attribute.starts_with("Resource_List.")
    }

    pub fn from_attributes(mut attributes: Attributes) -> Result<Self> {
        let id: JobId = (attributes.take("Job_Id") + &attributes.take("jobid")).parse()?;
        let exec_host = match attributes.take("exec_host").as_str() {
            "" => ExecHost::default(),
            text => text.parse().with_context(|| format!("job {id}"))?,
        };
        let mut user = attributes.take("euser");
        if user.is_empty() {
            user = attributes.take("Job_Owner").split('@').next().unwrap_or("").to_owned();
        }
        Ok(Self {
            id,
            state: attributes.take("job_state"),
            user,
            uid: attributes.take("execution_uid").parse().ok(),
            exec_host,
            exec_port: attributes.take("exec_port"),
            exec_gpus: attributes.take("exec_gpus"),
            // qstat says True, and the job file 1.
            exclusive: matches!(attributes.take("node_exclusive").to_lowercase().as_str(), "true" | "1"),
            comment: attributes.take("comment"),
            resources: (attributes.0.into_iter())
                .filter_map(|(name, value)| Some((name.strip_prefix("Resource_List.")?.to_owned(), value)))
                .collect(),
        })
    }

    pub fn shown_on(&self, host: &Host) -> Shown {
        let published = comment::read(&self.comment);
        match find_host(&published, |entry| &entry.host, &host.name) {
            Some(entry) => Shown::Published { cpus: entry.cpus.clone(), mems: entry.mems.clone() },
            None if self.exclusive => Shown::WholeNode,
            None => Shown::Literal(host.slots.literally()),
        }
    }

    /// In bytes. `mem` is for the whole job, and `pmem` for each slot.
    pub fn memory_on(&self, host: &Host) -> u64 {
        let size = |name| self.resources.get(name).and_then(|text| parse_size(text).ok()).unwrap_or(0);
        let (here, everywhere) = (host.count as u64, self.exec_host.total_slots().max(1) as u64);
        let share = u128::from(size("mem")) * u128::from(here) / u128::from(everywhere);
        (share as u64).max(size("pmem").saturating_mul(here))
    }

    /// From `exec_gpus = n1-gpu/0+n1-gpu/1`.
    pub fn gpus_on(&self, host: &Host) -> Vec<u32> {
        let ours = self.exec_gpus.split('+').filter_map(|entry| {
            let (name, numbers) = entry.trim().split_once("-gpu/")?;
            numbers.parse::<Cpus>().ok().filter(|_| same_host(name, &host.name))
        });
        ours.flat_map(|numbers| numbers.iter().collect::<Vec<_>>()).collect()
    }

    /// The mom's resource-manager port, if `exec_port` lines up with `exec_host`.
    pub fn port_of(&self, host: &Host) -> Option<u16> {
        self.exec_port.split('+').nth(host.entry)?.trim().parse().ok()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn job(attributes: &[(&str, &str)]) -> Job {
        let pairs = [("Job_Id", "1.srv")].iter().chain(attributes);
        Job::from_attributes(Attributes(pairs.map(|&(name, value)| (name.into(), value.into())).collect()))
            .unwrap()
    }

    #[test]
    fn memory_is_shared_out_by_slots() {
        let spread =
            job(&[("exec_host", "a/0+b/0-2"), ("Resource_List.mem", "8gb"), ("Resource_List.pmem", "1gb")]);
        assert_eq!(spread.memory_on(&spread.exec_host.0[1]), 6 << 30);
        let each = job(&[("exec_host", "a/0-2"), ("Resource_List.pmem", "1gb")]);
        assert_eq!(each.memory_on(&each.exec_host.0[0]), 3 << 30);
    }

    #[test]
    fn gpus_and_ports_are_those_of_the_host() {
        let job = job(&[
            ("exec_host", "a/0+a/1+b/0"),
            ("exec_port", "15003+15003+30003"),
            ("exec_gpus", "a-gpu/1+b-gpu/3+b-gpu/2"),
        ]);
        assert_eq!(job.gpus_on(&job.exec_host.0[1]), [3, 2]);
        assert_eq!(job.port_of(&job.exec_host.0[1]), Some(30003));
    }

    #[test]
    fn a_published_layout_outranks_exclusive_which_outranks_the_slots() {
        let shown = |attributes: &[(&str, &str)]| {
            let job = job(&[&[("exec_host", "a/4-5")], attributes].concat());
            job.shown_on(&job.exec_host.0[0])
        };
        assert_eq!(shown(&[]), Shown::Literal("4-5".parse().unwrap()));
        assert_eq!(shown(&[("node_exclusive", "True")]), Shown::WholeNode);
        assert_eq!(
            shown(&[("node_exclusive", "1"), ("comment", "cpuset a:8-9 memset a:1")]),
            Shown::Published { cpus: "8-9".parse().unwrap(), mems: "1".parse().ok() }
        );
    }
}
