//! Opens the files that users name on the command line. A file can be plain, or compressed with
//! gzip, bzip2 or xz. Limits on its size keep a wrong or endless input from using up the host's
//! memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::Result;
use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

use super::process::own_allocated_kb;
use crate::{problem::ErrorKind, text};

const CHUNK_BYTES: usize = 256 << 10;
const MAX_BYTES: u64 = 16 << 30;
const MAX_LINES: usize = 50_000_000;
const MAX_REPEATED_BYTES: usize = 16 << 20;
const MAX_MEMORY_KB: u64 = 1 << 20;
/// The memory allowed for unpacking xz. A file made with `xz -9` needs 65 MiB.
const MAX_XZ_MEMORY_KB: u32 = 256 << 10;
/// An input with more damaged records than this is taken to be the wrong kind of file.
pub const MAX_DAMAGED: usize = 100_000;

const GZIP: &[u8] = b"\x1f\x8b";
const BZIP2: &[u8] = b"BZh";
const XZ: &[u8] = b"\xfd7zXZ\0";
/// Packed formats that we recognise but don't unpack. Each row has the offset of the format's magic
/// bytes, those bytes, the format's name, and the command that unpacks it.
const PACKINGS: [(usize, &[u8], &str, &str); 10] = [
    (0, GZIP, "gzip twice", "zcat"),
    (0, XZ, "xz on top of another packing", "xzcat"),
    (0, BZIP2, "bzip2 on top of another packing", "bzcat"),
    (0, b"\x28\xb5\x2f\xfd", "zstd", "zstdcat"),
    (0, b"\x50\x2a\x4d\x18", "zstd", "zstdcat"),
    (0, b"\x04\x22\x4d\x18", "lz4", "lz4cat"),
    (0, b"\x1f\x9d", "compress", "zcat"),
    (0, b"PK\x03\x04", "zip", "unzip -p"),
    (0, b"7z\xbc\xaf", "7-Zip", "7z e -so"),
    (257, b"ustar", "tar", "tar -xOf"),
];

/// Opens a file, or standard input for `-`. Returns the name to use in messages, and the text as
/// UTF-8. `kind` tells the user what the command expects, such as "an accounting log".
pub fn open(path: &Path, kind: &str) -> Result<(String, impl BufRead + use<>)> {
    let is_stdin = path == Path::new("-");
    let name = match is_stdin {
        true => "standard input".to_owned(),
        false => path.display().to_string(),
    };
    let unreadable = |error| {
        ErrorKind::Input.error(
            format!("can't read {name}: {error}"),
            format!("give {kind}, or - for standard input"),
        )
    };
    let bytes: Box<dyn Read> = match is_stdin {
        true => Box::new(io::stdin().lock()),
        false => Box::new(File::open(path).map_err(unreadable)?),
    };
    let mut input = Limited::new(bytes);
    let start = input.fill_buf().map_err(unreadable)?;
    if start.starts_with(GZIP) {
        input = Limited::new(Box::new(MultiGzDecoder::new(input)));
    } else if start.starts_with(BZIP2) {
        input = Limited::new(Box::new(MultiBzDecoder::new(input)));
    } else if start.starts_with(XZ) {
        let unpacked = XzReader::new_mem_limit(input, true, MAX_XZ_MEMORY_KB);
        input = Limited::new(Box::new(unpacked));
    }
    // An error here is kept, and returned when the caller reads. Only the caller knows whether the
    // rest of the input can be left out.
    input.fill();
    let has_mark = |&&(at, mark, ..): &&(usize, &[u8], &str, &str)| {
        (input.chunk.get(at..)).is_some_and(|rest| rest.starts_with(mark))
    };
    if let Some((.., packing, command)) = PACKINGS.iter().find(has_mark) {
        let file = text::shell_word(&path.to_string_lossy());
        return Err(ErrorKind::Input.error(
            format!("{name} is packed with {packing}, and only gzip, bzip2 and xz are read"),
            format!("pipe it in with {command} {file}, and give - as the file"),
        ));
    }
    let text = BufReader::with_capacity(1 << 16, text::decode(input));
    Ok((name, text))
}

/// Whether reading stopped at one of our limits, rather than because the file is damaged.
pub fn is_past_limit(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::FileTooLarge
}

/// The error for an input that has passed a limit. `cause` names the limit.
pub fn too_large(source: &str, cause: impl std::fmt::Display) -> anyhow::Error {
    ErrorKind::Input.error(
        format!("{source}: {cause}"),
        "see that it is the right input, and give less of it at a time",
    )
}

