//! Flags for qsub that change a job's memory, in the words of the job's own request. Pure.
//!
//! A request is OpenPBS's `select=…`, or Torque's list of resources, such as `nodes=1:ppn=4,mem=1gb`.

use cpusetctl_linux::text::size;
use itertools::Itertools;

use super::parse_size;

const RESIDENT: [&str; 2] = ["mem", "pmem"];
const VIRTUAL: [&str; 2] = ["vmem", "pvmem"];
/// Torque multiplies these by the job's CPUs.
const FOR_EACH_CPU: [&str; 2] = ["pmem", "pvmem"];

/// A job that needs more memory on one host.
pub struct MoreMemory {
    /// How much the job should have on that host.
    pub bytes: u64,
    /// What the job's request came to on that host; 0 if it stated no memory.
    pub asked: u64,
    /// The job ran out of the swap that `vmem` adds to `mem`.
    pub is_out_of_swap: bool,
    pub cpus_here: usize,
    pub host_count: usize,
}

/// A job on one host that is to have fewer CPUs, and as much memory as before.
pub struct SameMemory {
    pub bytes: u64,
    /// The job asked for those bytes. Otherwise they came from `default_memory`.
    pub is_stated: bool,
    pub cpus_before: u64,
    pub cpus_after: u64,
}

impl MoreMemory {
    /// `None` if the job has stated its memory outside `request`, as with Torque's `-L`.
    pub fn flag(&self, request: &str) -> Option<String> {
        let resources = match request.strip_prefix("select=") {
            Some(select) => {
                let mut chunks = select.split('+').map(|chunk| self.chunk(chunk));
                Some(format!("select={}", chunks.join("+")))
            }
            // Torque shares `mem` out among a job's hosts.
            None if self.asked == 0 => {
                let all = self.bytes as f64 * self.host_count as f64;
                Some(format!("mem={}", rounded_up(all)))
            }
            None => {
                let mut raised = request.split(',').filter_map(|part| self.raised(part));
                Some(raised.join(",")).filter(|raised| !raised.is_empty())
            }
        };
        let has_changed = |resources: &String| !request.contains(resources.as_str());
        resources.filter(has_changed).map(|changed| flag(&changed))
    }

    /// One chunk of a `select`, with more memory. If the job stated none on this host, each chunk
    /// without memory gets its CPUs' share of `bytes`.
    fn chunk(&self, chunk: &str) -> String {
        if self.asked > 0 {
            let raise = |part: &str| self.raised(part).unwrap_or_else(|| part.to_owned());
            return chunk.split(':').map(raise).join(":");
        }
        if chunk.split(':').any(|part| stated_size(part).is_some()) {
            return chunk.to_owned();
        }
        let cpus = chunk
            .split(':')
            .find_map(|part| part.strip_prefix("ncpus=")?.parse().ok());
        let share = cpus.unwrap_or(1_usize).max(1) as f64 / self.cpus_here.max(1) as f64;
        format!(
            "{chunk}:mem={}",
            rounded_up(self.bytes as f64 * share.min(1.0))
        )
    }

    /// A resource such as `mem=1gb` with its new size, or `None` if it stays as it is. All sizes grow
    /// by the same factor, so that `vmem` stays above `mem`.
    fn raised(&self, resource: &str) -> Option<String> {
        let (name, bytes) = stated_size(resource)?;
        let factor = self.bytes as f64 / self.asked as f64;
        (!self.is_out_of_swap || VIRTUAL.contains(&name))
            .then(|| format!("{name}={}", rounded_up(bytes as f64 * factor)))
    }
}

impl SameMemory {
    /// Whether a request of Torque's states the memory of the whole job, whatever its CPUs are.
    pub fn is_kept_by(request: &str) -> bool {
        request.split(',').any(|part| stated_size(part).is_some())
    }

    /// `None` if no flag is needed, or none can be written. Only a `select` of one chunk is
    /// rewritten, because we can't know how to merge the GPUs and other resources of several.
    pub fn flag(&self, request: &str) -> Option<String> {
        let mem = format!("mem={}", rounded_up(self.bytes as f64));
        let added = (!self.is_stated).then_some(mem);
        let resources = match request.strip_prefix("select=") {
            Some(select) => {
                let chunk = select
                    .strip_prefix("1:")
                    .filter(|rest| !rest.contains('+'))?;
                let others = chunk.split(':').filter(|part| !part.starts_with("ncpus="));
                let others = others.chain(added.as_deref()).join(":");
                format!("select=1:ncpus={}:{others}", self.cpus_after)
            }
            None => added.unwrap_or_else(|| self.raised_for_each_cpu(request)),
        };
        (!resources.is_empty()).then(|| flag(&resources))
    }

