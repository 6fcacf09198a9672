//! One list of jobs and one of hosts, out of sources that overlap and spell names differently.

use std::collections::HashMap;

use crate::pbs::{Detail, ExecHost, Host, Job, JobId, ServerNode, same_host, short_name};

#[derive(Default)]
pub struct Roster {
    /// The versions of each job; nearly always one. Where two records disagree, either may be forged.
    pub jobs: Vec<Vec<Job>>,
    /// Some came from qstat, which unlike pbsnodes also lists suspended jobs.
    pub has_qstat: bool,
    by_sequence: HashMap<String, Vec<usize>>,
}

impl Roster {
    pub fn new(mut jobs: Vec<Job>, nodes: &[ServerNode]) -> Self {
        let mut roster = Self { has_qstat: !jobs.is_empty(), ..Self::default() };
        let fullness = |job: &Job| std::cmp::Reverse((job.detail, job.comment.is_some()));
        if !jobs.is_sorted_by_key(fullness) {
            jobs.sort_by_cached_key(fullness);
        }
        jobs.into_iter().for_each(|job| roster.add(job));
        roster.add_from_nodes(nodes);
        roster
    }

    /// `qstat -a` cuts the server's name short, with or without saying so.
    pub fn find(&self, id: &JobId) -> Option<usize> {
        let alike = self.by_sequence.get(id.sequence())?;
        let is_cut = |job: &Job| job.detail == Detail::Table && id.server().starts_with(job.id.server());
        alike
            .iter()
            .copied()
            .find(|&index| self.jobs[index][0].id.matches(id) || is_cut(&self.jobs[index][0]))
    }

    fn add(&mut self, job: Job) {
        let cut_from = |roster: &Self| {
            let alike = roster.by_sequence.get(job.id.sequence()).filter(|_| job.detail == Detail::Table)?;
            alike
                .iter()
                .copied()
                .find(|&index| roster.jobs[index][0].id.server().starts_with(job.id.server()))
        };
        let Some(index) = self.find(&job.id).or_else(|| cut_from(self)) else {
            self.by_sequence.entry(job.id.sequence().to_owned()).or_default().push(self.jobs.len());
            return self.jobs.push(vec![job]);
        };
        let versions = &mut self.jobs[index];
        if (job.detail, job.comment.is_some()) != (versions[0].detail, versions[0].comment.is_some()) {
            return versions.iter_mut().for_each(|fuller| complete(fuller, &job));
        }
        let same = |other: &Job| {
            (&other.state, &other.exec_host, &other.published, other.exclusive)
                == (&job.state, &job.exec_host, &job.published, job.exclusive)
        };
        // Looking no further keeps a flood of forged ones from taking quadratic time.
        if !versions.iter().take(8).any(same) {
            versions.push(job);
        }
    }

    fn add_from_nodes(&mut self, nodes: &[ServerNode]) {
        let mut listed: Vec<Job> = Vec::new();
        let mut positions = HashMap::new();
        for (node, (id, slots)) in nodes.iter().flat_map(|node| node.jobs.iter().map(move |job| (node, job)))
        {
            let is_whole = |job: &Job| job.detail == Detail::Full && job.comment.is_some() && has_slots(job);
            if self.find(id).is_some_and(|index| is_whole(&self.jobs[index][0])) {
                continue;
            }
            let position = *positions.entry(id).or_insert_with(|| {
                listed.push(Job {
                    detail: Detail::NodeList,
                    state: "R".to_owned(),
                    is_openpbs: node.is_openpbs,
                    ..Job::new(id.clone())
                });
                listed.len() - 1
            });
            let job = &mut listed[position];
            job.exclusive |= node.has_exclusive_job();
            job.exec_host.0.push(Host {
                name: node.name.clone(),
                slots: slots.clone(),
                entry: job.exec_host.0.len(),
                count: slots.len(),
            });
        }
        for mut job in listed {
            // A node can be pasted twice; OpenPBS lists each vnode of a host.
            job.exec_host.0.sort_by(|a, b| a.name.cmp(&b.name));
            job.exec_host.0.dedup_by(|next, kept| {
                kept.count += if job.is_openpbs && next.name == kept.name { next.count } else { 0 };
                next.name == kept.name
            });
            self.add(job);
        }
    }
}

fn has_slots(job: &Job) -> bool {
    job.exec_host.0.first().is_some_and(|host| !host.slots.is_empty())
}

/// Takes from a poorer source what the fuller one lacks.
fn complete(fuller: &mut Job, poorer: &Job) {
    if !has_slots(fuller) && has_slots(poorer) {
        fuller.exec_host = ExecHost::clone(&poorer.exec_host);
    }
    if poorer.id.as_str().len() > fuller.id.as_str().len() {
        fuller.id = poorer.id.clone();
    }
    fuller.exclusive |= poorer.exclusive && fuller.detail == Detail::Table;
    fuller.is_openpbs |= poorer.is_openpbs;
    fuller.asked = fuller.asked.take().or(poorer.asked.clone());
    for (ours, theirs) in [
        (&mut fuller.state, &poorer.state),
        (&mut fuller.user, &poorer.user),
        (&mut fuller.queue, &poorer.queue),
    ] {
        if ours.is_empty() {
            ours.clone_from(theirs);
        }
    }
}

/// Gives each host a number, which `n1` and `n1.example.org` share.
#[derive(Default)]
pub struct Hosts {
    by_short_name: HashMap<String, Vec<usize>>,
    exact: HashMap<String, usize>,
    pub names: Vec<String>,
}

impl Hosts {
    pub fn number(&mut self, name: &str) -> usize {
        if let Some(&number) = self.exact.get(name) {
            return number;
        }
        let alike = self.by_short_name.entry(short_name(name)).or_default();
        let number =
            alike.iter().copied().find(|&number| same_host(&self.names[number], name)).unwrap_or_else(|| {
                alike.push(self.names.len());
                self.names.push(name.to_owned());
                self.names.len() - 1
            });
        self.exact.insert(name.to_owned(), number);
        number
    }
}
