//! The node's GPUs, and the survey that keeps what we know about them up to date.
//!
//! `nvidia-smi` can take seconds, and hangs with a sick GPU. So its answer is cached, and is renewed
//! by a child that nobody waits for. A caller runs it only when the cache knows other GPUs or
//! instances than the driver shows, and goes on without an answer after a few seconds.

pub mod usage;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use cpusetctl_linux::{sets::Gpus, text};
use serde::{Deserialize, Serialize};

use crate::{
    Node,
    cgroup::JobCgroup,
    machine::gpu::{Cards, Gpu, Inventory, Partitions, Survey},
    store::{Cache, Turn},
    sys::{Deadline, background::Background, privilege, syslog},
};

/// How long a caller waits for `nvidia-smi`.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long the child does. Without persistence mode, `nvidia-smi` first has to start each idle GPU.
const LONGEST_SURVEY: Duration = Duration::from_secs(30);

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Cached {
    /// The GPUs and instances that the driver showed at the survey.
    places: Vec<String>,
    partitions: Partitions,
    /// Why the last survey has failed.
    failure: Option<String>,
}

impl Node<'_> {
    /// The node's GPUs. They are read only once in a call. A start reads them before it takes the
    /// lock, because a GPU's driver can hang.
    pub fn gpus(&self) -> Result<&Inventory> {
        if let Some(inventory) = self.inventory.get() {
            return Ok(inventory);
        }
        let cards = Cards::read(&self.settings.gpus)?;
        let inventory = match cards.by_number.is_empty() {
            true => Inventory::of_whole(cards),
            false => {
                let cached = self.cached_survey(&cards).or_else(|| {
                    let survey = || Survey::of_nvidia(&cards, PATIENCE);
                    self.needs_surveys()
                        .then(|| self.keep_survey(&cards, &survey()))
                });
                let partitions = cached.unwrap_or_default().partitions;
                Inventory::for_jobs(cards, &partitions, &self.held_gpus()?)
            }
        };
        Ok(self.inventory.get_or_init(|| inventory))
    }

    /// The GPUs that the kernel lets a cgroup open. `None` if the cgroup has no rule that hides
    /// GPUs, or if the caller lacks the privilege to read that rule.
    pub fn gpus_by_kernel(&self, cgroup: Option<&JobCgroup>) -> Result<Option<Gpus>> {
        match cgroup.filter(|_| privilege::has_device_capabilities()) {
            Some(cgroup) => cgroup.open_gpus(self.gpus()?),
            None => Ok(None),
        }
    }

    /// Why `nvidia-smi` gave no answer when it was last run.
    pub fn survey_failure(&self) -> Option<String> {
        self.store.recall::<Cached>(Cache::Gpus)?.failure
    }

    /// Starts a child that surveys the GPUs, and with `gpu_usage` samples each job's.
    pub fn survey_gpus_later(&self) {
        let survey_in_turn = || {
            let Some(_turn) = self
                .store
                .take_turn(Turn::Gpus, Deadline::after(Duration::ZERO))?
            else {
                return Ok(());
            };
            let cards = Cards::read(&self.settings.gpus)?;
            let survey = Survey::of_nvidia(&cards, LONGEST_SURVEY);
            self.keep_survey(&cards, &survey);
            // If `nvidia-smi` is stuck in the driver, this keeps the turn, so that no second one starts.
            let _ = nix::sys::wait::wait();
            match self.settings.gpu_usage {
                true => usage::sample(self, &survey.unwrap_or_default()),
                false => anyhow::Ok(()),
            }
        };
        // A survey that fails is made again at the next check.
        if self.needs_surveys() {
            let _ = Background::start(None, || drop(survey_in_turn()));
        }
    }

    fn needs_surveys(&self) -> bool {
        let settings = self.settings;
        settings.may_hide_gpus() || settings.gpu_usage || settings.reports_size()
    }

    fn cached_survey(&self, cards: &Cards) -> Option<Cached> {
        let cached = self.store.recall::<Cached>(Cache::Gpus);
        cached.filter(|cached| cached.places == places(cards))
    }

    /// Stores a survey's result.
    fn keep_survey(&self, cards: &Cards, survey: &Result<Survey>) -> Cached {
        let before = self.store.recall::<Cached>(Cache::Gpus);
        let places = places(cards);
        let partitions = match (survey, &before) {
            (Ok(survey), _) => survey.partitions.clone(),
            (Err(_), Some(before)) if before.places == places => before.partitions.clone(),
            // A new instance can have an old one's ids, but a GPU stays in MIG mode until we hear otherwise.
            (Err(_), before) => Partitions {
                in_mig_mode: before
                    .iter()
                    .flat_map(|it| it.partitions.in_mig_mode.clone())
                    .collect(),
                ..Partitions::default()
            },
        };
        let cached = Cached {
            places,
            partitions,
            failure: survey.as_ref().err().map(text::cause),
        };
        if before.as_ref() != Some(&cached) {
            if let Some(cause) = &cached.failure {
                syslog::warning(&format!(
                    "GPUs' figures and MIG instances' UUIDs are missing: {cause}"
                ));
            }
            self.store.remember(Cache::Gpus, &cached);
        }
        cached
    }

    /// The GPUs in the records of the jobs from which others are hidden.
    fn held_gpus(&self) -> Result<BTreeMap<u32, Gpu>> {
        let mut held = BTreeMap::new();
        for id in self.store.recorded_ids()? {
            let placement = self.store.record(&id)?.map(|record| record.placement);
            held.extend(
                placement
                    .filter(|it| it.hides_gpus)
                    .into_iter()
                    .flat_map(|it| it.gpu_details),
            );
        }
        Ok(held)
    }
}

fn places(cards: &Cards) -> Vec<String> {
    let gpus = cards
        .of_nvidia()
        .flat_map(|card| card.instances.iter().chain([&card.whole]));
    gpus.map(Gpu::place).collect()
}
