//! Reads the memory that a Torque job has asked for, and works out each host's share of it.

use std::collections::BTreeSet;

use super::{Attributes, ExecHost, Host, Share, UnknownShare, asked, parse_size};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// `mem` and `vmem`.
    whole_job: Share,
    /// `pmem` and `pvmem`.
    each_slot: Share,
    /// The parts of `-L`; or else the parts of `nodes=` and `procs=`, if those differ in size.
    tasks: Box<[Tasks]>,
    /// An attribute whose size can't be read, as `NAME=VALUE`.
    bad_size: Option<Box<str>>,
    hosts: KnownHosts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum KnownHosts {
    #[default]
    All,
    /// `exec_host` has only this host's part of the job. `total_slots` counts the slots on all the
    /// job's hosts, if that is known.
    One { total_slots: Option<u32> },
}

/// One part of a request: a number of tasks that are all alike.
#[derive(Clone, Debug, PartialEq)]
struct Tasks {
    count: usize,
    slots_each: usize,
    /// The memory of each task. Only `-L` states it.
    each: Share,
}

impl Memory {
    pub fn wants(attribute: &str) -> bool {
        matches!(
            attribute.strip_prefix("Resource_List."),
            Some("mem" | "pmem" | "vmem" | "pvmem")
        ) || attribute.starts_with("req_information.memory.")
            || attribute.starts_with("req_information.swap.")
    }

    pub fn of(attributes: &Attributes) -> Self {
        let mut memory = Self::default();
        let mut stated = |mem: &str, vmem: &str| Share {
            mem: memory.size(mem, attributes.get(mem)),
            vmem: memory.size(vmem, attributes.get(vmem)),
        };
        let whole_job = stated("Resource_List.mem", "Resource_List.vmem");
        let each_slot = stated("Resource_List.pmem", "Resource_List.pvmem");
        let tasks = if whole_job.larger(each_slot) == Share::default() {
            memory.numa_tasks(attributes)
        } else {
            tasks_if_unequal(attributes)
        };
        Self {
            whole_job,
            each_slot,
            tasks,
            ..memory
        }
    }

    pub fn states_pvmem(&self) -> bool {
        self.each_slot.vmem > 0
    }

    /// Call this for a job whose `exec_host` has only this host's part.
    pub fn know_only_one_host(&mut self, total_slots: Option<usize>) {
        let total_slots = total_slots.and_then(|total| total.try_into().ok());
        self.hosts = KnownHosts::One { total_slots };
    }

    /// The host's share, worked out as a Torque with cgroups does it. `mem` and `vmem` are divided
    /// equally among the job's tasks. Each node of `nodes=` is a task, and so is each of `procs=`.
    /// For example, `nodes=1:ppn=1+1:ppn=3,mem=8gb` gives each host 4gb.
    pub fn share(&self, host: &Host, all: &ExecHost) -> Result<Share, UnknownShare> {
        if let Some(attribute) = &self.bad_size {
            return Err(UnknownShare::BadSize(attribute.to_string()));
        }
        let is_all_known = self.hosts == KnownHosts::All;
        let is_stated = |share| share != Share::default();
        // A request that names no CPUs gets one slot. So if such a job has more, it has asked with
        // `-L`, and we can't see the memory of its tasks.
        let hides_tasks = self.total_slots(all).is_none() && host.count > 1;
        let of_whole_job = match (self.tasks_on(host, all), self.total_slots(all)) {
            _ if hides_tasks && !is_stated(self.whole_job.larger(self.each_slot)) => None,
            _ if !is_stated(self.whole_job) => Some(Share::default()),
            (Some((here, everywhere)), _) => Some(self.whole_job.scaled(here, everywhere)),
            // The job has a single slot, as it does with `mem=1gb` alone or with `ncpus=4`.
            (None, None) if host.count == 1 => Some(self.whole_job),
            (None, Some(total)) if is_all_known || self.tasks.is_empty() => {
                Some(self.whole_job.scaled(host.count, total))
            }
            (None, _) => None,
        };
        Ok(self.with_slots_and_tasks(of_whole_job.ok_or(UnknownShare::Hidden)?, host))
    }

    /// The most memory that the job can claim on that host, in bytes. A Torque with cpusets divides
    /// `mem` by slots and not by tasks, so this is the larger of the two results.
    pub fn most(&self, host: &Host, all: &ExecHost) -> u64 {
        let total = self.total_slots(all).unwrap_or(host.count);
        let by_slots = self.with_slots_and_tasks(self.whole_job.scaled(host.count, total), host);
        by_slots
            .larger(self.share(host, all).unwrap_or_default())
            .resident()
    }

    pub fn in_all(&self, all: &ExecHost) -> Share {
        let of_tasks = Share::sum(
            self.tasks
                .iter()
                .map(|tasks| tasks.each.scaled(tasks.count, 1)),
        );
        self.whole_job
            .larger(self.each_slot.scaled(all.total_slots(), 1))
            .larger(of_tasks)
    }

