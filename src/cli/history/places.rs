//! Where `history` looks when it is given no files: this host's own history, `history_dir`, and for one
//! job the server.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread,
    time::UNIX_EPOCH,
};

use anyhow::Result;
use cpusetctl_inspect::history::{
    file, from_qstat,
    read::{Filter, History},
    readers, share,
};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{Deadline, files, input},
    text,
};
use cpusetctl_pbs::{Flavor, JobId};
use cpusetctl_settings::Settings;
use nix::unistd::getuid;

use crate::cli::moms::AnyMom;

/// Each file on a share costs a few round trips to its server. So this many threads read at once, each
/// a few files.
const THREADS: usize = 16;
const FILES_EACH: usize = 16;
/// A file's time comes from the clock of the share's server, which can be wrong.
const CLOCK_SLACK_SECONDS: u64 = 86_400;

#[derive(Default)]
pub struct Looked {
    /// Other users' runs are hidden from the caller.
    pub only_own: bool,
    /// This host has no history to read.
    pub no_history: bool,
    pub notes: Vec<String>,
}

pub fn read(settings: &Settings, filter: &Filter, history: &mut History) -> Result<Looked> {
    let own_runs = directory_of_own_runs();
    let local = file::paths(own_runs.as_deref().unwrap_or(file::DIRECTORY.as_ref()))?;
    let mut looked = Looked {
        only_own: own_runs.is_some(),
        no_history: local.is_empty() && own_runs.is_none() && settings.history_dir.is_none(),
        notes: Vec::new(),
    };
    read_files(&local, filter, history)?;
    let sees_all = getuid().is_root() || settings.show_other_users;
    if let Some(directory) = &settings.history_dir {
        looked.only_own = !sees_all;
        read_share(directory, sees_all, filter, history).map_err(|error| {
            ErrorKind::Node.error(
                format!("can't read history_dir: {}", text::cause(&error)),
                "see that the share is mounted here, and that root has the same rights on it as on the nodes",
            )
        })?;
    }
    if let Some(id) = &filter.job {
        match read_server(settings, id, sees_all, filter, history) {
            Ok(note) => looked.notes.extend(note),
            Err(error) => looked.notes.push(format!(
                "the server can't be asked: {}",
                text::cause(&error)
            )),
        }
        looked.no_history &= history.runs.is_empty();
    }
    Ok(looked)
}

pub fn read_files(paths: &[PathBuf], filter: &Filter, history: &mut History) -> Result<()> {
    paths.iter().try_for_each(|path| {
        let (name, input) = input::open(path, "a node's history or an accounting log")?;
        history.read(&name, input, filter)
    })
}

/// The directory with the caller's own runs. `None` if the caller can read the node's whole history.
fn directory_of_own_runs() -> Option<PathBuf> {
    let directory = Path::new(file::DIRECTORY);
    let can_read = |path: &PathBuf| File::open(path).is_ok();
    if file::paths(directory).is_ok_and(|paths| paths.iter().all(can_read)) {
        return None;
    }
    readers::directory_of_user(directory, getuid().as_raw())
}

/// Adds what the server still has of a job, and returns a note if the job isn't over.
///
/// OpenPBS's server has each host's figures. Torque's has only its own, which are worse than the
/// nodes'. So it is asked only if no node's line was found. Beside the lines of a share, OpenPBS's server
/// adds only its own line, since it alone knows of every deletion.
fn read_server(
    settings: &Settings,
    id: &JobId,
    sees_all: bool,
    filter: &Filter,
    history: &mut History,
) -> Result<Option<String>> {
    let deadline = Deadline::after(settings.client_timeout);
    let server = AnyMom::detect(settings).get().server(deadline);
    let has_hosts = settings.history_dir.is_some() && !history.runs.is_empty();
    if !server.is_installed() || server.flavor() == Flavor::Torque && !history.runs.is_empty() {
        return Ok(None);
    }
    let (over, to_come): (Vec<_>, Vec<_>) =
        (server.job_attributes(id, from_qstat::wants)?.into_iter()).partition(from_qstat::is_over);
    let is_unknown = over.is_empty() && to_come.is_empty();
    // The members of an array all have one owner.
    let mut may_see = sees_all.then_some(true);
    for job in over {
        let lines = from_qstat::lines(job)?.into_iter();
        for line in lines.filter(|line| line.from_server || !has_hosts) {
            let uid = || {
                settings
                    .uid_of(line.user.as_deref().unwrap_or(""), deadline)
                    .ok()
            };
            if *may_see.get_or_insert_with(|| uid() == Some(getuid().as_raw())) {
                history.add(line, filter);
            }
        }
    }
    Ok(match may_see {
        Some(false) => Some(format!("job {id} is another user's")),
        _ if is_unknown && history.runs.is_empty() => {
            Some(format!("the server shows you no job {id}"))
        }
        _ if to_come.is_empty() && history.runs.is_empty() => {
            Some(format!("job {id} has ended, and no run of it is known"))
        }
        _ => (!to_come.is_empty())
            .then(|| format!("job {id} hasn't ended yet: see cpusetctl show {id}")),
    })
}

