//! Tries again the one thing that the last start has failed at. No job is started for this, but a
//! retry can make the parent cpuset, and an empty cpuset that it removes again.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{sets::Slots, text::counted};
use cpusetctl_place as placement;
use cpusetctl_place::Request;

use super::{Health, UNREADABLE};
use crate::{
    MomHome,
    cgroup::{Controller, JobCgroup},
    gate::Gate,
    machine, ownership, parent, process_limit,
    store::Fault,
    sys::privilege,
};

/// The name of the trial cpuset in the jobs' parent. No job can have this id.
const PROBE: &str = "probe";

impl Health<'_> {
    /// Returns the fault in words if it is still there, and `None` if it is mended.
    pub(super) fn retry(&self, fault: &Fault) -> Option<String> {
        let words = match fault {
            Fault::Placement { slots, exclusive } => {
                return self.retry_placement(slots, *exclusive);
            }
            Fault::Offer => return self.retry_offer(),
            Fault::Name(name) => self.retry_name(name),
            Fault::Permission => self.retry_permission(),
            Fault::Clients(id) => self.retry_clients(id),
            Fault::SecondMom(home) => self.retry_second_mom(home),
            Fault::Kernel => self.retry_kernel(),
        };
        words.map(str::to_owned)
    }

    fn retry_name(&self, failed_name: &str) -> Option<&'static str> {
        let is_mended = self.node.host != failed_name || self.server_lists_this_node();
        (!is_mended).then_some("the server has another name for this node")
    }

    fn retry_permission(&self) -> Option<&'static str> {
        let node = self.node;
        let is_mended =
            !node.settings.publishes() || self.server().may_publish(&node.host).unwrap_or(false);
        (!is_mended).then_some("the server refuses to let this node publish layouts")
    }

    fn retry_clients(&self, id: &str) -> Option<&'static str> {
        let qstat_works = |id| self.server().ask_about_job(&id, &self.node.host).is_ok();
        let is_mended = self.server_lists_this_node() && id.parse().map_or(true, qstat_works);
        (!is_mended).then_some("the PBS clients or trqauthd do not work or get no answer")
    }

    fn retry_second_mom(&self, home: &Path) -> Option<&'static str> {
        let (node, mom) = (self.node, MomHome::at(home.to_owned()));
        let check = |all| ownership::check_no_owner_but(node, &mom, &all);
        let is_mended = node.all().and_then(check).is_ok();
        (!is_mended).then_some("another mom has jobs in the same state or parent cpuset")
    }

    fn retry_kernel(&self) -> Option<&'static str> {
        if !privilege::is_root() {
            return Some("a start has failed and only root can tell whether its fault is mended");
        }
        if self.node.holders().is_err() {
            return Some(UNREADABLE);
        }
        match self.node.lock(self.deadline) {
            Ok(gate) if gate.check_writable().is_ok() => {
                let is_mended = self.make_and_remove_trial_cgroups(&gate).is_ok();
                (!is_mended).then_some("the kernel refuses to make the cgroups of a job")
            }
            _ => Some("the lock in /run/cpusetctl is held or files can not be made there"),
        }
    }

    fn retry_placement(&self, slots: &Slots, exclusive: bool) -> Option<String> {
        let request = Request {
            slots: slots.clone(),
            exclusive,
            ..Request::default()
        };
        if self.prepare_and_try_placing(&request).unwrap_or(false) || self.is_past_np(slots) {
            None
        } else if self.node.mom.behaviour().grants_slots {
            // The text goes into the node's status, whose fields are separated by commas.
            Some(format!("a job found no CPUs for slots {slots}").replace(',', " "))
        } else {
            Some(format!(
                "a job found no room for {}",
                counted(slots.len(), "CPUs")
            ))
        }
    }

    fn server_lists_this_node(&self) -> bool {
        self.server().ask_about_node(&self.node.host).is_ok()
    }

    /// Whether an admin has lowered the node's `np`, so that the server won't grant these slots again.
    fn is_past_np(&self, slots: &Slots) -> bool {
        let listing = self.server().ask_about_node(&self.node.host).ok();
        let np = listing.and_then(|listing| listing.slot_count);
        np.is_some_and(|np| slots.last() >= Some(np as u32))
    }

    /// Whether a job with this request would find CPUs now.
    fn prepare_and_try_placing(&self, request: &Request) -> Result<bool> {
        let (node, mut machine) = (self.node, machine::this_machine()?);
        if privilege::is_root() {
            let available = parent::prepare(node, &node.lock(self.deadline)?, self.deadline)?;
            machine.restrict(&available.cpus, &available.mems);
        }
        let holders = node.holders()?;
        let map = node.slot_map(&machine, !holders.is_empty())?;
        Ok(placement::place(&machine, &map, node.mom.policy(), request, &holders).is_ok())
    }

    /// Makes the cgroups that a start would make, but moves no process into them.
    fn make_and_remove_trial_cgroups(&self, gate: &Gate) -> Result<()> {
        let (node, settings) = (self.node, self.node.settings);
        let available = parent::prepare(node, gate, self.deadline)?;
        let hierarchy = node.hierarchy()?;
        let parent = hierarchy.parent(&settings.cgroup_parent);
        anyhow::ensure!(
            parent.can_have_members_below()?,
            "the parent has processes of its own"
        );
        let cpuset = parent.child(PROBE);
        let made = cpuset.establish(&available);
        cpuset.remove().and(made)?;

        let mut needed = Vec::new();
        if settings.memory().need_the_controller() {
            needed.push(Controller::Memory);
        }
        if settings.hide_gpus {
            needed.push(Controller::Devices);
        }
        if process_limit::is_set_for_any_queue(settings) {
            hierarchy.enable_on_demand(Controller::Pids, &settings.cgroup_parent, self.deadline)?;
            needed.push(Controller::Pids);
        }
        JobCgroup::at(&hierarchy, &cpuset.name).try_controllers(&needed)
    }
}
