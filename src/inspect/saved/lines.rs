//! Cuts the input into lines, without what mail and ticket systems put round them.

use std::io::{self, BufRead};

/// `qstat -x` prints one line for a whole cluster. Such a line is handed on in pieces of about this
/// size, each of which ends with a tag or an object where it can.
pub const PIECE_BYTES: usize = 1 << 20;
const ESCAPE: u8 = 0x1b;
const TAB_WIDTH: usize = 8;

pub struct Line<'a> {
    /// Trimmed.
    pub text: &'a str,
    pub indent: usize,
    /// It goes on from the piece before.
    pub is_continued: bool,
    pub number: usize,
    /// No client prints that byte.
    pub has_nul: bool,
}

pub struct Lines<R> {
    input: R,
    bytes: Vec<u8>,
    text: String,
    finished_lines: usize,
    is_continued: bool,
    /// Bytes read so far.
    pub position: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            bytes: Vec::new(),
            text: String::new(),
            finished_lines: 0,
            is_continued: false,
            position: 0,
        }
    }

    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        let (number, is_continued) = (self.finished_lines + 1, self.is_continued);
        let last = self.read_piece()?;
        self.position += self.bytes.len() as u64;
        self.finished_lines += usize::from(last == Some(b'\n'));
        self.is_continued = !matches!(last, Some(b'\n' | b'\r'));
        if self.bytes.is_empty() {
            return Ok(None);
        }
        // No early exit, so that the compiler can check many bytes at once.
        let is_plain = !self.bytes.iter().fold(false, |odd, &byte| {
            odd | (byte >= 0x80) | (byte == ESCAPE) | (byte == 0)
        });
        let text = match str::from_utf8(&self.bytes) {
            Ok(text) if is_plain => text,
            _ => {
                // Web pages turn blanks into no-break spaces, and files that are joined keep their
                // byte-order marks.
                self.text = uncoloured(
                    &String::from_utf8_lossy(&self.bytes)
                        .replace('\u{a0}', " ")
                        .replace('\u{feff}', ""),
                );
                &self.text
            }
        };
        let text = if is_continued { text } else { unquoted(text) };
        let blanks = text.bytes().take_while(|byte| matches!(byte, b' ' | b'\t'));
        let indent = blanks
            .map(|byte| if byte == b'\t' { TAB_WIDTH } else { 1 })
            .sum();
        Ok(Some(Line {
            text: text.trim_ascii(),
            indent,
            is_continued,
            number,
            has_nul: !is_plain && self.bytes.contains(&0),
        }))
    }

    /// Returns the last byte that it read.
    fn read_piece(&mut self) -> io::Result<Option<u8>> {
        self.bytes.clear();
        while self.bytes.len() < 2 * PIECE_BYTES {
            let available = self.input.fill_buf()?;
            let end = match self.bytes.len() < PIECE_BYTES {
                true => memchr::memchr2(b'\n', b'\r', available),
                false => available.iter().position(|byte| b"\n\r>}".contains(byte)),
            };
            let length = end.map_or(available.len(), |end| end + 1);
            self.bytes.extend_from_slice(&available[..length]);
            self.input.consume(length);
            if end.is_some() || length == 0 {
                break;
            }
        }
        Ok(self.bytes.last().copied())
    }
}

/// Without the `> > ` of a reply, and with the indentation that follows it.
fn unquoted(mut line: &str) -> &str {
    while let Some(rest) = line.trim_ascii_start().strip_prefix('>') {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

/// Without the colours that grep adds on a terminal. Any other escape stays, to be spelled out
/// later.
fn uncoloured(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let mut plain = parts.next().unwrap_or("").to_owned();
    for part in parts {
        match part
            .trim_start_matches(|character: char| character.is_ascii_digit() || character == ';')
            .strip_prefix(['m', 'K'])
        {
            Some(rest) => plain.push_str(rest),
            None => plain.extend(["\x1b[", part]),
        }
    }
    plain
}