fn read_share(
    directory: &Path,
    sees_all: bool,
    filter: &Filter,
    history: &mut History,
) -> Result<()> {
    fs::metadata(directory).map_err(|error| anyhow::anyhow!("{}: {error}", directory.display()))?;
    let (uid, mut roots) = (getuid(), Vec::new());
    roots.extend(sees_all.then(|| directory.join(share::ALL)));
    if !uid.is_root() {
        let own = directory.join(share::USERS).join(uid.to_string());
        share::check_is_users(&own, uid.as_raw())?;
        roots.push(own);
    }
    for root in roots {
        let names = match &filter.job {
            Some(id) => vec![share::directory_for(id.as_str())],
            None => files::names(&root)?,
        };
        for jobs in names
            .iter()
            .filter(|name| !name.starts_with('.'))
            .map(|name| root.join(name))
        {
            let paths = Vec::from_iter(files::names(&jobs)?.iter().map(|name| jobs.join(name)));
            for some in paths.chunks(THREADS * FILES_EACH) {
                for (path, lines) in some.iter().zip(read_at_once(some, filter)) {
                    // A node that hides other users' jobs keeps its files closed.
                    let is_closed =
                        |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
                    if (uid.is_root() || !lines.as_ref().is_err_and(is_closed))
                        && let Some(lines) = files::optional(lines, "read", path)?
                    {
                        history.read(&path.to_string_lossy(), &lines[..], filter)?;
                    }
                }
            }
        }
    }
    Ok(())
}

fn read_at_once(paths: &[PathBuf], filter: &Filter) -> Vec<io::Result<Vec<u8>>> {
    let read_each =
        |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|path| likely_lines(path, filter)));
    thread::scope(|scope| {
        let readers = paths
            .chunks(FILES_EACH)
            .map(|some| scope.spawn(|| read_each(some)));
        let readers = Vec::from_iter(readers).into_iter();
        readers
            .flat_map(|reader| reader.join().expect("a reader doesn't panic"))
            .collect()
    })
}

/// Reads a file of the share. Each line that the filter can't want is left empty, so that it needn't be
/// parsed but still counts for a message's line number. A last line that a node is still writing is left out.
fn likely_lines(path: &Path, filter: &Filter) -> io::Result<Vec<u8>> {
    if let Some(since) = filter.since {
        let changed = fs::metadata(path)?.modified()?.duration_since(UNIX_EPOCH);
        if changed.is_ok_and(|time| time.as_secs() + CLOCK_SLACK_SECONDS < since) {
            return Ok(Vec::new());
        }
    }
    let number = filter
        .job
        .as_ref()
        .map_or("", |id| id.sequence().trim_end_matches("[]"));
    let (bytes, start, mut kept) = (fs::read(path)?, format!("\"id\":\"{number}"), Vec::new());
    let finder = memchr::memmem::Finder::new(&start);
    for line in bytes
        .split_inclusive(|&byte| byte == b'\n')
        .filter(|line| line.ends_with(b"\n"))
    {
        let is_likely = number.is_empty() || finder.find(line).is_some();
        kept.extend(if is_likely { line } else { b"\n" });
    }
    Ok(kept)
}