    /// Raises the host's share of `mem` and `vmem` to what `pmem`, `pvmem` or `-L` ask for. For
    /// each part of `-L`, it counts as many tasks as fit into the host's slots.
    fn with_slots_and_tasks(&self, of_whole_job: Share, host: &Host) -> Share {
        let most_here = |tasks: &Tasks| tasks.count.min(host.count.div_ceil(tasks.slots_each));
        let of_tasks = self
            .tasks
            .iter()
            .map(|tasks| tasks.each.scaled(most_here(tasks), 1));
        of_whole_job
            .larger(self.each_slot.scaled(host.count, 1))
            .larger(Share::sum(of_tasks))
    }

    fn total_slots(&self, all: &ExecHost) -> Option<usize> {
        match self.hosts {
            KnownHosts::All => Some(all.total_slots()),
            KnownHosts::One { total_slots } => Some(all.total_slots().max(total_slots? as usize)),
        }
    }

    /// Returns how many of the job's tasks are on that host, and how many the job has in all.
    /// Returns `None` if the slots don't tell, or if the tasks are all alike.
    fn tasks_on(&self, host: &Host, all: &ExecHost) -> Option<(usize, usize)> {
        let everywhere = self
            .tasks
            .iter()
            .map(|tasks| tasks.count)
            .reduce(usize::saturating_add)?;
        let entries: usize = all.0.iter().map(|host| host.entries).sum();
        if self.hosts == KnownHosts::All && entries == everywhere {
            return Some((host.entries, everywhere));
        }
        Some((only_number_of_tasks(&self.tasks, host.count)?, everywhere))
    }

    fn size(&mut self, name: &str, text: &str) -> u64 {
        if text.is_empty() {
            return 0;
        }
        parse_size(text).unwrap_or_else(|_| {
            self.bad_size = Some(format!("{name}={text:.40}").into());
            0
        })
    }

    /// Reads the parts of `-L` that state memory. They come from the server's own breakdown of the
    /// request if there is one, and otherwise from what the user typed.
    fn numa_tasks(&mut self, attributes: &Attributes) -> Box<[Tasks]> {
        const FIELDS: [&str; 3] = ["lprocs", "memory", "swap"];
        let parsed = attributes
            .under("req_information.task_count.")
            .map(|(index, count)| {
                (
                    count,
                    FIELDS.map(|name| attributes.get(&format!("req_information.{name}.{index}"))),
                )
            });
        let typed = asked::typed_tasks(attributes).map(|request| {
            let field = |name: &str| {
                let value = |field| str::strip_prefix(field, name)?.strip_prefix('=');
                request.split(':').find_map(value).unwrap_or("")
            };
            (field("tasks"), FIELDS.map(field))
        });
        let mut read = |(count, [slots, memory, swap]): (&str, [&str; 3])| {
            // In `-L`, a size without a unit is in kilobytes.
            let mut size =
                |name, text: &str| match text.ends_with(|last: char| last.is_ascii_digit()) {
                    true => self.size(name, &format!("{text}kb")),
                    false => self.size(name, text),
                };
            let each = Share {
                mem: size("memory", memory),
                vmem: size("swap", swap),
            };
            let (count, slots_each) = (count.parse().ok()?, slots.parse().unwrap_or(1).max(1));
            (each != Share::default()).then_some(Tasks {
                count,
                slots_each,
                each,
            })
        };
        let parsed: Box<_> = parsed.filter_map(&mut read).collect();
        if parsed.is_empty() {
            typed.filter_map(read).collect()
        } else {
            parsed
        }
    }
}

/// The parts of `nodes=` and `procs=`. The list is empty if all tasks have the same number of
/// slots, because dividing by tasks is then the same as dividing by slots.
fn tasks_if_unequal(attributes: &Attributes) -> Box<[Tasks]> {
    let parts = asked::tasks_of_nodes_and_procs(attributes);
    if parts.windows(2).all(|pair| pair[0].1 == pair[1].1) {
        return Box::default();
    }
    let tasks = |(count, slots): (usize, usize)| Tasks {
        count,
        slots_each: slots.max(1),
        each: Share::default(),
    };
    parts.into_iter().map(tasks).collect()
}

/// Works out how many tasks a host has from its number of slots. Returns `None` unless exactly one
/// answer fits. For example, with `2:ppn=1+1:ppn=2`, a host with 2 slots could have one task or
/// two.
fn only_number_of_tasks(parts: &[Tasks], slots: usize) -> Option<usize> {
    /// This is more than any real host and request need, and few enough to be quick.
    const MOST_STEPS: usize = 1 << 20;
    let (mut reached, mut steps) = (BTreeSet::from([(0, 0)]), 0);
    for part in parts {
        for _ in 0..part.count.min(slots / part.slots_each) {
            let one_more = reached
                .iter()
                .map(|(taken, tasks)| (taken + part.slots_each, tasks + 1));
            let fitting: Vec<_> = one_more.filter(|&(taken, _)| taken <= slots).collect();
            steps += reached.len();
            if steps > MOST_STEPS {
                return None;
            }
            reached.extend(fitting);
        }
    }
    let mut numbers = reached.range((slots, 0)..).map(|&(_, tasks)| tasks);
    numbers.next().filter(|_| numbers.next().is_none())
}

#[cfg(test)]
mod tests;
