//! Picks the mom, for a command that no mom has called.

use std::{cmp::Reverse, path::PathBuf};

use cpusetctl_moms::PbsMom;

use crate::{
    openpbs::{self, OpenPbs},
    pbs::MomHome,
    settings::Settings,
    torque::{self, Torque},
};

pub enum AnyMom<'a> {
    Torque(Torque<'a>),
    OpenPbs(OpenPbs<'a>),
}

impl<'a> AnyMom<'a> {
    pub fn at(path: PathBuf, settings: &'a Settings) -> Self {
        let home = MomHome::at(path);
        if openpbs::recognizes(&home) {
            Self::OpenPbs(OpenPbs::new(home, settings))
        } else {
            Self::Torque(Torque { home, settings })
        }
    }

    pub fn detect(settings: &'a Settings) -> Self {
        if let Some(path) = &settings.pbs_home {
            return Self::at(path.clone(), settings);
        }
        let has_pbs_conf = || openpbs::named_home().is_some();
        let mut moms = Vec::from_iter(homes_in_use().map(|path| Self::at(path, settings)));
        if moms.len() > 1 {
            // A site that has changed over often keeps the old home.
            moms.sort_by_cached_key(|mom| Reverse(mom.signs_of_use(has_pbs_conf())));
        }
        // The server's own host can have no mom.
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

    /// Another usual home that has a mom's files, and could be taken for this one.
    pub fn other_home(&self) -> Option<PathBuf> {
        // One usual home can be a link to another.
        let own = self.get().home().path.canonicalize().ok();
        homes_in_use().find(|path| path.canonicalize().ok() != own)
    }

    /// The strongest first. `has_pbs_conf` says that `pbs.conf` names a home.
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
