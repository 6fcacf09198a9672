//! `doctor`: checks a node, and says how to mend each fault. `Doctor::examine` lists the checks in
//! the order in which they are printed.

mod gpus;
pub mod hardware;
mod history;
mod leftovers;
mod memory;
mod openpbs;
mod permission;
mod process_limit;
pub mod reserved;
pub mod running_jobs;
mod ssh;
mod systemd;
mod torque;
mod verdict;

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use cpusetctl_moms::{PbsNode, programs::quoted};

pub use self::verdict::{Check, Status, Verdict, advice, fault, fine, skipped, unlisted};
use cpusetctl_linux::{
    machine,
    sys::{Deadline, privilege},
    text,
};
use cpusetctl_node::health::Health;
use cpusetctl_pbs::{Flavor, ServerNode};
use cpusetctl_place::Mode;
use cpusetctl_settings as settings;
use cpusetctl_settings::{File, review};

use crate::{reconcile::inspect, setup};

pub struct Doctor<'a> {
    pub node: &'a PbsNode<'a>,
    /// Which PBS the node's mom belongs to.
    pub flavor: Flavor,
    /// Another usual home that also has a mom's files, and so could be mistaken for this mom's
    /// home.
    pub other_home: Option<&'a Path>,
    pub deadline: Deadline,
}

