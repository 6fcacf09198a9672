//! The flag for qsub that asks for more memory, in the words of the job's own request. Pure.

use itertools::Itertools;

use super::parse_size;
use crate::text::size;

const RESIDENT: [&str; 2] = ["mem", "pmem"];
const VIRTUAL: [&str; 2] = ["vmem", "pvmem"];

/// How much memory a job should have on one host.
pub struct MoreMemory {
    pub bytes: u64,
    /// What its request came to on that host; 0 if it stated none.
    pub asked: u64,
    /// It ran out of the swap that `vmem` adds to `mem`.
    pub is_out_of_swap: bool,
    pub cpus_here: usize,
    pub host_count: usize,
}

impl MoreMemory {
    /// `request` is `select=…` or Torque's list of resources. `None` if the job has stated its memory
    /// elsewhere, as with `-L`.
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
        Some(format!("-l {}", resources.filter(has_changed)?))
    }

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

    /// All sizes grow by the same factor, so that `vmem` stays above `mem`.
    fn raised(&self, resource: &str) -> Option<String> {
        let (name, bytes) = stated_size(resource)?;
        let factor = self.bytes as f64 / self.asked as f64;
        (!self.is_out_of_swap || VIRTUAL.contains(&name))
            .then(|| format!("{name}={}", rounded_up(bytes as f64 * factor)))
    }
}

fn stated_size(resource: &str) -> Option<(&str, u64)> {
    let (name, value) = resource.split_once('=')?;
    let is_memory = RESIDENT.contains(&name) || VIRTUAL.contains(&name);
    Some((name, parse_size(value).ok().filter(|_| is_memory)?))
}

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
            assert_eq!(more.flag(request), expected, "{request}");
        }
    }
}
