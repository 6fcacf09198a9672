//! Keeps millions of runs in little memory, by compressing them until they are needed.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    marker::PhantomData,
    mem,
};

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use serde::{Serialize, de::DeserializeOwned};

use super::Line;

const BLOCK_BYTES: usize = 32 << 10;
/// Lines are spread over this many batches by their job's id. Only one batch is unpacked at a time.
const BATCHES: usize = 256;
const MOST_LINES: usize = 10_000_000;
const MOST_PACKED_BYTES: usize = 1 << 30;
/// This is about half a million lines. A batch only grows so large if they all belong to one job.
const MOST_BYTES_IN_BATCH: usize = 96 << 20;

/// A compressed list. Items can be added at its end, and read from its start.
pub struct Packed<T> {
    compressed: Vec<Box<[u8]>>,
    last_block: Vec<u8>,
    item: PhantomData<T>,
}

impl<T> Default for Packed<T> {
    fn default() -> Self {
        Self {
            compressed: Vec::new(),
            last_block: Vec::new(),
            item: PhantomData,
        }
    }
}

impl<T: Serialize + DeserializeOwned> Packed<T> {
    /// Adds an item. Returns the item's size before compression, and the size of the compressed
    /// block that it has completed, which is 0 for most items.
    pub fn push(&mut self, item: &T) -> (usize, usize) {
        let before = self.last_block.len();
        self.last_block = postcard::to_extend(item, mem::take(&mut self.last_block))
            .expect("a run has only fields that postcard can write");
        let plain = self.last_block.len() - before;
        if self.last_block.len() < BLOCK_BYTES {
            return (plain, 0);
        }
        // A copy of the exact size leaves no holes in the heap, as shrinking the buffer would.
        let block = Box::from(&compress_prepend_size(&self.last_block)[..]);
        self.last_block.clear();
        self.compressed.push(block);
        (plain, self.compressed.last().map_or(0, |block| block.len()))
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        const OURS: &str = "a block is as push has made it";
        let expand = |block: &[u8]| decompress_size_prepended(block).expect(OURS);
        let blocks = self.compressed.iter().map(move |block| expand(block));
        let blocks = blocks.chain([self.last_block.clone()]);
        blocks.flat_map(|block| {
            let mut unread = block.len();
            std::iter::from_fn(move || {
                let rest = Some(&block[block.len() - unread..]).filter(|rest| !rest.is_empty())?;
                let (item, rest) = postcard::take_from_bytes(rest).expect(OURS);
                unread = rest.len();
                Some(item)
            })
        })
    }
}

/// The lines that have been read. All lines of one job are in the same batch.
pub struct Runs {
    /// Each batch, with the size that its lines had before they were compressed.
    batches: Vec<(Packed<Line>, usize)>,
    count: usize,
    packed_bytes: usize,
    largest_batch: usize,
}

impl Default for Runs {
    fn default() -> Self {
        Self {
            batches: (0..BATCHES).map(|_| Default::default()).collect(),
            count: 0,
            packed_bytes: 0,
            largest_batch: 0,
        }
    }
}

impl Runs {
    pub fn push(&mut self, run: Line) {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&run.id);
        let (batch, bytes) = &mut self.batches[hash as usize % BATCHES];
        let (plain, packed) = batch.push(&run);
        *bytes += plain;
        self.count += 1;
        self.packed_bytes += packed;
        self.largest_batch = self.largest_batch.max(*bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Fails once there are more lines than may be kept.
    pub fn check_size(&self) -> Result<()> {
        let cause = if self.count > MOST_LINES || self.packed_bytes > MOST_PACKED_BYTES {
            "the input has more runs than the limit of 10,000,000 lines, or of 1 GiB when compressed"
        } else if self.largest_batch > MOST_BYTES_IN_BATCH {
            "the lines of one job take more than the limit of 96 MiB"
        } else {
            return Ok(());
        };
        let cure = "give fewer files, or pick runs with --since, --until, --user or --job";
        Err(ErrorKind::Input.error(cause, cure))
    }

    /// Each batch is freed as it is unpacked.
    pub fn into_batches(self) -> impl Iterator<Item = Vec<Line>> {
        let batches = self.batches.into_iter();
        batches.map(|(batch, _)| batch.iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(number: u64) -> Line {
        Line {
            id: format!("{}.s", number / 2).into(),
            ended: number,
            cpus: "0-3,8".parse().ok(),
            ..Line::default()
        }
    }

    #[test]
    fn a_list_of_many_blocks_comes_back_whole_and_in_order() {
        let mut packed = Packed::default();
        for number in 0..5000 {
            packed.push(&run(number));
        }
        assert!(packed.compressed.len() > 1);
        assert!(packed.iter().eq((0..5000).map(run)));
    }

    #[test]
    fn the_lines_of_one_job_share_a_batch() {
        let mut runs = Runs::default();
        (0..2000).map(run).for_each(|run| runs.push(run));
        let batches: Vec<_> = runs.into_batches().collect();
        assert_eq!(batches.concat().len(), 2000);
        for batch in batches {
            assert!(batch.chunks(2).all(|pair| pair[0].id == pair[1].id));
        }
    }

    #[test]
    fn one_job_without_end_is_refused() {
        let mut runs = Runs::default();
        let line = Line {
            request: Some("x".repeat(1 << 20)),
            ..run(0)
        };
        let kept = (0..200).take_while(|_| {
            runs.push(line.clone());
            runs.check_size().is_ok()
        });
        assert_eq!(kept.count(), 95);
    }
}
