//! Finds out which of this host's ranks the process is, from the flags or from its launcher.

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;

use super::Environment;

/// No host runs more ranks than this.
pub const MOST_RANKS: usize = 65_536;
const BY_HAND: &str = "give both --rank I and --of N, which override the launcher's variables";

/// For each launcher, the variables with a rank's number on its host, and with the number of ranks
/// on that host.
const MPI_LAUNCHERS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    // MPICH and Intel MPI
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
];
const TORCHRUN: (&str, &str) = ("LOCAL_RANK", "LOCAL_WORLD_SIZE");
/// Nearly every MPI launcher sets one of these, to the rank's number in the whole job. If the ranks of
/// an unknown launcher each took itself for the only one, their threads would pile onto the same CPUs.
const ANY_LAUNCHER: [&str; 3] = ["PMI_RANK", "PMIX_RANK", "PMI_ID"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    /// The rank's number on this host, from 0.
    pub number: usize,
    /// The number of ranks on this host.
    pub count: usize,
}

/// A number, and the flag or variable that gave it.
type Said = (&'static str, usize);

/// `flags` are `--rank` and `--of`. Without flags or a launcher, the process is the only rank.
pub fn find(flags: (Option<usize>, Option<usize>), environment: &Environment) -> Result<Rank> {
    let said = match flags {
        (None, None) => from_launchers(environment)?,
        (number, count) => (
            number.map(|number| ("--rank", number)),
            count.map(|count| ("--of", count)),
        ),
    };
    let is_set = |name| environment.filled(name).is_some();
    let cause = match said {
        (None, None) => match ANY_LAUNCHER.iter().find(|name| is_set(name)) {
            Some(name) => format!(
                "a launcher has set {name}, but nothing says which of this host's ranks this is"
            ),
            None => {
                return Ok(Rank {
                    number: 0,
                    count: 1,
                });
            }
        },
        (Some((name, number)), None) => {
            format!("{name} is {number}, but nothing says how many ranks this host has")
        }
        (None, Some((name, count))) => {
            format!("{name} is {count}, but nothing says which of those ranks this is")
        }
        (_, Some((name, count))) if !(1..=MOST_RANKS).contains(&count) => {
            format!("{name} is {count}, but a host can have 1 to {MOST_RANKS} ranks")
        }
        (Some((name, number)), Some((name_of_count, count))) if number >= count => format!(
            "{name} is {number}, but {name_of_count} is {count}, so this host's ranks are 0 to {}",
            count - 1
        ),
        (Some((_, number)), Some((_, count))) => return Ok(Rank { number, count }),
    };
    Err(ErrorKind::Input.error(cause, BY_HAND))
}

/// Whether an MPI launcher has started this process. Such a launcher may have bound it.
pub fn has_mpi_launcher(environment: &Environment) -> bool {
    let known = MPI_LAUNCHERS.into_iter().map(|(number, _)| number);
    (known.chain(ANY_LAUNCHER)).any(|name| environment.filled(name).is_some())
}

fn from_launchers(environment: &Environment) -> Result<(Option<Said>, Option<Said>)> {
    // It is usual to have MPI start one torchrun on each host. That one MPI rank is then no rival to
    // torchrun's ranks.
    let is_under_torchrun = environment.filled(TORCHRUN.1).is_some();
    let launchers = (MPI_LAUNCHERS.into_iter())
        .filter(|(_, count)| !(is_under_torchrun && environment.get(count) == Some("1")))
        .chain([TORCHRUN]);
    let (numbers, counts): (Vec<_>, Vec<_>) = launchers.unzip();
    Ok((
        agreed(&numbers, environment)?,
        agreed(&counts, environment)?,
    ))
}

/// The number that all those of the variables have which are set.
fn agreed(names: &[&'static str], environment: &Environment) -> Result<Option<Said>> {
    let mut first = None;
    for &name in names {
        let Some(text) = environment.filled(name) else {
            continue;
        };
        let number = text.trim().parse().map_err(|_| {
            let cause = format!("{name} is \"{text:.40}\", which is no number from 0 up");
            ErrorKind::Input.error(cause, format!("unset {name}, or {BY_HAND}"))
        })?;
        let (first_name, first_number) = *first.get_or_insert((name, number));
        if first_number != number {
            return Err(ErrorKind::Input.error(
                format!(
                    "two launchers disagree: {first_name} is {first_number}, but {name} is {number}"
                ),
                format!(
                    "unset the variables of the launcher that didn't start this rank, or {BY_HAND}"
                ),
            ));
        }
    }
    Ok(first)
}
