//! Reads OpenPBS's `exec_vnode`, which says what a job has on each vnode:
//! `(n1:ncpus=1:mem=100mb)+(h[0]:ncpus=24+h[1]:ncpus=24)`.
//!
//! Each pair of parentheses is one chunk of the request. A chunk is on one host, but can span
//! several of that host's vnodes, as the second chunk above does.

use std::collections::HashSet;

use anyhow::{Context, Result};
use cpusetctl_linux::problem::{ErrorKind, NodeFault};

use super::{Attributes, Share, parse_size, same_host, short_name};

/// What OpenPBS has granted to one run of a job. The hook's event and `qstat` both have all of
/// this.
#[derive(Clone, Debug, PartialEq)]
pub struct Vnodes {
    pub exec_vnode: String,
    /// This has an entry for each pair of parentheses, which names its host. Empty if the source
    /// lacks it.
    pub exec_host: String,
    pub place: String,
    /// The job's `schedselect`, or else its `select`. Empty if the source has neither.
    pub select: String,
    /// How many times the job has been run; 0 if the source doesn't say.
    pub run_count: u32,
}

impl Vnodes {
    pub fn of(attributes: &Attributes) -> Option<Self> {
        // Only managers are shown `schedselect`.
        let select = if attributes.has("schedselect") {
            "schedselect"
        } else {
            "Resource_List.select"
        };
        attributes.has("exec_vnode").then(|| Self {
            exec_vnode: attributes.get("exec_vnode").to_owned(),
            exec_host: attributes.get("exec_host").to_owned(),
            place: attributes.get("Resource_List.place").to_owned(),
            select: attributes.get(select).to_owned(),
            run_count: attributes.get("run_count").parse().unwrap_or(0),
        })
    }

    /// The request in the form that qsub takes after `-l`. Empty if the source lacks it.
    pub fn request(&self) -> String {
        match self.select.as_str() {
            "" => String::new(),
            select => format!("select={select}"),
        }
    }

    /// If this is false, no chunk has a GPU. It is much quicker than `chunks`.
    pub fn names_gpus(&self) -> bool {
        self.exec_vnode.contains("ngpus=") || self.select.contains("ngpus=")
    }

    pub fn chunks(&self) -> Result<Vec<Chunk>> {
        let mut chunks = parse(&self.exec_vnode)?;
        add_from_select(&mut chunks, &self.select)?;
        name_hosts(&mut chunks, &self.exec_host);
        Ok(chunks)
    }

    pub fn chunks_on(&self, host: &str) -> Result<Vec<Chunk>> {
        let mut chunks = self.chunks()?;
        chunks.retain(|chunk| chunk.is_on(host));
        Ok(chunks)
    }
}

/// What a job has on one vnode, within one pair of parentheses.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub vnode: String,
    pub host: String,
    /// For a NUMA vnode, which is called `HOST[N]`, this is N.
    pub index: Option<usize>,
    pub ncpus: usize,
    pub memory: Share,
    pub ngpus: usize,
    /// This is the first vnode in its parentheses.
    is_first: bool,
}

impl Chunk {
    /// The vnode's name counts too, because a mom can be known by another name than its node.
    pub fn is_on(&self, host: &str) -> bool {
        let named = self.vnode.split('[').next().unwrap_or_default();
        same_host(&self.host, host) || same_host(named, host)
    }
}

/// The memory of these chunks together. For the chunks on one host, that is the host's share.
pub fn memory_of(chunks: &[Chunk]) -> Share {
    Share::sum(chunks.iter().map(|chunk| chunk.memory))
}

pub fn parse(text: &str) -> Result<Vec<Chunk>> {
    let chunk = |part: &str| {
        let mut fields = part.trim().trim_matches(['(', ')']).split(':');
        let vnode = fields
            .next()
            .filter(|vnode| !vnode.is_empty())
            .context("no vnode")?;
        let (host, index) = vnode
            .trim_end_matches(']')
            .split_once('[')
            .unwrap_or((vnode, ""));
        let mut chunk = Chunk {
            vnode: vnode.to_owned(),
            host: host.to_owned(),
            index: index.parse().ok(),
            ncpus: 0,
            ngpus: 0,
            memory: Share::default(),
            is_first: part.trim().starts_with('('),
        };
        for field in fields {
            match field.split_once('=') {
                Some(("ncpus", count)) => {
                    chunk.ncpus = usize::from(count.parse::<u16>().context("bad ncpus")?)
                }
                Some(("ngpus", count)) => {
                    chunk.ngpus = usize::from(count.parse::<u16>().context("bad ngpus")?)
                }
                Some(("mem", size)) => {
                    chunk.memory.mem = parse_size(size).ok().context("bad mem")?
                }
                Some(("vmem", size)) => {
                    chunk.memory.vmem = parse_size(size).ok().context("bad vmem")?
                }
                _ => {}
            }
        }
        anyhow::Ok(chunk)
    };
    let refuse = |part: &str, cause| {
        NodeFault::NotThisNode.mark(ErrorKind::Input.error(
            format!("bad exec_vnode chunk \"{part:.80}\": {cause}"),
            "write it as qstat -f does, such as (n1:ncpus=2)",
        ))
    };
    parts(text)
        .map(|part| chunk(part).map_err(|cause| refuse(part, cause)))
        .collect()
}

