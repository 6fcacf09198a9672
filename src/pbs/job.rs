//! A job as the server describes it, whichever format that came in.

use std::collections::HashMap;

use anyhow::{Context, Result};
use compact_str::CompactString;

use super::{
    Asked, Attributes, ExecHost, Flavor, Host, JobId, comment,
    comment::Entry,
    exec_vnode::{self, Vnodes},
    memory::{Memory, Share, UnknownShare},
    same_host, short_name,
};
use crate::sets::{Cpus, Gpus, Mems};

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub detail: Detail,
    /// One letter; empty if the source has none.
    pub state: CompactString,
    pub user: CompactString,
    /// Only the mom's job file has it.
    pub uid: Option<u32>,
    pub queue: CompactString,
    pub exec_host: ExecHost,
    pub flavor: Flavor,
    /// Set where the server has granted amounts on vnodes, and no slots.
    pub vnodes: Option<Box<Vnodes>>,
    /// The CPUs of OpenPBS's `exec_vnode`.
    pub vnode_cpus: Option<usize>,
    pub exec_port: String,
    /// Torque's attribute of that name, or OpenPBS's `resources_used.gpuset`. `None` if the source
    /// doesn't show which GPUs it has.
    pub exec_gpus: Option<String>,
    pub exclusive: bool,
    /// `None` if the source doesn't show comments.
    pub comment: Option<String>,
    pub published: Vec<Entry>,
    /// The comment holds a layout, but not all of it is in the source.
    pub layout_is_cut: bool,
    /// `cpuset_string`: what a Torque that is built with cgroups chose by itself.
    pub torques_choice: Vec<(String, Cpus)>,
    pub asked: Option<Asked>,
    pub memory: Memory,
    /// Seconds since 1970. `qstat -f` has it only in local time, and so not at all.
    pub start_time: Option<u64>,
    /// Set once the job's script has started.
    pub session: Option<i32>,
}

/// How much the source tells. Where a job is in two, the fuller counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    NodeList,
    Table,
    Full,
}

/// The CPUs that a user takes a job to have on one host.
#[derive(Clone, Debug, PartialEq)]
pub enum Shown {
    Published { cpus: Cpus, mems: Option<Mems> },
    WholeNode,
    Literal(Cpus),
    Nothing,
}

impl Shown {
    pub fn cpus(&self) -> Option<&Cpus> {
        if let Self::Published { cpus, .. } | Self::Literal(cpus) = self {
            Some(cpus)
        } else {
            None
        }
    }
}

impl Job {
    /// A job of which nothing is known yet.
    pub fn new(id: JobId) -> Self {
        Self::with(id, &Attributes::default())
    }

    /// Whether `from_attributes` has a use for it. Readers skip the rest, which is most.
    pub fn wants(attribute: &str) -> bool {
        let is_about_job = matches!(
            attribute,
            "Job_Id" | "jobid" | "job_state" | "euser" | "Job_Owner" | "queue"
        );
        let is_about_run = matches!(
            attribute,
            "execution_uid" | "start_time" | "session_id" | "run_count"
        );
        let is_allocation = matches!(
            attribute,
            "exec_host" | "exec_vnode" | "exec_port" | "exec_gpus" | "node_exclusive"
        );
        let is_layout = matches!(
            attribute,
            "comment"
                | "cpuset_string"
                | "resources_used.cpuset"
                | "resources_used.memset"
                | "resources_used.gpuset"
        );
        let is_request =
            matches!(attribute, "Resource_List.place" | "schedselect") || Memory::wants(attribute);
        is_about_job
            || is_about_run
            || is_allocation
            || is_layout
            || is_request
            || Asked::wants(attribute)
    }

    pub fn from_attributes(attributes: Attributes) -> Result<Self> {
        let id = attributes
            .get(if attributes.has("jobid") {
                "jobid"
            } else {
                "Job_Id"
            })
            .parse()?;
        let mut job = Self::with(id, &attributes);
        job.read_allocation(&attributes)
            .with_context(|| format!("job {}", job.id))?;
        Ok(job)
    }

