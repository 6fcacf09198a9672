//! Works out the settings that suit a node, each with its reason. Pure.
//!
//! A setting is switched on only if it works with the server as it is, and with the requests that
//! users make today. Any other that may suit is offered as a comment, with what it takes.

#[cfg(test)]
mod tests;

use cpusetctl_linux::{
    machine::{Machine, SlotKind, SlotMap},
    sets::Cpus,
    text::size,
};
use cpusetctl_pbs::{Flavor, ServerNode, access::Access};
use serde::Serialize;

use crate::doctor::hardware::{HARM_OF_THREADS, alternates_numa_nodes};

/// What is known about the node and its server.
pub struct Facts<'a> {
    pub machine: &'a Machine,
    pub flavor: Flavor,
    /// The server's entry for the node. `None` if the server couldn't be asked.
    pub listing: Option<&'a ServerNode>,
    /// What a Torque server lets this node's root do.
    pub access: Access,
    /// The command that makes this node's root an operator of a Torque server.
    pub operator_command: String,
    pub gpus: usize,
    pub swap: u64,
    /// The scheduler is known to preempt jobs by suspending them.
    pub suspends: bool,
    /// Why we can't limit jobs' memory here, if we can't.
    pub obstacle_to_limits: Option<String>,
    /// Why we can't hide GPUs here, if we can't.
    pub obstacle_to_hiding: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Suggestion {
    /// Lines of the settings file, such as `slots = "core"`. There are none for a mere remark.
    pub lines: Vec<String>,
    /// If false, the lines are printed as comments.
    pub is_on: bool,
    pub reason: String,
}

impl Suggestion {
    pub fn new(is_on: bool, lines: &[&str], reason: impl Into<String>) -> Self {
        Self {
            lines: lines.iter().map(|&line| line.to_owned()).collect(),
            is_on,
            reason: reason.into(),
        }
    }
}

pub fn suggest(facts: &Facts) -> Vec<Suggestion> {
    let parts = [
        facts.cpus(),
        facts.memory(),
        facts.gpus(),
        facts.accounting(),
    ];
    parts.into_iter().flatten().collect()
}

const CORE: &str = "slots = \"core\"";
const LOGICAL: &str = "slots = \"logical\"";
const REPORT_SIZE: &str = "node_resources = \"host\"";