/// A reader that passes its input on in chunks, and fails once the input passes a limit.
struct Limited {
    input: Box<dyn Read>,
    chunk: Vec<u8>,
    /// How many bytes of `chunk` the caller has read.
    position: usize,
    /// How the input ended, once it has. An error is kept here until the caller has read the bytes
    /// that came before it.
    end: Option<io::Result<()>>,
    chunks: u64,
    lines: usize,
    repeated_bytes: usize,
}

impl Limited {
    fn new(input: Box<dyn Read>) -> Self {
        Self {
            input,
            chunk: Vec::with_capacity(CHUNK_BYTES),
            position: 0,
            end: None,
            chunks: 0,
            lines: 0,
            repeated_bytes: 0,
        }
    }

    fn fill(&mut self) {
        if self.position < self.chunk.len() || self.end.is_some() {
            return;
        }
        self.chunk.clear();
        self.position = 0;
        let mut next = self.input.by_ref().take(CHUNK_BYTES as u64);
        let read = next.read_to_end(&mut self.chunk);
        self.end = match (read, self.passed_limit()) {
            (_, Some(limit)) => Some(Err(io::Error::new(io::ErrorKind::FileTooLarge, limit))),
            (Ok(CHUNK_BYTES), None) => None,
            (read, None) => Some(read.map(drop)),
        };
    }

    /// Counts the new chunk, and names the limit that the input has passed, if any. The checks for
    /// repetition and for memory are slow, so they run only for some chunks.
    ///
    /// Memory has a limit of its own, because one short record can stand for many hosts or jobs.
    fn passed_limit(&mut self) -> Option<&'static str> {
        self.chunks += 1;
        self.lines += memchr::memchr_iter(b'\n', &self.chunk).count();
        if self.repeated_bytes > 0 || self.chunks.is_multiple_of(32) {
            self.repeated_bytes = match repeats_itself(&self.chunk) {
                true => self.repeated_bytes + self.chunk.len(),
                false => 0,
            };
        }
        if (self.chunks - 1) * CHUNK_BYTES as u64 + self.chunk.len() as u64 > MAX_BYTES {
            Some("it is larger than the limit of 16 GiB")
        } else if self.lines > MAX_LINES {
            Some("it has more than the limit of 50,000,000 lines")
        } else if self.repeated_bytes > MAX_REPEATED_BYTES {
            Some("it repeats the same text for more than the limit of 16 MiB")
        } else if self.chunks % 4 == 1 && own_allocated_kb() > Some(MAX_MEMORY_KB) {
            Some("the input so far needs more than the limit of 1 GiB of memory")
        } else {
            None
        }
    }
}

impl BufRead for Limited {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill();
        match (&self.chunk[self.position..], &self.end) {
            ([], Some(Err(error))) => Err(io::Error::new(error.kind(), error.to_string())),
            (bytes, _) => Ok(bytes),
        }
    }

    fn consume(&mut self, length: usize) {
        self.position += length;
    }
}

impl Read for Limited {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Whether the chunk's first half occurs again in the chunk, as it does in the output of `yes`.
fn repeats_itself(chunk: &[u8]) -> bool {
    chunk.len() > 1 && memchr::memmem::find(&chunk[1..], &chunk[..chunk.len() / 2]).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_ends_the_input_after_the_bytes_before_it() {
        let limited = || Limited::new(Box::new(io::repeat(b'\n').take(3 << 20)));
        let (chunks, lines) = (MAX_BYTES / CHUNK_BYTES as u64, MAX_LINES);
        let repeated_bytes = MAX_REPEATED_BYTES;
        for (mut input, limit) in [
            (
                Limited {
                    chunks,
                    ..limited()
                },
                "16 GiB",
            ),
            (Limited { lines, ..limited() }, "50,000,000 lines"),
            (
                Limited {
                    repeated_bytes,
                    ..limited()
                },
                "repeats",
            ),
        ] {
            let mut bytes = Vec::new();
            let error = input.read_to_end(&mut bytes).unwrap_err();
            assert!(is_past_limit(&error) && error.to_string().contains(limit));
            assert_eq!(bytes.len(), CHUNK_BYTES);
        }
        assert_eq!(io::copy(&mut limited(), &mut io::sink()).unwrap(), 3 << 20);
    }

    #[test]
    fn records_that_differ_only_in_their_ids_are_no_repetition() {
        let records: String = (0..99).map(|id| format!("job {id} has ended\n")).collect();
        assert!(!repeats_itself(records.as_bytes()));
        assert!(repeats_itself(&records.repeat(3).as_bytes()[7..]));
        assert!(own_allocated_kb() > Some(0));
    }
}