/// Fills in the memory and GPUs that only the request shows.
///
/// `exec_vnode` has only the resources that the scheduler is set to count. By default, those don't
/// include `vmem` or `ngpus`. Its parentheses are in the same order as the chunks of `select`, such
/// as `2:ncpus=1:vmem=1gb+1:ncpus=4`.
fn add_from_select(chunks: &mut [Chunk], select: &str) -> Result<()> {
    let mut groups = chunks.chunk_by_mut(|_, next| !next.is_first);
    for part in parts(select) {
        let stated = |name| part.split(':').find_map(|field| field.strip_prefix(name));
        let size = |name| stated(name).map_or(Ok(0), parse_size);
        let ngpus = stated("ngpus=")
            .map_or(Ok(0), str::parse::<u16>)
            .context("bad ngpus in select")?;
        let asked = Share {
            mem: size("mem=")?,
            vmem: size("vmem=")?,
        };
        let count = part.split(':').next().and_then(|count| count.parse().ok());
        for vnodes in groups.by_ref().take(count.unwrap_or(1)) {
            if vnodes.iter().all(|vnode| vnode.ngpus == 0) {
                vnodes[0].ngpus = ngpus.into();
            }
            let granted = memory_of(vnodes);
            let either = |granted, asked| if granted > 0 { granted } else { asked };
            // The vnodes in one pair of parentheses are on one host, so the first can carry the
            // memory of them all.
            vnodes
                .iter_mut()
                .for_each(|vnode| vnode.memory = Share::default());
            vnodes[0].memory = Share {
                mem: either(granted.mem, asked.mem),
                vmem: either(granted.vmem, asked.vmem),
            };
        }
    }
    Ok(())
}

/// Sets the host of each vnode that isn't called `HOST` or `HOST[N]`. A vnode can have any name,
/// and then only `exec_host` tells its host.
fn name_hosts(chunks: &mut [Chunk], exec_host: &str) {
    let hosts: Vec<_> = exec_host
        .split('+')
        .filter_map(|entry| entry.trim().split(['/', ':']).next())
        .collect();
    let groups = chunks.chunk_by_mut(|_, next| !next.is_first);
    let groups: Vec<_> = groups.collect();
    let is_named =
        |(vnodes, host): (&&mut [Chunk], &&str)| vnodes.iter().all(|it| it.host == *host);
    let is_done = groups.iter().zip(&hosts).all(is_named);
    if is_done || exec_host.is_empty() || groups.len() != hosts.len() {
        return;
    }
    let known: HashSet<_> = hosts.iter().map(|host| short_name(host)).collect();
    for (vnodes, host) in groups.into_iter().zip(hosts) {
        for chunk in vnodes
            .iter_mut()
            .filter(|chunk| !known.contains(&short_name(&chunk.host)))
        {
            chunk.host = host.to_owned();
        }
    }
}

/// Splits the text at each `+` outside quotes. The quoted value of a string resource can contain a
/// `+`.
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
    fn memory_that_only_the_request_shows_goes_to_its_chunks() {
        let mut chunks =
            parse("(a:ncpus=1)+(b[0]:ncpus=1+b[1]:ncpus=1)+(c:mem=1kb)+(d:ncpus=1)").unwrap();
        add_from_select(
            &mut chunks,
            "2:ncpus=1:vmem=2kb+1:mem=1kb:vmem=9kb+ncpus=1:ngpus=2",
        )
        .unwrap();
        assert_eq!([chunks[3].ngpus, chunks[4].ngpus], [0, 2]);
        assert_eq!(chunks[3].memory.vmem, 9 << 10);
        assert_eq!(
            chunks
                .iter()
                .map(|chunk| chunk.memory.resident())
                .collect::<Vec<_>>(),
            [2048, 2048, 0, 1024, 0]
        );
    }

    #[test]
    fn a_chunk_is_on_the_host_of_its_mom_and_on_that_of_its_name() {
        let mut chunks = parse("(left:ncpus=1)+(n2[0]:ncpus=1)").unwrap();
        name_hosts(&mut chunks, "n1.site:15002/0+n2-ib.site:15002/0");
        let on = |host| Vec::from_iter(chunks.iter().map(|chunk| chunk.is_on(host)));
        assert_eq!([on("n1"), on("n2")], [[true, false], [false, true]]);
    }

    #[test]
    fn chunks_and_numa_vnodes_give_their_hosts_amounts() {
        let chunks =
            parse("(n1:ncpus=1:mem=100kb:tag=\"a+b\")+(h[0]:ncpus=24+h[1]:mem=1kb)").unwrap();
        let amounts: Vec<_> = chunks
            .iter()
            .map(|chunk| (chunk.host.as_str(), chunk.ncpus, chunk.memory.mem))
            .collect();
        assert_eq!(amounts, [("n1", 1, 102_400), ("h", 24, 0), ("h", 0, 1024)]);
        let sizes = parse("(a:vmem=2kb)+(b:vmem=2kb:mem=1kb)+(c:mem=1kb:vmem=2kb)").unwrap();
        assert_eq!(
            sizes
                .iter()
                .map(|chunk| chunk.memory.resident())
                .collect::<Vec<_>>(),
            [2048, 1024, 1024]
        );
        for text in [
            "",
            "(n:ncpus=x)",
            "(n:ncpus=1)+",
            "(n:ncpus=4000000000)",
            "(n:mem=lots)",
            "(n:vmem=lots)",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