    /// The attributes that can't be wrong.
    fn with(id: JobId, attributes: &Attributes) -> Self {
        let user = [attributes.get("euser"), attributes.get("Job_Owner")]
            .into_iter()
            .find(|name| !name.is_empty());
        let placed_alone = exec_vnode::takes_whole_host(
            attributes.get("Resource_List.place"),
            "",
            attributes.get("exec_vnode").contains('['),
        );
        let has_openpbs_form = attributes.has("exec_vnode")
            || attributes.has("run_count")
            || attributes.get("exec_host").contains('*');
        Self {
            id,
            detail: Detail::Full,
            user: user
                .and_then(|name| name.split('@').next())
                .unwrap_or("")
                .into(),
            uid: attributes.get("execution_uid").parse().ok(),
            exec_host: ExecHost::default(),
            flavor: if has_openpbs_form {
                Flavor::OpenPbs
            } else {
                Flavor::Torque
            },
            vnodes: Vnodes::of(attributes).map(Box::new),
            vnode_cpus: None,
            // qstat says True, and the job file 1.
            exclusive: placed_alone
                || matches!(
                    attributes.get("node_exclusive"),
                    "True" | "true" | "TRUE" | "1"
                ),
            published: comment::read(attributes.get("comment")),
            layout_is_cut: false,
            torques_choice: Vec::new(),
            asked: Asked::of(attributes),
            memory: Memory::of(attributes),
            start_time: attributes.get("start_time").parse().ok(),
            session: attributes
                .get("session_id")
                .parse()
                .ok()
                .filter(|&session| session > 0),
            // Without a state, the record has been through grep, and a comment may have been lost.
            comment: (attributes.has("comment") || attributes.has("job_state"))
                .then(|| attributes.get("comment").into()),
            state: attributes.get("job_state").into(),
            queue: attributes.get("queue").into(),
            exec_port: attributes.get("exec_port").into(),
            exec_gpus: Some(
                attributes
                    .get(if has_openpbs_form {
                        "resources_used.gpuset"
                    } else {
                        "exec_gpus"
                    })
                    .into(),
            ),
        }
    }

    fn read_allocation(&mut self, attributes: &Attributes) -> Result<()> {
        let given = |name| Some(attributes.get(name)).filter(|text| !text.is_empty());
        self.exec_host = given("exec_host")
            .map(str::parse)
            .transpose()?
            .unwrap_or_default();
        let chunks = given("exec_vnode").map(exec_vnode::parse).transpose()?;
        self.vnode_cpus = chunks.map(|chunks| chunks.iter().map(|chunk| chunk.ncpus).sum());
        if let Some(text) = given("cpuset_string") {
            self.torques_choice = comment::by_host(text)
                .with_context(|| format!("bad cpuset_string \"{text:.80}\""))?;
        }
        if let Some(text) = given("resources_used.cpuset") {
            let layout = comment::read_resources(text, attributes.get("resources_used.memset"));
            self.published =
                layout.with_context(|| format!("bad resources_used.cpuset \"{text:.80}\""))?;
            self.flavor = Flavor::OpenPbs;
        }
        Ok(())
    }

    /// Whether the job has its CPUs now. An array's parent is shown as running too, but has no
    /// hosts.
    pub fn is_running(&self) -> bool {
        !self.id.is_array_parent()
            && (self.state == "R" || self.state.is_empty() && !self.exec_host.0.is_empty())
    }

    /// Running, exiting or suspended, or on its way to a node.
    pub fn is_on_nodes(&self) -> bool {
        self.is_running()
            || matches!(self.state.as_str(), "E" | "S" | "U" | "T") && !self.id.is_array_parent()
    }

