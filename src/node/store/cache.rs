//! Reads and writes each [`Cache`].

use std::{collections::BTreeMap, fs};

use anyhow::Result;
use cpusetctl_settings as settings;
use cpusetctl_settings::{Resolved, Settings};
use serde::{Serialize, de::DeserializeOwned};

use super::{Cache, Store};
use crate::{
    machine::{self, Machine},
    sys::files,
};

impl Store {
    /// The cached value. `None` if the file is missing or damaged.
    pub fn recall<T: DeserializeOwned>(&self, cache: Cache) -> Option<T> {
        serde_json::from_str(&files::read(&self.path(cache.file())).ok()??).ok()
    }

    pub fn remember(&self, cache: Cache, value: &impl Serialize) {
        self.keep(cache, &serde_json::to_vec(value).unwrap_or_default());
    }

    /// The machine's CPUs and NUMA nodes. hwloc reads hundreds of files to find them, which would
    /// take most of a start's time. So its answer is cached for as long as the hardware stays the
    /// same.
    pub fn machine(&self) -> Result<Machine> {
        let fingerprint = machine::fingerprint()?;
        let kept = self.recall::<(String, Machine)>(Cache::Machine);
        if let Some((_, machine)) = kept.filter(|(kept, _)| *kept == fingerprint) {
            return Ok(machine);
        }
        let machine = machine::this_machine()?;
        // If a CPU has gone offline or online while hwloc was reading, the answer is not cached.
        if machine::fingerprint()? == fingerprint {
            self.remember(Cache::Machine, &(fingerprint, &machine));
        }
        Ok(machine)
    }

    /// The machine as the last start found it, without a check that the hardware is still the same.
    pub fn last_machine(&self) -> Option<Machine> {
        let (_, machine) = self.recall::<(String, Machine)>(Cache::Machine)?;
        Some(machine)
    }

    /// The `ncpus` of each of this host's vnodes, as an OpenPBS server last told them.
    pub fn kept_ncpus(&self) -> Option<BTreeMap<String, usize>> {
        self.recall(Cache::Ncpus)
    }

    pub(crate) fn total_ncpus(&self) -> Option<usize> {
        Some(self.kept_ncpus()?.values().sum())
    }

    pub fn keep_ncpus(&self, by_vnode: &BTreeMap<String, usize>) {
        self.remember(Cache::Ncpus, by_vnode);
    }

    /// Keeps a copy of settings that have just been found valid. The caller passes the text that it
    /// has checked, since the file can have changed by now.
    pub fn keep_settings(&self, text: &str) {
        if fs::read(self.path(Cache::Settings.file())).unwrap_or_default() != text.as_bytes() {
            self.keep(Cache::Settings, text.as_bytes());
        }
    }

    /// The last settings that were valid, or else the defaults. OpenPBS's hook uses them for
    /// running jobs while the settings file has an error.
    pub fn kept_settings(&self) -> Settings {
        let loaded = settings::this_host()
            .and_then(|host| settings::load(&self.path(Cache::Settings.file()), &host));
        loaded.and_then(Resolved::valid).unwrap_or_default()
    }

    fn keep(&self, cache: Cache, content: &[u8]) {
        let _ = self.write_file(&self.path(cache.file()), content);
    }
}
