//! Makes the server's entry for this node fit the settings: no more slots than the node has for
//! jobs, and with `hide_gpus` as many GPUs as it has. Only an operator may change that entry, so
//! on any other node the commands are left to the admin.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_linux::{machine, sys::files, text};
use cpusetctl_moms::PbsNode;
use cpusetctl_pbs::access::{self, Access};

use crate::doctor::hardware;

/// A file in the mom's home, with the command that gives the node its `np` from before `setup`.
const FORMER_NP: &str = "cpusetctl-former-np";

#[derive(Default)]
pub struct Plan {
    /// The commands for `qmgr -c`.
    pub commands: Vec<String>,
    /// The command that undoes a change of `np`.
    undo: Option<String>,
    /// What the settings need, and this node can't do.
    pub notes: Vec<String>,
}

/// A server that can't be asked gives only a note, since the mom can be wired without the server.
pub fn wire(node: &PbsNode) -> Plan {
    compare(node).unwrap_or_else(|error| Plan {
        notes: vec![format!(
            "The server's entry for this node was not checked: {}. Run cpusetctl doctor.",
            text::cause(&error)
        )],
        ..Plan::default()
    })
}

fn compare(node: &PbsNode) -> Result<Plan> {
    let server = node.mom.server(node.settings.start_deadline());
    let (here, machine) = (server.node(&node.host)?, machine::this_machine()?);
    let map = node.slot_map(&machine, false)?;
    let (slots, host) = (map.usable_units(&machine).count(), &here.name);
    // A CPU that is offline for now is no reason to change the server.
    let excess_np = here.np.filter(|&np| np > map.units.len());
    let gpus = match node.settings.may_hide_gpus() {
        true => node.gpus()?.count_with_driver(),
        false => 0,
    };

    let mut plan = Plan::default();
    if excess_np.is_none() && gpus <= here.gpus && !node.settings.publishes() {
        return Ok(plan);
    }
    let attributes = server.attributes()?;
    let is_operator = Access::of(&attributes, host)? == Access::Operator;
    if node.settings.publishes() && !is_operator {
        plan.notes.push(format!(
            "This node can start no job until it may publish layouts. Run this on the server, and the same for every node that can share a job with this one: {}",
            access::operator_command(host)
        ));
    } else if node.settings.publishes() {
        let mut others = server.nodes()?;
        others
            .retain(|other| other.name != *host && !access::is_operator(&attributes, &other.name));
        plan.notes.extend(others.first().map(|first| {
            format!(
                "Nodes whose root is no server operator: {}. A job across such a node and this one can fail to start. Run on the server, for each of them: {}",
                others.len(),
                access::operator_command(&first.name)
            )
        }));
    }
    if let Some(np) = excess_np {
        // Torque never frees the slots of a job that started under a higher `np`.
        let is_idle = here.jobs.is_empty() && node.mom.jobs_needing_tickets()?.is_empty();
        if is_operator && is_idle && slots == map.units.len() && slots > 0 {
            plan.commands.push(format!("set node {host} np={slots}"));
            plan.undo = Some(format!("set node {host} np={np}"));
        } else if let Err(error) = hardware::np(&here, &machine, &map, node.settings.mode) {
            let fault = text::message(&error).replace("\n  ", "; ");
            plan.notes
                .push(format!("Some jobs will be refused: {fault}"));
        }
    }
    if gpus > here.gpus {
        let command = format!("set node {host} gpus={gpus}");
        match is_operator {
            true => plan.commands.push(command),
            false => plan.notes.push(format!(
                "Jobs can use only the GPUs that the server counts. Run on the server: qmgr -c '{command}'"
            )),
        }
    }
    Ok(plan)
}

/// Plans the return to the `np` from before `setup`. The number of GPUs stays, since it is true and
/// Torque refuses `gpus=0`.
pub fn unwire(node: &PbsNode) -> Result<Plan> {
    Ok(Plan {
        commands: files::read(&former_np(node))?.into_iter().collect(),
        ..Plan::default()
    })
}

impl Plan {
    pub fn apply(&self, node: &PbsNode) -> Result<()> {
        // This is written first, so that `--undo` knows it even if this call is killed.
        if let Some(command) = self.undo.as_ref().filter(|_| !former_np(node).exists()) {
            files::replace(&former_np(node), command.as_bytes())?;
        }
        let server = node.mom.server(node.settings.start_deadline());
        let run = |command: &String| server.qmgr(command, None).map(drop);
        self.commands.iter().try_for_each(run)
    }

    /// Applies the plan of `unwire`. A server that refuses must not keep the package from being
    /// removed, so the command then becomes a note.
    pub fn apply_undo(&mut self, node: &PbsNode) -> Result<()> {
        if self.apply(node).is_err() {
            let note = |command| {
                format!("To give this node its former np, run on the server: qmgr -c '{command}'")
            };
            self.notes.extend(self.commands.drain(..).map(note));
        }
        files::remove(&former_np(node))
    }
}

fn former_np(node: &PbsNode) -> PathBuf {
    node.mom.home().path.join(FORMER_NP)
}