    /// In the order of `exec_host`.
    pub fn shown(&self) -> Vec<Shown> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        self.published.iter().for_each(|entry| {
            by_name
                .entry(short_name(&entry.host))
                .or_default()
                .push(entry)
        });
        let shown = |host: &Host| {
            let alike = by_name
                .get(&short_name(&host.name))
                .map_or(&[][..], Vec::as_slice);
            match super::find_host(alike, |entry| &entry.host, &host.name) {
                Some(entry) => Shown::Published {
                    cpus: entry.cpus.clone(),
                    mems: entry.mems.clone(),
                },
                None if self.flavor == Flavor::OpenPbs => Shown::Nothing,
                None if self.exclusive => Shown::WholeNode,
                None if host.slots.is_empty() => Shown::Nothing,
                None => Shown::Literal(host.slots.literally()),
            }
        };
        self.exec_host.0.iter().map(shown).collect()
    }

    pub fn shown_on(&self, host: &Host) -> Shown {
        let mut hosts = self.exec_host.0.iter().zip(self.shown());
        hosts
            .find(|(other, _)| other.name == host.name)
            .map_or(Shown::Nothing, |(_, shown)| shown)
    }

    /// The most bytes that it can claim on that host.
    pub fn memory_on(&self, host: &Host) -> u64 {
        match self.vnodes {
            Some(_) => self.share_on(host).unwrap_or_default().resident(),
            None => self.memory.most(host, &self.exec_host),
        }
    }

    /// The bytes that it has asked for, over all its hosts; `None` if it states none.
    pub fn memory_in_all(&self) -> Option<u64> {
        let sum = match &self.vnodes {
            Some(vnodes) => Share::sum(vnodes.chunks().ok()?.iter().map(|chunk| chunk.memory)),
            None => self.memory.in_all(&self.exec_host),
        };
        Some(sum.resident()).filter(|&bytes| bytes > 0)
    }

    /// That host's share of the memory that it has asked for.
    pub fn share_on(&self, host: &Host) -> Result<Share, UnknownShare> {
        let Some(vnodes) = &self.vnodes else {
            return self.memory.share(host, &self.exec_host);
        };
        let chunks = vnodes
            .chunks()
            .map_err(|_| UnknownShare::BadSize("select".to_owned()))?;
        let here = chunks
            .iter()
            .filter(|chunk| same_host(&chunk.host, &host.name));
        Ok(Share::sum(here.map(|chunk| chunk.memory)))
    }

    /// From `n1-gpu/0+n1-gpu/1`, or `{"n1": "0-1"}`. `None` if the source doesn't show that.
    pub fn gpus_on(&self, host: &Host) -> Option<Gpus> {
        let text = self.exec_gpus.as_ref()?;
        let is_here = |name: &str| same_host(name, &host.name);
        if let Some(vnodes) = &self.vnodes {
            let mut published = comment::object(text).into_iter().flatten();
            let mut chunks = vnodes.chunks().ok()?.into_iter();
            let has_none = chunks.all(|chunk| chunk.ngpus == 0 || !is_here(&chunk.host));
            let found = published.find_map(|(name, gpus)| is_here(&name).then_some(gpus));
            return found.or(has_none.then(Gpus::default));
        }
        let here = text.split('+').filter_map(|entry| {
            let (name, numbers) = entry.trim().split_once("-gpu/")?;
            numbers.parse().ok().filter(|_| is_here(name))
        });
        Some(Gpus::union_of(&here.collect::<Vec<_>>()))
    }

    /// The mom's resource-manager port, if `exec_port` lines up with `exec_host`.
    pub fn port_of(&self, host: &Host) -> Option<u16> {
        self.exec_port
            .split('+')
            .nth(host.entry)?
            .trim()
            .parse()
            .ok()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn job(attributes: &[(&str, &str)]) -> Job {
        let pairs = [("Job_Id", "1.srv")].iter().chain(attributes);
        Job::from_attributes(pairs.copied().collect()).unwrap()
    }

    #[test]
    fn gpus_and_ports_are_those_of_the_host() {
        let job = job(&[
            ("exec_host", "a/0+a/1+b/0"),
            ("exec_port", "15003+15003+30003"),
            ("exec_gpus", "a-gpu/1+b-gpu/3+b-gpu/2"),
        ]);
        assert_eq!(job.gpus_on(&job.exec_host.0[1]), "2-3".parse().ok());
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
            shown(&[
                ("node_exclusive", "1"),
                ("comment", "cpuset a:8-9 memset a:1")
            ]),
            Shown::Published {
                cpus: "8-9".parse().unwrap(),
                mems: "1".parse().ok()
            }
        );
    }
}
