//! Which of this node's CPUs each job holds, and so which are free.

use std::collections::BTreeMap;

use anyhow::Result;
use cpusetctl_linux::{
    machine::SlotMap,
    sets::{Cpus, Slots},
};
use cpusetctl_moms::{PbsNode, described};
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::{Answer, Flavor, JobId, JobState};

use crate::reconcile::inspect::Inspection;

/// What a job has on this node.
pub enum Tenure {
    /// It is suspended or over, or has asked for no CPU.
    Nothing,
    /// `promised` also has the CPUs that `reconcile` would give back to it.
    Cpuset {
        cpus: Cpus,
        promised: Cpus,
    },
    // A job without a cpuset holds what the server has granted it.
    WholeNode,
    Slots(Slots),
    Count(usize),
}

#[derive(Default)]
pub struct Holdings {
    cpus: BTreeMap<JobId, Cpus>,
    /// The CPUs that no new job can have.
    pub taken: Cpus,
    /// The jobs that hold a number of CPUs, and no particular ones.
    pub unplaced: Vec<(JobId, usize)>,
}

impl Holdings {
    /// `for_jobs` are the CPUs that this node has for all jobs.
    pub fn new(tenures: Vec<(JobId, Tenure)>, map: &SlotMap, for_jobs: &Cpus) -> Self {
        let promised = tenures.iter().filter_map(|(_, tenure)| match tenure {
            Tenure::Cpuset { promised, .. } => Some(promised),
            _ => None,
        });
        let in_cpusets = Cpus::union_of(promised);
        let mut holdings = Self::default();
        for (id, tenure) in tenures {
            let held = match tenure {
                Tenure::Nothing => continue,
                Tenure::Cpuset { cpus, .. } => Ok(cpus),
                Tenure::WholeNode => Ok(for_jobs.clone()),
                // In align mode, the CPUs of a job's slots can have gone to another job.
                Tenure::Slots(slots) => Some(cpus_of(&slots, map))
                    .filter(|cpus| !cpus.intersects(&in_cpusets))
                    .ok_or(slots.len()),
                Tenure::Count(count) => Err(count),
            };
            match held {
                Ok(cpus) => _ = holdings.cpus.insert(id, cpus),
                Err(count) => holdings.unplaced.push((id, count)),
            }
        }
        holdings.taken = Cpus::union_of(holdings.cpus.values()).union(&in_cpusets);
        holdings
    }

    pub fn of(&self, id: &JobId) -> Cpus {
        self.cpus.get(id).cloned().unwrap_or_default()
    }

    /// `None` if it is unknown which they are.
    pub fn free(&self, map: &SlotMap, for_jobs: &Cpus) -> Option<Cpus> {
        let rest = for_jobs.without(&self.taken);
        let units = map.units.iter().filter(|unit| unit.intersects(&rest));
        match self.unplaced.iter().map(|(_, count)| count).sum::<usize>() {
            0 => Some(rest),
            count if count >= units.count() => Some(Cpus::default()),
            _ => None,
        }
    }
}

fn cpus_of(slots: &Slots, map: &SlotMap) -> Cpus {
    Cpus::union_of(slots.iter().filter_map(|slot| map.unit(slot)))
}

/// For the jobs of `all`, and for those that the server is starting here.
pub fn read_tenures(
    node: &PbsNode,
    all: &[LocalJob],
    inspection: &Inspection,
) -> Result<Vec<(JobId, Tenure)>> {
    let listed = inspection.answers.keys();
    let mut tenures: BTreeMap<_, _> = listed.map(|id| (id, granted(id, inspection))).collect();
    for local in all {
        let (answer, listing) = (inspection.answers.get(&local.id), &inspection.listing);
        let tenure = match &local.record {
            // Only the server knows that Torque has suspended a job, and lends its CPUs.
            _ if described::is_suspended(
                local,
                node.mom.behaviour(),
                answer,
                listing.as_ref(),
                all,
            ) =>
            {
                Tenure::Nothing
            }
            None if matches!(answer, Some(Answer::Found(job)) if job.state == JobState::Suspended) => {
                Tenure::Nothing
            }
            _ if local.cgroup.is_some() => {
                let promised = node.holder(local)?.layout.cpus;
                let cpus = match promised.is_empty() {
                    true => Cpus::default(),
                    false => local.read_limits()?.cpus,
                };
                Tenure::Cpuset { cpus, promised }
            }
            Some(record) if answer.is_none() && record.placement.exclusive => Tenure::WholeNode,
            Some(record) if answer.is_none() => Tenure::Slots(record.placement.slots.clone()),
            _ => continue,
        };
        tenures.insert(&local.id, tenure);
    }
    let with_own_id = |(id, tenure): (&JobId, _)| (id.clone(), tenure);
    Ok(tenures.into_iter().map(with_own_id).collect())
}

/// What the server has granted the job on this node.
fn granted(id: &JobId, inspection: &Inspection) -> Tenure {
    let Some(listing) = &inspection.listing else {
        return Tenure::Nothing;
    };
    let described = inspection.on_this_node(id);
    let listed = listing.jobs.iter().find(|(listed, _)| listed.matches(id));
    let (is_exclusive, slots, count) = match (described, listed) {
        (Some((job, _)), _) if job.state == JobState::Suspended => return Tenure::Nothing,
        (Some((job, host)), _) => (job.exclusive, &host.slots, host.count),
        (None, Some((_, slots))) => (listing.has_exclusive_job(), slots, slots.len()),
        (None, None) => return Tenure::Nothing,
    };
    match listing.flavor {
        _ if is_exclusive => Tenure::WholeNode,
        Flavor::Torque => Tenure::Slots(slots.clone()),
        Flavor::OpenPbs if count == 0 => Tenure::Nothing,
        Flavor::OpenPbs => Tenure::Count(count),
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::machine::{self, SlotKind};

    use super::*;

    fn cpuset(list: &str) -> Tenure {
        let cpus: Cpus = list.parse().unwrap();
        Tenure::Cpuset {
            promised: cpus.clone(),
            cpus,
        }
    }

    /// On four cores of two threads each, with a slot for each core.
    fn free(tenures: Vec<Tenure>) -> Option<String> {
        let machine = machine::from_description("core:4 pu:2").unwrap();
        let map = SlotMap::new(&machine, SlotKind::Core, &Cpus::default());
        let ids = (1..).map(|number| format!("{number}.s").parse().unwrap());
        let holdings = Holdings::new(ids.zip(tenures).collect(), &map, &machine.usable);
        let free = holdings.free(&map, &machine.usable);
        free.map(|cpus| cpus.to_string())
    }

    #[test]
    fn what_the_server_has_granted_a_job_without_a_cpuset_is_not_free() {
        let slots = |list: &str| Tenure::Slots(list.parse().unwrap());
        for (tenures, expected) in [
            (vec![cpuset("0-1"), Tenure::Nothing], Some("2-7")),
            (vec![cpuset("0-1"), slots("1-2")], Some("6-7")),
            (vec![cpuset("2-3"), slots("1-2")], None),
            (vec![Tenure::WholeNode], Some("")),
            (vec![cpuset("0-1"), Tenure::Count(2)], None),
            (vec![cpuset("0-1"), Tenure::Count(3)], Some("")),
        ] {
            assert_eq!(free(tenures).as_deref(), expected);
        }
    }
}
