//! Cuts the input into lines, and removes what mail programs, web pages and terminals have added.

use std::io::{self, BufRead};

/// `qstat -x` prints a whole cluster on one line. Such a line is handed on in pieces of about this
/// size. Where possible, a piece ends at the end of an XML tag or of a JSON object.
pub const PIECE_BYTES: usize = 1 << 20;
const ESCAPE: u8 = 0x1b;
const TAB_WIDTH: usize = 8;

pub struct Line<'a> {
    /// The line without the blanks around it.
    pub text: &'a str,
    pub indent: usize,
    /// This is a later piece of a very long line.
    pub is_continued: bool,
    pub number: usize,
    /// The line contains a NUL byte, which no client prints.
    pub has_nul: bool,
}

pub struct Lines<R> {
    input: R,
    bytes: Vec<u8>,
    text: String,
    finished_lines: usize,
    is_continued: bool,
    /// The number of bytes read so far.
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
        // `fold` has no early exit, which lets the compiler check many bytes at once.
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

    /// Reads the next line or piece into `bytes`, and returns its last byte.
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

/// Removes the `> > ` that a mail reply puts in front of a line. The indentation after it stays.
fn unquoted(mut line: &str) -> &str {
    while let Some(rest) = line.trim_ascii_start().strip_prefix('>') {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

/// Removes the colours that grep adds on a terminal. Any other escape sequence stays, and is made
/// harmless when it is printed.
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
