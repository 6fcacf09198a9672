//! OpenPBS's `exec_vnode`, which holds the amounts:
//! `(n1:ncpus=1:mem=100mb)+(h[0]:ncpus=24+h[1]:ncpus=24)`.

use std::collections::HashSet;

use anyhow::{Context, Result};
use cpusetctl_linux::problem::ErrorKind;

use super::{Attributes, Share, parse_size, same_host, short_name};

/// What OpenPBS has granted to one run of a job. Its hook and its `qstat` both tell all of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Vnodes {
    pub exec_vnode: String,
    /// It names the host of each pair of brackets. Empty if the source lacks it.
    pub exec_host: String,
    pub place: String,
    /// `schedselect`; empty if the source lacks it.
    pub select: String,
    /// 0 if the source lacks it.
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

    /// As qsub takes it after `-l`. Empty if the source lacks it.
    pub fn request(&self) -> String {
        match self.select.as_str() {
            "" => String::new(),
            select => format!("select={select}"),
        }
    }

    pub fn chunks(&self) -> Result<Vec<Chunk>> {
        let mut chunks = parse(&self.exec_vnode)?;
        add_unscheduled(&mut chunks, &self.select)?;
        name_hosts(&mut chunks, &self.exec_host);
        Ok(chunks)
    }

    pub fn chunks_on(&self, host: &str) -> Result<Vec<Chunk>> {
        let mut chunks = self.chunks()?;
        chunks.retain(|chunk| chunk.is_on(host));
        Ok(chunks)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub vnode: String,
    pub host: String,
    /// The N of a NUMA vnode.
    pub index: Option<usize>,
    pub ncpus: usize,
    pub memory: Share,
    pub ngpus: usize,
    /// It is the first vnode in its brackets, which hold one chunk of the request.
    is_first: bool,
}

impl Chunk {
    /// By its vnode's name too, since a mom can be known by another name than its node.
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
        ErrorKind::Input.error(
            format!("bad exec_vnode chunk \"{part:.80}\": {cause}"),
            "write it as qstat -f does, such as (n1:ncpus=2)",
        )
    };
    parts(text)
        .map(|part| chunk(part).map_err(|cause| refuse(part, cause)))
        .collect()
}

/// `exec_vnode` has only the resources that the scheduler is set to count, and by default `vmem` and
/// `ngpus` are none. Its brackets are in the order of `select`: `2:ncpus=1:vmem=1gb+1:ncpus=4`.
fn add_unscheduled(chunks: &mut [Chunk], select: &str) -> Result<()> {
    let mut brackets = chunks.chunk_by_mut(|_, next| !next.is_first);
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
        for vnodes in brackets.by_ref().take(count.unwrap_or(1)) {
            if vnodes.iter().all(|vnode| vnode.ngpus == 0) {
                vnodes[0].ngpus = ngpus.into();
            }
            let granted = memory_of(vnodes);
            let either = |granted, asked| if granted > 0 { granted } else { asked };
            // The vnodes in one pair of brackets are on one host, so the first can stand for all.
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

/// A vnode can have any name. One that isn't `HOST` or `HOST[N]` gets its host from `exec_host`.
fn name_hosts(chunks: &mut [Chunk], exec_host: &str) {
    let hosts: Vec<_> = exec_host
        .split('+')
        .filter_map(|entry| entry.trim().split(['/', ':']).next())
        .collect();
    let brackets = chunks.chunk_by_mut(|_, next| !next.is_first);
    let brackets: Vec<_> = brackets.collect();
    if exec_host.is_empty() || brackets.len() != hosts.len() {
        return;
    }
    let known: HashSet<_> = hosts.iter().map(|host| short_name(host)).collect();
    for (vnodes, host) in brackets.into_iter().zip(hosts) {
        for chunk in vnodes
            .iter_mut()
            .filter(|chunk| !known.contains(&short_name(&chunk.host)))
        {
            chunk.host = host.to_owned();
        }
    }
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
    fn memory_that_only_the_request_shows_goes_to_its_chunks() {
        let mut chunks =
            parse("(a:ncpus=1)+(b[0]:ncpus=1+b[1]:ncpus=1)+(c:mem=1kb)+(d:ncpus=1)").unwrap();
        add_unscheduled(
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
