//! Finds out which mom this host has, for a command that a mom hasn't called itself.

use std::{cmp::Reverse, path::PathBuf};

use cpusetctl_moms::{
    PbsMom,
    openpbs::{self, OpenPbs},
    torque::{self, Torque},
};
use cpusetctl_pbs::{Flavor, MomHome};
use cpusetctl_settings::Settings;

pub enum AnyMom<'a> {
    Torque(Torque<'a>),
    OpenPbs(OpenPbs<'a>),
}

impl<'a> AnyMom<'a> {
    pub fn at(path: PathBuf, settings: &'a Settings) -> Self {
        let home = MomHome::at(path);
        if openpbs::recognizes(&home) {
            Self::OpenPbs(OpenPbs { home, settings })
        } else {
            Self::Torque(Torque { home, settings })
        }
    }

    /// Takes the mom at `pbs_home`, or else the mom in one of the usual homes.
    pub fn detect(settings: &'a Settings) -> Self {
        if let Some(path) = &settings.pbs_home {
            return Self::at(path.clone(), settings);
        }
        let has_pbs_conf = || openpbs::named_home().is_some();
        let mut moms = Vec::from_iter(homes_in_use().map(|path| Self::at(path, settings)));
        if moms.len() > 1 {
            // A site that has changed from one PBS to the other often keeps the old home.
            moms.sort_by_cached_key(|mom| Reverse(mom.signs_of_use(has_pbs_conf())));
        }
        // The server's host may have no mom at all. We then take the home that a mom would have.
        moms.into_iter().next().unwrap_or_else(|| {
            let path = openpbs::named_home().unwrap_or(torque::USUAL_HOMES[0].into());
            Self::at(path, settings)
        })
    }

    pub fn get(&self) -> &dyn PbsMom {
        match self {
            Self::Torque(mom) => mom,
            Self::OpenPbs(mom) => mom,
        }
    }

    pub fn flavor(&self) -> Flavor {
        match self {
            Self::Torque(_) => Flavor::Torque,
            Self::OpenPbs(_) => Flavor::OpenPbs,
        }
    }

    /// Returns another usual home that also has a mom's files, and so could be mistaken for this
    /// mom's home.
    pub fn other_home(&self) -> Option<PathBuf> {
        // One usual home can be a link to another.
        let own = self.get().home().path.canonicalize().ok();
        homes_in_use().find(|path| path.canonicalize().ok() != own)
    }

    /// The signs that this mom is the mom in use, with the strongest sign first. `has_pbs_conf`
    /// says that `pbs.conf` names a home.
    fn signs_of_use(&self, has_pbs_conf: bool) -> [bool; 3] {
        let mom = self.get();
        let is_running = mom.home().running_daemons().next().is_some();
        [
            is_running,
            mom.is_wired(),
            matches!(self, Self::OpenPbs(_)) == has_pbs_conf,
        ]
    }
}

/// The usual homes that have a mom's files.
fn homes_in_use() -> impl Iterator<Item = PathBuf> {
    let torques = torque::USUAL_HOMES.into_iter().map(PathBuf::from);
    torques
        .chain([openpbs::usual_home()])
        .filter(|path| path.join("mom_priv").exists())
}
