//! OpenPBS's `exec_vnode`, which holds the amounts: `(n1:ncpus=1:mem=100mb)+(h[0]:ncpus=24+h[1]:ncpus=24)`.

use anyhow::{Context, Result};

use super::parse_size;
use crate::problem::Blame;

#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// The vnode's name without its `[N]`.
    pub host: String,
    /// The N of a NUMA vnode.
    pub index: Option<usize>,
    pub ncpus: usize,
    /// In bytes: `mem`, or else `vmem`.
    pub memory: u64,
}

pub fn parse(text: &str) -> Result<Vec<Chunk>> {
    let chunk = |part: &str| {
        let mut fields = part.trim().trim_matches(['(', ')']).split(':');
        let vnode = fields.next().filter(|vnode| !vnode.is_empty()).context("no vnode")?;
        let (host, index) = vnode.trim_end_matches(']').split_once('[').unwrap_or((vnode, ""));
        let mut chunk = Chunk { host: host.to_owned(), index: index.parse().ok(), ncpus: 0, memory: 0 };
        for field in fields {
            match field.split_once('=') {
                Some(("ncpus", count)) => {
                    chunk.ncpus = usize::from(count.parse::<u16>().context("bad ncpus")?)
                }
                Some(("mem", size)) => chunk.memory = parse_size(size).ok().context("bad mem")?,
                Some(("vmem", size)) if chunk.memory == 0 => chunk.memory = parse_size(size).unwrap_or(0),
                _ => {}
            }
        }
        anyhow::Ok(chunk)
    };
    let refuse = |part: &str, cause| {
        Blame::Input.error(
            format!("bad exec_vnode chunk \"{part:.80}\": {cause}"),
            "write it as qstat -f does, such as (n1:ncpus=2)",
        )
    };
    parts(text).map(|part| chunk(part).map_err(|cause| refuse(part, cause))).collect()
}

/// As the scheduler decides it, from the job's `place` and the vnode's `sharing`, which is empty if unknown.
/// `excl` is about vnodes, and other jobs can have a host's other NUMA vnodes.
pub fn takes_whole_host(place: &str, sharing: &str, has_numa_vnodes: bool) -> bool {
    let asked = place.split(':').find(|word| matches!(*word, "excl" | "exclhost" | "shared"));
    let (rule, of_vnode) = sharing.split_once('_').unwrap_or_default();
    let heeded = match (rule, asked) {
        ("ignore", _) => ["", ""],
        ("default", Some("shared")) => ["", ""],
        _ => [asked.unwrap_or(""), of_vnode],
    };
    heeded.iter().any(|&word| word == "exclhost" || word == "excl" && !has_numa_vnodes)
}

/// A string resource's value can hold a `+` inside quotes.
fn parts(text: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    text.split(move |character| {
        quoted ^= character == '"';
        character == '+' && !quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_and_numa_vnodes_give_their_hosts_amounts() {
        let chunks = parse("(n1:ncpus=1:mem=100kb:tag=\"a+b\")+(h[0]:ncpus=24+h[1]:mem=1kb)").unwrap();
        let amounts: Vec<_> =
            chunks.iter().map(|chunk| (chunk.host.as_str(), chunk.ncpus, chunk.memory)).collect();
        assert_eq!(amounts, [("n1", 1, 102_400), ("h", 24, 0), ("h", 0, 1024)]);
        let sizes = parse("(a:vmem=2kb)+(b:vmem=2kb:mem=1kb)+(c:mem=1kb:vmem=2kb)").unwrap();
        assert_eq!(sizes.iter().map(|chunk| chunk.memory).collect::<Vec<_>>(), [2048, 1024, 1024]);
        for text in ["", "(n:ncpus=x)", "(n:ncpus=1)+", "(n:ncpus=4000000000)", "(n:mem=lots)"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
