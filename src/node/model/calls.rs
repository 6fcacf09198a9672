//! The calls that a mom or an admin makes of the real `Node`.
//!
//! Each call reads the node in its first step, as soon as its event has happened. Only an epilogue
//! can be late even for that.

use std::sync::OnceLock;

use anyhow::Result;
use cpusetctl_linux::sets::Gpus;
use cpusetctl_place::{Policy, Request};
use cpusetctl_settings::Settings;
use temp_dir::TempDir;

use super::{
    baton,
    server::{ALL_GPUS, Job, ModelMom},
};
use crate::{
    Basis, Grant, GrantedGpus, Mom, MomBehaviour, Node, Share,
    cgroup::Hierarchy,
    machine::gpu::{Gpu, Inventory},
    reap,
    start::{JobRequest, Move, NO_PUBLISHING, Origin},
    stop::{self, Cleanup, EndNotice, Stop},
    store::{Cache, Record, Store},
    sys::Deadline,
    testing::{HOST, UID, id, set},
};

/// Without a history and a reserve of memory, no call needs a child process.
const SETTINGS: &str = "limit_memory = true\nhide_gpus = true\nhistory = false\n\
                        start_timeout = 20\nkill_timeout = 3\norphan_grace = 60";

/// All that the calls share, besides the fake kernel.
pub struct Host {
    pub mom: ModelMom,
    store: Store,
    cgroups: Hierarchy,
    settings: Settings,
    _directory: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Prologue,
    Epilogue,
    Suspend,
    Resume,
    /// The node's side of `reconcile --move`.
    Repair,
    Create,
    Destroy,
    Sweep,
}

/// One call, with the job as the server had it when the call was made.
#[derive(Clone, Debug)]
pub struct Call {
    pub kind: Kind,
    pub number: u32,
    pub job: Job,
    /// When the call was made, in nanoseconds since boot.
    pub made: u64,
}

impl Host {
    pub fn new(behaviour: MomBehaviour, policy: Policy) -> Self {
        let (directory, settings) = (TempDir::new().unwrap(), Settings::parse(SETTINGS).unwrap());
        let store = Store::at(directory.child("run").to_str().unwrap());
        // Otherwise the first start would fork, to set the permissions of the history.
        store.remember(Cache::Privacy, &settings.show_other_users);
        Self {
            mom: ModelMom::new(directory.child("mom"), behaviour, policy),
            cgroups: Hierarchy::make(&directory.child("cgroup"), &settings.cgroup_parent),
            store,
            settings,
            _directory: directory,
        }
    }

    pub fn node(&self) -> Node<'_> {
        Node {
            store: self.store.clone(),
            cgroups: Some(self.cgroups.clone()),
            mom: &self.mom,
            settings: &self.settings,
            host: HOST.to_owned(),
            inventory: OnceLock::from(two_gpus_on_each_numa_node()),
        }
    }
}

fn two_gpus_on_each_numa_node() -> Inventory {
    let gpu = |number| Gpu {
        node: Some(number / 2),
        devices: vec![(195, number)],
        ..Gpu::default()
    };
    let numbers: Gpus = set(ALL_GPUS);
    Inventory {
        gpus: numbers.iter().map(|number| (number, gpu(number))).collect(),
        ..Inventory::default()
    }
}

impl Call {
    /// Returns false if the call has found that its run is gone, and has left the job alone.
    pub fn run(&self, host: &Host) -> Result<bool> {
        let (node, mom, id) = (host.node(), &host.mom, id(self.number));
        let deadline = Deadline::from_now(node.settings.start_timeout);
        let request = self.request(mom);
        let publish = |record: &Record| self.publish(mom, record);
        let relocate =
            |cause| node.relocate(&request, node.get(&id)?.run, cause, &publish, deadline);
        match self.kind {
            Kind::Prologue => {
                if mom.behaviour().grants_slots {
                    stop::withdraw_earlier_ticket(&node, &id)?;
                }
                let leader = self.job.process;
                let record = node.start(&request, Origin::Mom { leader }, &publish, deadline)?;
                Ok(record.is_some())
            }
            Kind::Epilogue => {
                baton::hand_on();
                let job = node.get(&id)?;
                if stop::must_spare(self.end_notice(mom), &job) {
                    return Ok(false);
                }
                let deadline = Deadline::from_now(node.settings.start_timeout);
                Stop::new(&node).end(&job, Cleanup::KeepMomsCgroup, deadline)?;
                Ok(true)
            }
            Kind::Suspend => {
                let changed = node.change(&node.get(&id)?, deadline, |locked| {
                    locked.amend_record(|record| record.state = record.state.suspended())
                })?;
                Ok(changed.is_some())
            }
            Kind::Resume => Ok(relocate(Move::ResumeOrResize)?.is_some()),
            Kind::Repair => {
                let awaiting_move = Vec::new();
                Ok(relocate(Move::Repair { awaiting_move })?.is_some())
            }
            Kind::Create => Ok(node.create(&request, NO_PUBLISHING, deadline)?.is_some()),
            Kind::Destroy => {
                Stop::new(&node).end(&node.get(&id)?, Cleanup::Everything, deadline)?;
                Ok(true)
            }
            Kind::Sweep => {
                reap::sweep(&node, &mom.home().job_files().unwrap(), deadline)?;
                Ok(true)
            }
        }
    }

    fn request(&self, mom: &ModelMom) -> JobRequest {
        let job = &self.job;
        let (slots, basis, gpus) = if mom.behaviour().grants_slots || self.kind == Kind::Create {
            let gpus = GrantedGpus::These(job.gpus.clone());
            (job.slots.clone(), Basis::Slots, gpus)
        } else {
            let slots = (0..job.slots.len() as u32).collect();
            let basis = Basis::Count { run_count: job.run };
            (slots, basis, GrantedGpus::Count(job.gpus.len()))
        };
        let grant = Grant {
            request: Request {
                slots,
                memory: job.memory,
                ..Request::default()
            },
            policy: mom.policy(),
            basis,
            share: Ok(Share {
                mem: job.memory,
                vmem: 0,
            }),
            gpus,
            holds_no_cpus: false,
        };
        JobRequest {
            id: id(self.number),
            user: "user".into(),
            uid: UID,
            host: HOST.into(),
            grant,
            description: Default::default(),
        }
    }

    /// The moms' crate publishes in the product, and sees to it that a layout never goes to a later run.
    fn publish(&self, mom: &ModelMom, record: &Record) -> Result<()> {
        if !record.placement.published {
            return Ok(());
        }
        mom.ask(|server| {
            let job = server.job(self.number);
            if job.run == self.job.run {
                job.published = Some(record.placement.layout.cpus.clone());
            }
        })
    }

    /// Torque tells a run by its session and by the time. OpenPBS counts the runs.
    fn end_notice(&self, mom: &ModelMom) -> EndNotice {
        if mom.behaviour().grants_slots {
            EndNotice {
                session: self.job.process.map(|process| process.pid),
                sent: Some(crate::sys::process::tick_of(self.made)),
                run_count: None,
            }
        } else {
            EndNotice {
                run_count: Some(self.job.run),
                ..EndNotice::default()
            }
        }
    }
}
