//! Works out which of this node's CPUs each job holds, and so which CPUs are free.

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

/// What a job holds on this node. A job without a cpuset holds what the server has granted it: the
/// whole node, certain slots, or a number of CPUs.
pub enum Holding {
    /// The job is suspended or over, or has asked for no CPUs.
    Nothing,
    /// `cpus` are in the job's cpuset now. `promised` also has the CPUs that `reconcile` would give
    /// back to the job.
    Cpuset {
        cpus: Cpus,
        promised: Cpus,
    },
    WholeNode,
    Slots(Slots),
    Count(usize),
}

#[derive(Default)]
pub struct Holdings {
    cpus: BTreeMap<JobId, Cpus>,
    /// The CPUs that no new job can have.
    pub taken: Cpus,
    /// The jobs that hold a number of CPUs but no particular CPUs, each with that number.
    pub unplaced: Vec<(JobId, usize)>,
}

impl Holdings {
    /// `for_jobs` are the CPUs that this node has for all jobs.
    pub fn new(by_job: Vec<(JobId, Holding)>, map: &SlotMap, for_jobs: &Cpus) -> Self {
        let promised = by_job.iter().filter_map(|(_, holding)| match holding {
            Holding::Cpuset { promised, .. } => Some(promised),
            _ => None,
        });
        let in_cpusets = Cpus::union_of(promised);
        let mut holdings = Self::default();
        for (id, holding) in by_job {
            let held = match holding {
                Holding::Nothing => continue,
                Holding::Cpuset { cpus, .. } => Ok(cpus),
                Holding::WholeNode => Ok(for_jobs.clone()),
                // In align mode, the CPUs of a job's slots can have gone to another job.
                Holding::Slots(slots) => Some(cpus_of(&slots, map))
                    .filter(|cpus| !cpus.intersects(&in_cpusets))
                    .ok_or(slots.len()),
                Holding::Count(count) => Err(count),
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

    /// The free CPUs, or `None` if an unplaced job makes it impossible to say which they are.
    pub fn free(&self, map: &SlotMap, for_jobs: &Cpus) -> Option<Cpus> {
        let rest = for_jobs.without(&map.whole_units(&self.taken));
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

/// Reads what each job of `all` holds, and also each job that the server is starting here.
pub fn read(
    node: &PbsNode,
    all: &[LocalJob],
    inspection: &Inspection,
) -> Result<Vec<(JobId, Holding)>> {
    let listed = inspection.answers.keys();
    let mut by_job: BTreeMap<_, _> = listed.map(|id| (id, granted(id, inspection))).collect();
    for local in all {
        let (answer, listing) = (inspection.answers.get(&local.id), &inspection.listing);
        let holding = match &local.record {
            // Torque gives a suspended job's CPUs to other jobs, and only its server knows that the
            // job is suspended.
            _ if described::is_suspended(
                local,
                node.mom.behaviour(),
                answer,
                listing.as_ref(),
                all,
            ) =>
            {
                Holding::Nothing
            }
            None if matches!(answer, Some(Answer::Found(job)) if job.state == JobState::Suspended) => {
                Holding::Nothing
            }
            _ if local.cgroup.is_some() => {
                let promised = node.holder(local)?.layout.cpus;
                let cpus = match promised.is_empty() {
                    true => Cpus::default(),
                    false => local.read_limits()?.cpus,
                };
                Holding::Cpuset { cpus, promised }
            }
            Some(record) if answer.is_none() && record.placement.exclusive => Holding::WholeNode,
            Some(record) if answer.is_none() => Holding::Slots(record.placement.slots.clone()),
            _ => continue,
        };
        by_job.insert(&local.id, holding);
    }
    let with_own_id = |(id, holding): (&JobId, _)| (id.clone(), holding);
    Ok(by_job.into_iter().map(with_own_id).collect())
}

/// What the server has granted the job on this node.
fn granted(id: &JobId, inspection: &Inspection) -> Holding {
    let Some(listing) = &inspection.listing else {
        return Holding::Nothing;
    };
    let described = inspection.on_this_node(id);
    let listed = listing.jobs.iter().find(|(listed, _)| listed.matches(id));
    let (is_exclusive, slots, count) = match (described, listed) {
        (Some((job, _)), _) if job.state == JobState::Suspended => return Holding::Nothing,
        (Some((job, host)), _) => (job.exclusive, &host.slots, host.count),
        (None, Some((_, slots))) => (listing.has_exclusive_job(), slots, slots.len()),
        (None, None) => return Holding::Nothing,
    };
    match listing.flavor {
        _ if is_exclusive => Holding::WholeNode,
        Flavor::Torque => Holding::Slots(slots.clone()),
        Flavor::OpenPbs if count == 0 => Holding::Nothing,
        Flavor::OpenPbs => Holding::Count(count),
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::machine::{self, SlotKind};

    use super::*;

    fn cpuset(list: &str) -> Holding {
        let cpus: Cpus = list.parse().unwrap();
        Holding::Cpuset {
            promised: cpus.clone(),
            cpus,
        }
    }

    /// The free CPUs on a machine with four cores of two threads each, and a slot for each core.
    fn free(by_job: Vec<Holding>) -> Option<String> {
        let machine = machine::from_description("core:4 pu:2").unwrap();
        let map = SlotMap::new(&machine, SlotKind::Core, &Cpus::default());
        let ids = (1..).map(|number| format!("{number}.s").parse().unwrap());
        let holdings = Holdings::new(ids.zip(by_job).collect(), &map, &machine.usable);
        let free = holdings.free(&map, &machine.usable);
        free.map(|cpus| cpus.to_string())
    }

    #[test]
    fn what_the_server_has_granted_a_job_without_a_cpuset_is_not_free() {
        let slots = |list: &str| Holding::Slots(list.parse().unwrap());
        for (by_job, expected) in [
            (vec![cpuset("0-1"), Holding::Nothing], Some("2-7")),
            (vec![cpuset("0-1"), slots("1-2")], Some("6-7")),
            (vec![cpuset("2-3"), slots("1-2")], None),
            (vec![Holding::WholeNode], Some("")),
            (vec![cpuset("0-1"), Holding::Count(2)], None),
            (vec![cpuset("0-1"), Holding::Count(3)], Some("")),
        ] {
            assert_eq!(free(by_job).as_deref(), expected);
        }
    }
}