    /// The request's `pmem` and `pvmem`, raised by the factor by which its CPUs shrink.
    fn raised_for_each_cpu(&self, request: &str) -> String {
        let factor = self.cpus_before as f64 / self.cpus_after as f64;
        let sizes = request.split(',').filter_map(stated_size);
        sizes
            .filter(|(name, _)| FOR_EACH_CPU.contains(name))
            .map(|(name, bytes)| format!("{name}={}", rounded_up(bytes as f64 * factor)))
            .join(",")
    }
}

/// The flag for those resources. A `select` comes with a second flag for the whole job's memory.
///
/// OpenPBS makes up a `select` for a job that was submitted with `-l nodes=` or `-l ncpus=`, and qsub
/// refuses `-l select=` beside those. No attribute tells such a `select` from the user's own.
fn flag(resources: &str) -> String {
    let Some(select) = resources.strip_prefix("select=") else {
        return format!("-l {resources}");
    };
    let in_all = ["mem", "vmem"].into_iter().filter_map(|name| {
        let sizes = select.split('+').filter_map(|chunk| in_chunks(chunk, name));
        Some(format!("{name}={}", rounded_up(sizes.sum1()?)))
    });
    let in_all = in_all.format(",");
    format!("-l {resources} (or -l {in_all}, if you submit it without select)")
}

/// The bytes of one resource in a part of a `select`. For example, `2:mem=1gb` has 2 GB of `mem`.
fn in_chunks(part: &str, resource: &str) -> Option<f64> {
    let count: u32 = part.split(':').next()?.parse().unwrap_or(1);
    let mut sizes = part.split(':').filter_map(stated_size);
    let (_, bytes) = sizes.find(|(name, _)| *name == resource)?;
    Some(f64::from(count) * bytes as f64)
}

/// The name and the bytes of a resource such as `mem=1gb`. `None` for a resource that is no memory.
fn stated_size(resource: &str) -> Option<(&str, u64)> {
    let (name, value) = resource.split_once('=')?;
    let is_memory = RESIDENT.contains(&name) || VIRTUAL.contains(&name);
    Some((name, parse_size(value).ok().filter(|_| is_memory)?))
}

/// Rounds up to whole megabytes, or from 100 GB on to whole gigabytes.
fn rounded_up(bytes: f64) -> String {
    let megabytes = (bytes / f64::from(1 << 20) - 1e-6).ceil() as u64;
    match megabytes {
        ..102_400 => size(megabytes << 20),
        _ => format!("{}gb", megabytes.div_ceil(1024)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_raises_what_the_job_has_stated_or_else_adds_mem() {
        for (request, asked, is_out_of_swap, expected) in [
            ("mem=200mb,nodes=2:ppn=2", 100, false, "mem=400mb"),
            ("nodes=1:ppn=2,pmem=50mb", 100, false, "pmem=100mb"),
            ("vmem=100mb,walltime=01:00:00", 100, false, "vmem=200mb"),
            ("mem=100mb,vmem=300mb", 100, false, "mem=200mb,vmem=600mb"),
            ("mem=100mb,vmem=300mb", 100, true, "vmem=600mb"),
            ("mem=1mb", 1, false, "mem=200mb"),
            ("nodes=2:ppn=2", 0, false, "mem=400mb"),
            ("", 0, false, "mem=400mb"),
            (
                "select=2:ncpus=2:mem=102400kb+1:host=n2",
                100,
                false,
                "select=2:ncpus=2:mem=200mb+1:host=n2",
            ),
            ("select=1:vmem=100mb", 100, false, "select=1:vmem=200mb"),
            (
                "select=4:ncpus=1+1:mem=1gb",
                0,
                false,
                "select=4:ncpus=1:mem=100mb+1:mem=1gb",
            ),
            ("walltime=01:00:00", 100, false, ""),
            ("select=1:ncpus=2", 100, false, ""),
        ] {
            let more = MoreMemory {
                bytes: 200 << 20,
                asked: asked << 20,
                is_out_of_swap,
                cpus_here: 2,
                host_count: 2,
            };
            let expected = (!expected.is_empty()).then(|| format!("-l {expected}"));
            let flag = more.flag(request);
            let first = flag.as_deref().and_then(|flag| flag.split(" (or ").next());
            assert_eq!(first, expected.as_deref(), "{request}");
        }
    }

    #[test]
    fn a_select_comes_with_the_flag_for_a_job_that_was_submitted_without_one() {
        for (select, in_all) in [
            ("1:ncpus=2:mem=128mb:mpiprocs=2", "mem=128mb"),
            ("2:mem=100mb:vmem=200mb+mem=50mb+1", "mem=250mb,vmem=400mb"),
        ] {
            assert_eq!(
                flag(&format!("select={select}")),
                format!("-l select={select} (or -l {in_all}, if you submit it without select)")
            );
        }
    }
}
