//! Prints the commands' text, tables and JSON.

use std::{
    cell::Cell,
    io::{self, BufWriter, ErrorKind, IsTerminal, Write},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem,
    sys::{
        Deadline,
        background::{self, Background},
    },
    text::{self, printable},
};
use serde::Serialize;
use serde_json::json;
use tabwriter::TabWriter;

use crate::doctor::Verdict;

thread_local! {
    /// The JSON that `finish_json` has yet to print.
    static RESULT: Cell<Option<String>> = const { Cell::new(None) };
}

/// Prints to standard output. It is no error if the reader has gone, as `head` does when it has
/// seen enough.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    written(out.write_all(text.as_bytes()).and_then(|()| out.flush()))
}

fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("can't write to standard output"),
    }
}

/// Returns a line for each damaged record that was left out of the input.
pub fn damage_lines(damage: &[String]) -> String {
    let line = |place: &String| format!("damaged: {}\n", printable(place));
    damage.iter().map(line).collect()
}

/// Returns a line for each remark, and a line for its cure.
pub fn remark_lines(remarks: &[Verdict]) -> String {
    let lines = |remark: &Verdict| {
        let cure = printable(remark.cure.as_deref().unwrap_or(""));
        format!(
            "note: {}\n  mend it with: {cure}\n",
            printable(&remark.detail)
        )
    };
    remarks.iter().map(lines).collect()
}

/// Prints lines for the job's owner. The mom connects a hook's standard output to the job's output.
pub fn tell_owner(lines: &[String]) {
    if !lines.is_empty() {
        write_to_jobs_output(io::stdout().as_fd(), &(lines.join("\n") + "\n"));
    }
}

/// Prints an error for the job's owner. The mom connects a hook's standard error to the job's too.
pub fn complain_to_owner(message: &str) {
    write_to_jobs_output(io::stderr().as_fd(), &format!("cpusetctl: {message}\n"));
}

/// Writes from a child process, and waits only briefly for the child. A job's output can be a full
/// pipe, a stopped terminal, or a file on a disk that hangs. The job has to start or end even if
/// its owner can't be told.
fn write_to_jobs_output(output: BorrowedFd, text: &str) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let writer = Background::start(Some(output), || {
        background::die_after(PATIENCE);
        let _ = print(text);
    });
    let _ = writer.map(|writer| writer.wait(Deadline::after(PATIENCE)));
}

/// Prints an error. A failure to print is ignored, because the exit status still tells of the
/// error.
pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "cpusetctl: {message}");
}

/// Sets a command's JSON result. `finish_json` prints the result later, because the command can
/// still fail and add an error to it.
pub fn json(body: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        version: u32,
        #[serde(flatten)]
        body: &'a T,
    }
    RESULT.set(Some(text::json(&Versioned { version: 1, body })?));
    Ok(())
}

/// A JSON result that is too large to hold in memory. Each list is printed as it is added.
pub struct LongJson(BufWriter<io::StdoutLock<'static>>);

impl LongJson {
    pub fn start() -> Self {
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        // This can't fail, because it only fills the buffer.
        let _ = out.write_all(br#"{"version":1"#);
        RESULT.set(Some("}".to_owned()));
        Self(out)
    }

    /// Prints a field whose value is a list. Each of `items` is JSON already.
    pub fn list(
        &mut self,
        name: &str,
        items: impl Iterator<Item = serde_json::Result<String>>,
    ) -> Result<()> {
        let write = || {
            write!(self.0, ",\"{name}\":[")?;
            for (index, item) in items.enumerate() {
                write!(self.0, "{}{}", if index > 0 { "," } else { "" }, item?)?;
            }
            write!(self.0, "]")?;
            self.0.flush()
        };
        written({ write }())
    }

    /// Ends the result with the fields of `rest`, which `finish_json` prints later.
    pub fn finish(self, rest: &impl Serialize) -> Result<()> {
        RESULT.set(Some(text::json(rest)?.replacen('{', ",", 1)));
        Ok(())
    }
}

/// Prints the one object of a call with `--json`: its result, its failure, or both.
pub fn finish_json(failure: Option<&anyhow::Error>) -> Result<()> {
    let mut object = RESULT.take().unwrap_or(r#"{"version":1}"#.to_owned());
    if let Some(error) = failure {
        let (kind, message) = (problem::json_kind(error), text::cause(error));
        let fields = json!({ "kind": kind, "message": message, "cure": text::cure(error) });
        object.pop();
        object += &format!(",\"error\":{}}}", text::json(&fields)?);
    }
    print(&(object + "\n"))
}

/// Colour on a terminal, and plain text in a pipe.
#[derive(Clone, Copy)]
pub struct Ink(bool);

impl Ink {
    pub fn for_stdout() -> Self {
        let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self(io::stdout().is_terminal() && !declined)
    }

    /// `style` is the inside of an ANSI sequence, such as `1;31`.
    pub fn paint(self, style: &str, text: &str) -> String {
        let text = printable(text);
        if self.0 && !style.is_empty() {
            format!("\x1b[{style}m{text}\x1b[0m")
        } else {
            text
        }
    }
}

pub const ALARM: &str = "1;31";

/// Lines up `rows` in columns. Each cell must already have passed `printable` or `Ink::paint`.
pub fn table(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Result<String> {
    let mut table = TabWriter::new(Vec::new()).minwidth(0).ansi(true);
    if !header.is_empty() {
        writeln!(table, "{header}")?;
    }
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    let text = String::from_utf8(table.into_inner()?)?;
    Ok(text
        .lines()
        .flat_map(|line| [line.trim_end(), "\n"])
        .collect())
}

/// A table's cell for a figure, which says `unknown` if there is none.
pub fn known<T>(figure: Option<T>, spell: impl FnOnce(T) -> String) -> String {
    figure.map_or("unknown".to_owned(), spell)
}

/// A table's cell for a value, which says `-` if the value is empty.
pub fn cell(value: &impl ToString) -> String {
    Some(printable(&value.to_string()))
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".to_owned())
}