impl Doctor<'_> {
    /// Runs all checks. `loaded` is the result of reading the settings. If that failed, the node
    /// has only the file's valid lines, and most checks are skipped.
    pub fn examine(&self, loaded: Result<()>) -> Vec<Check> {
        let has_settings = loaded.is_ok();
        let mut checks = vec![
            Check::of("settings", loaded.and_then(|()| self.settings_file())),
            Check::of("hierarchy", self.hierarchy()),
        ];
        if !has_settings {
            checks.push(Check::of("the rest", skipped("it depends on the settings")));
            return checks;
        }
        checks.push(Check::of("home", self.home()));
        checks.push(Check::of("parent cpuset", self.parent_cpuset()));
        checks.extend(memory::checks(self));
        checks.extend(leftovers::checks(self));
        checks.extend(process_limit::check(self));
        checks.extend(match self.flavor {
            Flavor::Torque => torque::checks(self.node),
            Flavor::OpenPbs => openpbs::checks(self.node, self.deadline),
        });
        checks.push(Check::of("systemd unit", systemd::unit(self)));
        checks.push(Check::of("ssh", ssh::check()));
        checks.push(Check::of("history", history::check(self)));

        let (listing, named) = match self.listing() {
            Ok(listing) => (
                Some(listing.clone()),
                fine(format!("the server knows this node as {}", listing.name)),
            ),
            Err(error) => (None, Err(error)),
        };
        checks.push(Check::of("node name", named));
        let unreadable = |error| {
            vec![Check::of(
                self.name_of_count(),
                fault(text::cause(&error), "see that /sys is mounted"),
            )]
        };
        checks.extend(self.hardware(listing.as_ref()).unwrap_or_else(unreadable));
        if let Some((here, listed)) = listing.as_ref().and_then(|here| Some((here, here.memory?))) {
            checks.push(Check::of("mem", memory::on_server(self, here, listed)));
        }
        checks.extend(gpus::checks(self, listing.as_ref()));
        if self.flavor == Flavor::Torque {
            let verdict = listing.as_ref().map_or_else(unlisted, |here| {
                permission::check(self.node, here, self.deadline)
            });
            checks.push(Check::of("permission", verdict));
        }
        checks.push(Check::of("running jobs", running_jobs::check(self)));
        // `health` is checked only if all else passes, because it would repeat the other checks'
        // faults in fewer words.
        if checks
            .iter()
            .all(|check| check.verdict.status != Status::Fault)
        {
            checks.push(Check::of("health", self.health()));
        }
        checks
    }

    fn settings_file(&self) -> Result<Verdict> {
        let settings = self.node.settings;
        if settings.path.exists() {
            privilege::check_only_root_can_change(&settings.path)?;
            if settings.path.metadata()?.mode() & 0o004 == 0 {
                return advice(
                    "users can't read them, so show fails for users",
                    format!("chmod a+r {}", quoted(&settings.path)),
                );
            }
        }
        let text = settings::read(&settings.path)?;
        if let Some(line) = review::misread_lines(&File::parse(&text)).first() {
            return advice(line.place_and_cause(), &line.cure);
        }
        // If the topology can't be read, the check of the CPUs' number reports that.
        let remarks = machine::this_machine().map(|machine| reserved::remarks(settings, &machine));
        if let Some(verdict) = remarks.unwrap_or_default().into_iter().next() {
            return Ok(verdict);
        }
        if self.flavor == Flavor::Torque && settings.reports_size() {
            return advice("node_resources has no effect under Torque", "remove it");
        }
        if !self.node.mom.behaviour().grants_slots && settings.mode != Mode::Observe {
            return fine("OpenPBS always aligns and publishes");
        }
        let publishing = if settings.publishes() { "on" } else { "off" };
        fine(
            format!(
                "mode {:?}, slots {:?}, publishing {publishing}",
                settings.mode, settings.slots
            )
            .to_lowercase(),
        )
    }

    /// The verdict of a passing check whose `detail` says what the settings do to a job. In observe
    /// mode the settings do nothing, and the verdict says so.
    fn in_force(&self, detail: impl std::fmt::Display) -> Result<Verdict> {
        match self.node.settings.mode {
            Mode::Observe => fine(format!("off while the mode is observe; otherwise {detail}")),
            _ => fine(detail),
        }
    }

    fn hierarchy(&self) -> Result<Verdict> {
        match self.node.hierarchy() {
            Err(error) if self.node.settings.mode == Mode::Observe => {
                advice(text::cause(&error), text::cure(&error).unwrap_or_default())
            }
            found => fine(found?),
        }
    }

    fn home(&self) -> Result<Verdict> {
        let home = self.node.mom.home().path.display();
        match self
            .other_home
            .filter(|_| self.node.settings.pbs_home.is_none())
        {
            Some(other) => advice(
                format!(
                    "{} has a mom's files too, and commands go by {home}",
                    other.display()
                ),
                "remove the one that is out of use, or set pbs_home",
            ),
            None => fine(home),
        }
    }

    fn parent_cpuset(&self) -> Result<Verdict> {
        setup::parent::check_against_reserved(self.node, self.deadline)?;
        match self.node.withheld_cpus()? {
            cpus if cpus.is_empty() => fine("it has every CPU that isn't reserved"),
            cpus => advice(
                format!("it lacks CPUs {cpus}, which no job gets"),
                format!("add {cpus} to reserved"),
            ),
        }
    }

    /// Asks the server for its description of this node, and checks that the jobs here were started
    /// under the same node name.
    fn listing(&self) -> Result<ServerNode> {
        let listing = self.node.mom.server(self.deadline).node(&self.node.host)?;
        inspect::check_name(&listing.name, &self.node.all()?)?;
        Ok(listing)
    }

    fn hardware(&self, listing: Option<&ServerNode>) -> Result<Vec<Check>> {
        let (machine, mode) = (machine::this_machine()?, self.node.mom.policy().mode);
        let map = self.node.slot_map_as_listed(&machine, listing)?;
        let np = listing.map_or_else(unlisted, |listing| {
            hardware::np(listing, &machine, &map, mode)
        });
        let mut checks = vec![Check::of(self.name_of_count(), np)];
        // Only Torque numbers its slots.
        if self.flavor == Flavor::Torque {
            checks.push(Check::of(
                "slots",
                hardware::numbering(&machine, &map, mode),
            ));
        }
        let smt = hardware::smt(&machine, &map, self.node.settings.states_slots);
        checks.extend(smt.map(|verdict| Check::of("SMT", verdict)));
        let threads = reserved::threads_without_cores(self.node.settings, &machine, map.kind);
        checks.extend(threads.map(|advice| Check::of("threads", advice)));
        Ok(checks)
    }

    /// The server's word for a node's number of CPUs.
    fn name_of_count(&self) -> &'static str {
        match self.flavor {
            Flavor::Torque => "np",
            Flavor::OpenPbs => "ncpus",
        }
    }

    fn health(&self) -> Result<Verdict> {
        match Health::within(self.deadline.left(), self.node).repair_and_find_fault() {
            Some(cause) => fault(
                cause,
                "see the checks above, and the failed start in journalctl -t cpusetctl",
            ),
            None => fine("no start has failed for a fault that is still there"),
        }
    }
}
