//! Copies of what can be found out again. One that is torn or can't be written is as good as none.

use std::{collections::BTreeMap, fs};

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

use super::Store;
use crate::{
    machine::{self, Machine},
    settings::{self, Resolved, Settings},
    sys::files,
};

const MACHINE: &str = "machine.json";
const SETTINGS: &str = "settings.toml";
const NCPUS: &str = "ncpus.json";

impl Store {
    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&files::read(&self.path(name)).ok()??).ok()
    }

    pub fn remember(&self, name: &str, value: &impl Serialize) {
        self.keep(name, &serde_json::to_vec(value).unwrap_or_default());
    }

    /// hwloc reads hundreds of files, which would be most of a start. So its answer is kept for as
    /// long as the hardware stays the same.
    pub fn machine(&self) -> Result<Machine> {
        let fingerprint = machine::fingerprint()?;
        let kept = self.recall::<(String, Machine)>(MACHINE);
        if let Some((_, machine)) = kept.filter(|(kept, _)| *kept == fingerprint) {
            return Ok(machine);
        }
        let machine = machine::this_machine()?;
        // A CPU can have gone while hwloc was reading.
        if machine::fingerprint()? == fingerprint {
            self.remember(MACHINE, &(fingerprint, &machine));
        }
        Ok(machine)
    }

    /// The `ncpus` of each of this host's vnodes, as an OpenPBS server last told them.
    pub fn kept_ncpus(&self) -> Option<BTreeMap<String, usize>> {
        self.recall(NCPUS)
    }

    pub fn keep_ncpus(&self, by_vnode: &BTreeMap<String, usize>) {
        self.remember(NCPUS, by_vnode);
    }

    /// `text` has just been found valid. The file itself can have changed since.
    pub fn keep_settings(&self, text: &str) {
        if fs::read(self.path(SETTINGS)).unwrap_or_default() != text.as_bytes() {
            self.keep(SETTINGS, text.as_bytes());
        }
    }

    pub fn kept_settings(&self) -> Settings {
        let loaded =
            settings::this_host().and_then(|host| settings::load(&self.path(SETTINGS), &host));
        loaded.and_then(Resolved::valid).unwrap_or_default()
    }

    fn keep(&self, name: &str, content: &[u8]) {
        let _ = self.write_file(&self.path(name), content);
    }
}