impl Facts<'_> {
    fn is_torque(&self) -> bool {
        self.flavor == Flavor::Torque
    }

    fn np(&self) -> Option<usize> {
        self.listing?.np
    }

    fn cpus(&self) -> Vec<Suggestion> {
        let mut all = match self.machine.has_smt() {
            true => self.smt(),
            false => vec![self.numbering()],
        };
        let for_system = self.machine.system_cpus();
        if !for_system.is_empty() {
            let reason = format!(
                "CPUs {for_system} are meant for the system, and have hardly any memory. This keeps jobs off them."
            );
            let line = format!("reserved = \"{for_system}\"");
            let fits = self.np() <= Some(self.machine.threads.len() - for_system.len());
            all.push(self.moving_jobs(fits, &[&line], reason));
        }
        if self.is_torque() && self.machine.domains.len() > 1 {
            let reason = format!(
                "This node has {} NUMA nodes. By default a job gets the very CPUs of its exec_host. With this, it gets as many on the fewest NUMA nodes, and qstat -f shows which.",
                self.machine.domains.len()
            );
            all.push(self.moving_jobs(false, &["mode = \"align\""], reason));
        }
        all
    }

    /// The server's count decides what a slot is, because users' requests are written for that count.
    fn smt(&self) -> Vec<Suggestion> {
        let (cores, threads) = (self.machine.cores().count(), self.machine.threads.len());
        let count = if self.is_torque() { "np" } else { "ncpus" };
        let hardware = format!("This node has SMT: {cores} cores with {threads} threads.");
        let Some(np) = self.np().filter(|&np| np > cores) else {
            let reason = format!(
                "{hardware} With this, each CPU that a job asks for is a whole core, and no two jobs share one. It suits {count}={cores}."
            );
            return vec![self.moving_jobs(true, &[CORE], reason)];
        };
        let keep = format!(
            "{hardware} The server has {count}={np}, so each CPU that a job asks for is a thread. This gives a job threads of the same cores. Still, {HARM_OF_THREADS}."
        );
        let (lines, how): (&[&str], _) = match self.flavor {
            Flavor::Torque => (&[CORE], "setup lowers np if the node is idle"),
            Flavor::OpenPbs => (
                &[CORE, REPORT_SIZE],
                "the node lowers its ncpus within two minutes, or at once if you send pbs_mom a SIGHUP. Until then it can refuse jobs, which are requeued",
            ),
        };
        let change = format!(
            "For whole cores, take this and delete the slots line above. A job can then ask for at most {cores} CPUs here, and {how}."
        );
        vec![
            self.moving_jobs(true, &[LOGICAL], keep),
            self.moving_jobs(false, lines, change),
        ]
    }

    fn numbering(&self) -> Suggestion {
        let map = SlotMap::new(self.machine, SlotKind::Os, &Cpus::default());
        let has_gaps = map.units.len() > self.machine.threads.len() + self.machine.offline.len();
        let flaw = match () {
            _ if !self.is_torque() => None,
            _ if has_gaps => Some("with gaps"),
            _ => alternates_numa_nodes(self.machine, &map).then_some("across NUMA nodes"),
        };
        match flaw {
            Some(flaw) => {
                let reason = format!(
                    "The kernel numbers this node's CPUs {flaw}. With this, neighbouring slots are neighbouring CPUs."
                );
                self.moving_jobs(true, &[LOGICAL], reason)
            }
            None => {
                let cpus = self.machine.threads.len();
                let reason = format!(
                    "This node has {cpus} CPUs and no SMT. The default for slots suits it."
                );
                Suggestion::new(false, &[], reason)
            }
        }
    }

    /// A setting under which a job's CPUs can differ from its `exec_host`. On Torque that needs the
    /// permission to publish the layout, without which no job would start.
    fn moving_jobs(&self, is_advised: bool, lines: &[&str], reason: String) -> Suggestion {
        let (may_publish, needs) = match (self.flavor, self.access) {
            (Flavor::OpenPbs, _) => (true, String::new()),
            (_, Access::Operator) => (
                true,
                " Root on each node has to be a server operator, who may alter any job. It is one here.".to_owned(),
            ),
            _ => (
                false,
                format!(" Root here then has to be a server operator, who may alter any job. First run on the server: {}", self.operator_command),
            ),
        };
        Suggestion::new(is_advised && may_publish, lines, reason + &needs)
    }

    fn memory(&self) -> Vec<Suggestion> {
        const LIMIT: &str = "limit_memory = true";
        if let Some(obstacle) = &self.obstacle_to_limits {
            let reason = format!("cpusetctl can't limit memory here: {obstacle}.");
            return vec![Suggestion::new(false, &[LIMIT], reason)];
        }
        let mut limit = "A job gets the memory that it asks for. One that takes more is killed and told what to ask for, so it can't harm the others.".to_owned();
        if self.is_torque() {
            limit += " setup switches the mom's own limits off.";
        }
        let swap = match (self.swap, self.suspends) {
            (0, _) => Suggestion::new(
                false,
                &[],
                "This node has no swap, so allow_swap would do nothing.",
            ),
            (bytes, suspends) => {
                let when = match suspends {
                    true => "Your scheduler suspends jobs, and with this",
                    false => {
                        "A limited job doesn't use it. Take this if your scheduler suspends jobs, so that"
                    }
                };
                let reason = format!(
                    "This node has {} of swap. {when} a suspended job can be paged out.",
                    size(bytes)
                );
                Suggestion::new(suspends, &["allow_swap = true"], reason)
            }
        };
        let total = self.machine.ordinary_memory();
        let reserve = (total / 32).clamp(64 << 20, 8 << 30).next_power_of_two();
        vec![
            Suggestion::new(true, &[LIMIT], limit),
            Suggestion::new(
                false,
                &["default_memory = \"share\""],
                "A job that asks for no memory has no limit. With this, it gets its CPUs' share of the node.",
            ),
            Suggestion::new(
                false,
                &[&format!("reserved_memory = \"{}\"", size(reserve))],
                format!(
                    "This keeps some of the node's {} for the system. A job that asks for more than the rest is refused.",
                    size(total)
                ),
            ),
            swap,
            Suggestion::new(
                false,
                &["max_processes = 16384"],
                "This stops a fork bomb. Each thread counts as a process.",
            ),
        ]
    }

    fn gpus(&self) -> Vec<Suggestion> {
        const HIDE: &str = "hide_gpus = true";
        const SAMPLE: &str = "gpu_usage = true";
        if self.gpus == 0 {
            return vec![Suggestion::new(
                false,
                &[],
                "No GPU with a driver was found.",
            )];
        }
        let effect = format!(
            "GPUs on this node: {}. With this, a job can open only the GPUs that it asked for, and what they do is recorded.",
            self.gpus
        );
        let listed = self.listing.map_or(self.gpus, |listing| listing.gpus);
        let lines = [HIDE, SAMPLE, REPORT_SIZE];
        vec![match &self.obstacle_to_hiding {
            Some(obstacle) => {
                Suggestion::new(false, &lines[..2], format!("{effect} But {obstacle}."))
            }
            None if listed == 0 => {
                let (lines, who) = match self.flavor {
                    Flavor::Torque => {
                        (&lines[..2], "setup tells the server, or prints the command")
                    }
                    Flavor::OpenPbs => (&lines[..], "The node tells the server"),
                };
                let reason = format!(
                    "{effect} The server counts none here, so today's jobs use them without asking. Take this once users know that they have to ask. {who}."
                );
                Suggestion::new(false, lines, reason)
            }
            None if self.is_torque() && self.access == Access::Neither => {
                let reason = format!(
                    "{effect} For a job that starts on another host, this node has to be allowed to read the job. First run on the server: {}",
                    self.operator_command
                );
                Suggestion::new(false, &lines[..2], reason)
            }
            None => Suggestion::new(true, &lines[..2], effect),
        }]
    }

    fn accounting(&self) -> Vec<Suggestion> {
        let mut all = vec![Suggestion::new(
            true,
            &["history = true"],
            "The node records what each job used and how it ended, for cpusetctl history.",
        )];
        if !self.is_torque() {
            all.push(Suggestion::new(
                self.obstacle_to_limits.is_none(),
                &["accounting = true"],
                "The CPU time and memory in qstat and the accounting log are the kernel's counts, and not the mom's samples.",
            ));
        }
        all.push(Suggestion::new(
            false,
            &["job_summary = true"],
            "With this, each job's output ends with what it asked for, got and used.",
        ));
        all
    }
}
