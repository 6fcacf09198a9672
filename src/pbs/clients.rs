//! Finds PBS's client programs on this machine, and checks that root can trust them.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sys::privilege,
};

use super::{Flavor, MomHome, conf};

/// These are searched last. A hook's `PATH` is only `/bin:/usr/bin`, while Torque installs into
/// `/usr/local` by default.
const USUAL_PLACES: [&str; 3] = ["/usr/local/bin", "/opt/torque/bin", "/opt/pbs/bin"];

#[derive(Clone)]
pub struct Clients {
    /// The directory that has qstat, if one was found.
    bin: Option<PathBuf>,
    mom: MomHome,
    pub(super) flavor: Flavor,
}

impl Clients {
    /// `named` is the setting `pbs_bin`, which saves the search. `flavor` is that of this node's
    /// mom.
    pub fn find(named: Option<&Path>, mom: &MomHome, flavor: Flavor) -> Self {
        let search = || {
            let beside_mom = mom
                .executable()
                .and_then(|path| Some(path.parent()?.with_file_name("bin")));
            let path = env::var_os("PATH").unwrap_or_default();
            let openpbs = conf::path("PBS_EXEC").map(|exec| exec.join("bin"));
            // A site that has moved to OpenPBS can still have Torque's clients in its PATH.
            let places = (openpbs
                .clone()
                .filter(|_| flavor == Flavor::OpenPbs)
                .into_iter())
            .chain(env::split_paths(&path))
            .chain(beside_mom)
            .chain(openpbs)
            .chain(USUAL_PLACES.map(PathBuf::from));
            places
                .filter(|place| place.is_absolute())
                .find(|place| place.join("qstat").is_file())
        };
        let bin = named.map(Path::to_owned).or_else(search);
        // A login node has no mom that would tell the flavor. But only OpenPBS has `pbs_rsub`.
        let has_reservations = bin
            .as_ref()
            .is_some_and(|bin| bin.join("pbs_rsub").exists());
        Self {
            bin,
            mom: mom.clone(),
            flavor: if has_reservations {
                Flavor::OpenPbs
            } else {
                flavor
            },
        }
    }

    pub fn are_installed(&self) -> bool {
        self.bin.is_some()
    }

    /// Looks in the clients' directory, then in the `sbin` beside it, and then beside the mom.
    /// momctl is in `sbin`, and is installed with the mom even where the other clients are missing.
    pub fn path(&self, client: &str) -> Option<PathBuf> {
        let places = self
            .bin
            .iter()
            .flat_map(|bin| [bin.join(client), bin.with_file_name("sbin").join(client)]);
        let beside_mom =
            std::iter::once_with(|| Some(self.mom.executable()?.with_file_name(client)));
        places
            .chain(beside_mom.flatten())
            .find(|path| path.is_file())
    }

    pub fn command(&self, client: &str) -> Result<Command> {
        if self.flavor == Flavor::OpenPbs {
            conf::check_trusted().map_err(|error| NodeFault::Clients.mark(error))?;
        }
        let path = self.path(client).ok_or_else(|| {
            let place = self
                .bin
                .as_deref()
                .unwrap_or(Path::new("any of the usual places"));
            NodeFault::Clients.mark(ErrorKind::Node.error(
                format!("there is no {client} in {}", place.display()),
                "install PBS's clients on this node, and set pbs_bin to their directory",
            ))
        })?;
        privilege::check_trusted(&path).map_err(|error| NodeFault::Clients.mark(error))?;
        Ok(Command::new(path))
    }
}
