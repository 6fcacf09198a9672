//! The model's server and mom. They tell the truth, or nothing.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Result, ensure};
use cpusetctl_linux::sets::{Cpus, Gpus, Slots};
use cpusetctl_place::Policy;

use super::baton;
use crate::{
    Answer, JobId, JobOnServer, JobState, Mom, MomBehaviour, MomHome, NodeListing, Part,
    ServerView, Whereabouts,
    cgroup::Controller,
    memory::kills::Killed,
    sys::{Deadline, process::Identity},
    testing::{id, set},
};

pub const ALL_SLOTS: &str = "0-7";
pub const ALL_GPUS: &str = "0-3";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Queued,
    /// The mom waits for the prologue.
    Starting,
    Running,
    Suspended,
    /// The mom waits for the hook that comes before a resume.
    Resuming,
    Finished,
    /// An admin has made the job with `create`, so the server doesn't know it.
    MadeByHand,
}

/// The latest run of a job.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub state: State,
    /// How many runs the job has had, including this run.
    pub run: u32,
    /// A server that grants counts tells the node only how many slots and GPUs these are.
    pub slots: Slots,
    pub gpus: Gpus,
    /// The memory that the job has asked for, in bytes; 0 if it has stated none.
    pub memory: u64,
    pub published: Option<Cpus>,
    /// The job's only process on this node.
    pub process: Option<Identity>,
    /// The job may be on other CPUs than the server shows, until a move succeeds.
    pub awaits_move: bool,
}

#[derive(Default)]
pub struct Server {
    pub jobs: BTreeMap<u32, Job>,
    pub is_silent: bool,
    /// The server won't let this node's `qstat` see its jobs.
    pub refuses: bool,
}

impl State {
    pub fn is_with_the_mom(self) -> bool {
        self.holds_slots() || self == Self::Suspended
    }

    fn holds_slots(self) -> bool {
        matches!(self, Self::Starting | Self::Running | Self::Resuming)
    }
}

impl Server {
    pub fn job(&mut self, number: u32) -> &mut Job {
        self.jobs.entry(number).or_default()
    }

    pub fn free_slots(&self) -> Slots {
        let holders = self.jobs.values().filter(|job| job.state.holds_slots());
        set(ALL_SLOTS).without(&Slots::union_of(holders.map(|job| &job.slots)))
    }

    /// A suspended job keeps its GPUs.
    pub fn free_gpus(&self) -> Gpus {
        let holders = self.jobs.values().filter(|job| job.state.is_with_the_mom());
        set(ALL_GPUS).without(&Gpus::union_of(holders.map(|job| &job.gpus)))
    }

    fn qstat(&self, job: &Job) -> Answer<JobOnServer> {
        let state = match job.state {
            State::MadeByHand => return Answer::Unknown,
            // Some servers forget a finished job at once.
            State::Finished if job.run.is_multiple_of(2) => return Answer::Unknown,
            _ if self.refuses => return Answer::Refused,
            State::Finished => JobState::Finished,
            State::Queued => JobState::Queued,
            State::Starting | State::Running => JobState::Running,
            State::Suspended | State::Resuming => JobState::Suspended,
        };
        let whereabouts = match state {
            JobState::Queued => Whereabouts::Unstated,
            _ => Whereabouts::Here(Part {
                slots: job.slots.clone(),
                ..Part::default()
            }),
        };
        Answer::Found(JobOnServer { state, whereabouts })
    }
}

#[derive(Clone)]
pub struct ModelMom {
    home: MomHome,
    behaviour: MomBehaviour,
    policy: Policy,
    server: Arc<Mutex<Server>>,
}

impl ModelMom {
    pub fn new(home: PathBuf, behaviour: MomBehaviour, policy: Policy) -> Self {
        let home = MomHome::at(home);
        fs::create_dir_all(home.jobs_directory()).unwrap();
        Self {
            home,
            behaviour,
            policy,
            server: Arc::default(),
        }
    }

    /// A call must let go of the result before it hands the baton on.
    pub fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    pub fn job(&self, number: u32) -> Job {
        self.server().job(number).clone()
    }

    /// Also makes or removes the mom's file for the job.
    pub fn set_state(&self, number: u32, state: State) {
        let before = std::mem::replace(&mut self.server().job(number).state, state);
        let file = (self.home.jobs_directory()).join(format!("{}.JB", id(number)));
        match (before.is_with_the_mom(), state.is_with_the_mom()) {
            (false, true) => fs::write(file, "").unwrap(),
            (true, false) => fs::remove_file(file).unwrap(),
            _ => {}
        }
    }

    /// Anything can happen while an answer is on its way, so the answer can be stale when it arrives.
    pub fn ask<T>(&self, question: impl FnOnce(&mut Server) -> T) -> Result<T> {
        let answer = {
            let mut server = self.server();
            ensure!(!server.is_silent, "the server doesn't answer");
            question(&mut server)
        };
        baton::hand_on();
        Ok(answer)
    }
}

impl Mom for ModelMom {
    fn home(&self) -> &MomHome {
        &self.home
    }

    fn behaviour(&self) -> MomBehaviour {
        self.behaviour
    }

    fn policy(&self) -> Policy {
        self.policy
    }

    fn server_view(&self, _: Deadline) -> Box<dyn ServerView> {
        Box::new(self.clone())
    }

    fn other_manager(&self, _: Controller) -> Option<String> {
        None
    }

    fn broken_wiring(&self) -> Option<&'static str> {
        None
    }

    fn explain_kill(&self, _: &Killed) -> String {
        unreachable!("the fake kernel kills nothing for memory")
    }
}

impl ServerView for ModelMom {
    fn has_clients(&self) -> bool {
        true
    }

    fn client_paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn ask_about_job(&self, id: &JobId, _host: &str) -> Result<Answer<JobOnServer>> {
        let number = id.sequence().parse()?;
        self.ask(|server| match number {
            super::JOB_BY_HAND => Answer::Unknown,
            _ => server.qstat(&server.jobs[&number]),
        })
    }

    fn ask_about_node(&self, _host: &str) -> Result<NodeListing> {
        self.ask(|server| {
            let listed = (server.jobs.iter()).filter(|(_, job)| job.state.holds_slots());
            NodeListing {
                jobs: listed.map(|(&number, _)| id(number)).collect(),
                memory: None,
                gpus: 0,
                slot_count: None,
            }
        })
    }

    fn may_publish(&self, _host: &str) -> Result<bool> {
        Ok(true)
    }
}
