//! Picks the mom, for a command that no mom has called.

use std::path::PathBuf;

use crate::{
    lifecycle::Mom,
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
        let [torque, openpbs] = usual_homes();
        let has_pbs_conf = || openpbs::named_home().is_some();
        let signs_of_use =
            |path: &PathBuf| Self::at(path.clone(), settings).signs_of_use(has_pbs_conf());
        let prefers_openpbs = match [&torque, &openpbs].map(|path| path.join("mom_priv").exists()) {
            // A site that has changed over often keeps the old home.
            [true, true] => signs_of_use(&openpbs) > signs_of_use(&torque),
            [true, false] => false,
            [false, true] => true,
            // The server's own host can have no mom.
            [false, false] => has_pbs_conf(),
        };
        Self::at(if prefers_openpbs { openpbs } else { torque }, settings)
    }

    pub fn get(&self) -> &dyn Mom {
        match self {
            Self::Torque(mom) => mom,
            Self::OpenPbs(mom) => mom,
        }
    }

    /// Another usual home that has a mom's files, and could be taken for this one.
    pub fn other_home(&self) -> Option<PathBuf> {
        let own = &self.get().home().path;
        usual_homes()
            .into_iter()
            .find(|path| path != own && path.join("mom_priv").exists())
    }

    /// The strongest first. `has_pbs_conf` says that `/etc/pbs.conf` names a home.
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

fn usual_homes() -> [PathBuf; 2] {
    [torque::USUAL_HOME.into(), openpbs::usual_home()]
}
