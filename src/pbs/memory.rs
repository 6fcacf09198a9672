//! The memory that a job has asked for, in any of Torque's spellings.

use super::{Attributes, ExecHost, Host, asked, parse_size};

/// In bytes; 0 where the job states nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    whole_job: u64,
    each_slot: u64,
    tasks: Box<[Tasks]>,
}

/// One `-L tasks=…`.
#[derive(Clone, Debug, PartialEq)]
struct Tasks {
    count: usize,
    slots_each: usize,
    bytes_each: u64,
}

impl Memory {
    pub fn wants(attribute: &str) -> bool {
        matches!(
            attribute.strip_prefix("Resource_List."),
            Some("mem" | "pmem" | "vmem" | "pvmem")
        ) || attribute.starts_with("req_information.memory.")
            || attribute.starts_with("req_information.swap.")
    }

    /// Virtual sizes include the resident ones, and so count only without them.
    pub fn of(attributes: &Attributes) -> Self {
        let stated = |names: [&str; 2]| {
            Some(names.map(|name| size(attributes.get(name)))).filter(|sizes| *sizes != [0, 0])
        };
        let resident = stated(["Resource_List.mem", "Resource_List.pmem"]);
        match resident.or_else(|| stated(["Resource_List.vmem", "Resource_List.pvmem"])) {
            Some([whole_job, each_slot]) => Self {
                whole_job,
                each_slot,
                tasks: Box::default(),
            },
            None => Self {
                tasks: tasks(attributes),
                ..Self::default()
            },
        }
    }

    /// For a job whose `exec_host` is known only in part: leaves of `mem` what falls to `known` of
    /// its `total` slots.
    pub fn narrow(&mut self, known: usize, total: usize) {
        self.whole_job = self.share(known, total.max(known));
    }

    fn share(&self, here: usize, everywhere: usize) -> u64 {
        (u128::from(self.whole_job) * here as u128 / everywhere.max(1) as u128) as u64
    }

    /// The most that the job can claim on that host. Torque's cgroups share `mem` out by tasks,
    /// which are the entries of `exec_host`, and its cpusets by slots.
    pub fn on(&self, host: &Host, all: &ExecHost) -> u64 {
        let by_tasks = self.share(host.entries, all.0.iter().map(|host| host.entries).sum());
        let most_here =
            |tasks: &Tasks| tasks.count.min(host.count.div_ceil(tasks.slots_each)) as u64;
        let of_tasks = self
            .tasks
            .iter()
            .map(|tasks| tasks.bytes_each.saturating_mul(most_here(tasks)));
        (self.share(host.count, all.total_slots()).max(by_tasks))
            .max(self.each_slot.saturating_mul(host.count as u64))
            .max(of_tasks.fold(0, u64::saturating_add))
    }
}

fn size(text: &str) -> u64 {
    if text.is_empty() {
        0
    } else {
        parse_size(text).unwrap_or(0)
    }
}

/// As a server with cgroups has taken `-L` apart, or else as it was typed.
fn tasks(attributes: &Attributes) -> Box<[Tasks]> {
    let part = |count: &str, [slots, memory, swap]: [&str; 3]| {
        let bytes_each = [memory, swap]
            .map(size)
            .into_iter()
            .find(|&bytes| bytes > 0)?;
        Some(Tasks {
            count: count.parse().ok()?,
            slots_each: slots.parse().unwrap_or(1).max(1),
            bytes_each,
        })
    };
    let parsed = attributes
        .under("req_information.task_count.")
        .filter_map(|(index, count)| {
            part(
                count,
                ["lprocs", "memory", "swap"]
                    .map(|name| attributes.get(&format!("req_information.{name}.{index}"))),
            )
        });
    let typed = asked::typed_tasks(attributes).filter_map(|request| {
        let field = |name| {
            request
                .split(':')
                .find_map(|field| field.strip_prefix(name))
                .unwrap_or("")
        };
        part(field("tasks="), ["lprocs=", "memory=", "swap="].map(field))
    });
    Some(parsed.collect::<Box<_>>())
        .filter(|parts| !parts.is_empty())
        .unwrap_or_else(|| typed.collect())
}

#[cfg(test)]
mod tests {
    use crate::pbs::test_job;

    #[test]
    fn every_way_of_stating_memory_counts() {
        for (exec_host, request, gigabytes) in [
            (
                "a/0+b/0-2",
                "Resource_List.mem=8gb Resource_List.pmem=1gb",
                &[4, 6][..],
            ),
            ("a/0-2", "Resource_List.pmem=1gb", &[3]),
            ("a/0+a/1+b/0-3", "Resource_List.mem=6gb", &[4, 4]),
            ("a/0+b/0", "Resource_List.vmem=8gb", &[4, 4]),
            ("a/0-1", "Resource_List.pvmem=2gb", &[4]),
            ("a/0", "Resource_List.mem=1gb Resource_List.vmem=8gb", &[1]),
            (
                "a/0-3+b/0-1",
                "req_information.task_count.0=3 req_information.lprocs.0=2 req_information.memory.0=1048576kb",
                &[2, 1],
            ),
            (
                "a/0-1",
                "req_information.task_count.0=2 req_information.swap.0=3gb",
                &[6],
            ),
            (
                "a/0-3",
                "submit_args=-Ltasks=2:lprocs=2:memory=2gb:swap=9gb",
                &[4],
            ),
            ("a/0", "Resource_List.walltime=1", &[0]),
        ] {
            let pairs = request.split(' ').filter_map(|pair| pair.split_once('='));
            let pairs: Vec<_> = pairs
                .filter(|(name, _)| crate::pbs::Job::wants(name))
                .collect();
            let job = test_job(&[&[("exec_host", exec_host)], &pairs[..]].concat());
            let found: Vec<_> = job
                .exec_host
                .0
                .iter()
                .map(|host| job.memory_on(host) >> 30)
                .collect();
            assert_eq!(found, gigabytes, "{request}");
        }
    }
}
