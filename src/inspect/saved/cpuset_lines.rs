//! Reads listings of `cpuset.cpus` files that were made with `grep`, `head` or `cat`. A line can
//! start with the `HOST: ` that pdsh and clush put in front.

use anyhow::Context;
use cpusetctl_linux::sets::Cpus;
use cpusetctl_pbs::is_host_name;

use super::{Line, Saved};
use crate::audit::ListedCpuset;

#[derive(Default)]
pub struct Reader {
    /// The cpuset that the previous line has named. Its CPUs are expected on this line.
    awaited: Option<ListedCpuset>,
    is_listing: bool,
}

impl Reader {
    /// Returns whether the line was part of such a listing.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let awaited = self.awaited.take();
        // Every line of the input comes through here, so start with a cheap test for a file's name.
        let may_name_file = line.text.len() < 4096
            && memchr::memrchr(b'/', line.text.as_bytes()).is_some_and(|at| {
                matches!(line.text.as_bytes().get(at + 1), Some(b'c' | b'm' | b'e'))
            });
        if !may_name_file && awaited.is_none() {
            self.is_listing = false;
            return false;
        }
        let (host, text) = match line.text.split_once(": ") {
            Some((host, rest)) if is_host_name(host) => (Some(host), rest.trim()),
            _ => (None, line.text),
        };
        let (cpuset, list) = match (named_file(text), awaited) {
            (Some((directory, file, list)), _) => {
                saved.listings += usize::from(!self.is_listing);
                self.is_listing = true;
                (cpuset(directory, file, host, saved.listings), list)
            }
            (None, Some(cpuset))
                if text
                    .bytes()
                    .all(|byte| byte.is_ascii_digit() || b",-".contains(&byte)) =>
            {
                (Some(cpuset), Some(text))
            }
            _ => {
                self.is_listing = false;
                return false;
            }
        };
        match (cpuset, list) {
            (Some(cpuset), Some(list)) => {
                match list
                    .parse::<Cpus>()
                    .with_context(|| format!("the cpuset of job {}", cpuset.job))
                {
                    // On cgroup v2, an empty file means the parent's CPUs, which the listing
                    // doesn't show.
                    Ok(cpus) if cpus.is_empty() => {}
                    Ok(cpus) => saved.cpusets.push(ListedCpuset { cpus, ..cpuset }),
                    Err(error) => saved.reject(&error),
                }
            }
            (cpuset, _) => self.awaited = cpuset,
        }
        true
    }
}

/// Takes apart `PATH:LIST` from grep, `==> PATH <==` from head, or a typed `cat PATH`. Returns the
/// directory, the file's name, and the file's content if that is on the same line.
fn named_file(text: &str) -> Option<(&str, &str, Option<&str>)> {
    let (directory, rest) = text.trim_end_matches(" <==").rsplit_once('/')?;
    let (file, list) = rest
        .split_once([':', ' ', '\t'])
        .map_or((rest, None), |(file, list)| {
            (file, Some(list.trim_start_matches([':', ' '])))
        });
    let kind = file
        .trim_start_matches("cpuset.")
        .trim_start_matches("effective_")
        .trim_end_matches(".effective");
    // A variable in `qstat -f` can hold such a path too.
    (matches!(kind, "cpus" | "mems") && !directory.contains(" = "))
        .then_some((directory, file, list))
}

/// The cpuset that a path names, as yet without CPUs. Returns `None` for a file of memory nodes,
/// and for a directory that isn't named after a job.
fn cpuset(directory: &str, file: &str, host: Option<&str>, listing: usize) -> Option<ListedCpuset> {
    let mut names = directory
        .rsplit([' ', '\t'])
        .next()?
        .trim_matches(['\'', '"'])
        .rsplit('/');
    let job = names
        .next()?
        .replace('\\', "")
        .parse()
        .ok()
        .filter(|_| !file.contains("mems"))?;
    let parent = names.next().unwrap_or("").to_owned();
    Some(ListedCpuset {
        job,
        cpus: Cpus::default(),
        is_effective: file.contains("effective"),
        host: host.map(str::to_owned),
        parent,
        listing,
    })
}
