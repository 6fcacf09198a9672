//! Reads `qstat`'s tables, which have a row for each job. With `-n` the job's hosts follow its row,
//! and with `-s` its comment does.

use anyhow::{Context, anyhow};
use cpusetctl_pbs::{Detail, ExecHost, Flavor, Job};

use super::{
    Line, Saved, records,
    row::{self, COLUMNS, Cells, NONE},
};

#[derive(Default)]
pub struct Reader {
    row: Option<Row>,
    /// The start of a row that a mail program has wrapped.
    wrapped: Option<String>,
    flavor: Flavor,
    /// The number of the line after the last heading or row.
    next_row: Option<usize>,
}

struct Row {
    job: Job,
    indent: usize,
    hosts: Option<String>,
    last_length: usize,
}

impl Reader {
    /// Returns whether the line was a row, or was certainly a part of a row.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let is_part = self.read(line, saved);
        if is_part || line.text.starts_with("-----") && line.text.contains(" -") {
            self.next_row = Some(line.number + 1);
        }
        is_part
    }

    fn read(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let joined = |start: &String| row::parse(&format!("{start} {}", line.text), self.flavor);
        let mut found = (!line.is_continued)
            .then(|| row::parse(line.text, self.flavor))
            .flatten();
        if found.is_none() {
            found = self.wrapped.as_ref().and_then(joined);
            self.wrapped.take_if(|_| found.is_some());
        }
        if let Some(found) = found {
            self.finish(saved);
            match found {
                Ok(cells) => self.row = Some(Row::new(cells, line.indent)),
                Err(error) => saved.reject(&error),
            }
            return true;
        }
        if self.row.as_mut().is_some_and(|row| row.continue_with(line)) {
            return true;
        }
        self.finish(saved);
        let is_in_table = self.next_row == Some(line.number);
        if row::is_start(line.text) || is_in_table && row::starts_with_id(line.text) {
            self.wrapped = Some(line.text.to_owned());
            return true;
        }
        if line.text.starts_with("-----") && line.text.split_whitespace().count() == COLUMNS {
            // Until some `exec_host` has a `*`, only the width of the NDS column tells OpenPBS's
            // table from Torque's.
            let has_openpbs_columns = line
                .text
                .split_whitespace()
                .nth(5)
                .is_some_and(|dashes| dashes.len() < 5);
            self.flavor = if has_openpbs_columns {
                Flavor::OpenPbs
            } else {
                Flavor::Torque
            };
        }
        false
    }

    pub fn finish(&mut self, saved: &mut Saved) {
        if let Some(start) = self.wrapped.take() {
            saved.reject(&anyhow!("the row \"{start:.40}\" is cut short"));
        }
        let Some(Row { mut job, hosts, .. }) = self.row.take() else {
            return;
        };
        let hosts = hosts.filter(|hosts| hosts != NONE).unwrap_or_default();
        if hosts.contains('*') {
            self.flavor = Flavor::OpenPbs;
        }
        job.flavor = self.flavor;
        if !hosts.is_empty() {
            match hosts.parse().with_context(|| format!("job {}", job.id)) {
                Ok(exec_host) => job.exec_host = exec_host,
                Err(error) => return saved.reject(&error),
            }
        }
        read_layout(&mut job);
        saved.add_job(job);
    }
}

impl Row {
    fn new(
        Cells {
            job,
            hosts,
            comment,
        }: Cells,
        indent: usize,
    ) -> Self {
        let mut row = Self {
            job,
            indent,
            hosts,
            last_length: 0,
        };
        if !comment.is_empty() {
            row.job.comment = Some(comment.to_string());
        }
        row
    }

    /// Takes the line if it has the job's hosts or comment, and returns whether it did.
    fn continue_with(&mut self, line: &Line) -> bool {
        let (text, is_indented) = (line.text, line.indent > self.indent);
        let is_word = !text.contains(char::is_whitespace);
        if self.job.comment.is_some() || self.job.detail == Detail::Brief {
            return false;
        }
        match &mut self.hosts {
            // A bare name without indentation is more likely the first line of pbsnodes.
            None if is_word
                && (text == NONE
                    || text.contains(['/', '+'])
                    || is_indented && text.parse::<ExecHost>().is_ok())
                && !text.starts_with('/') =>
            {
                self.hosts = Some(text.to_owned());
            }
            Some(hosts)
                if is_word
                    && text != NONE
                    && (text.starts_with(['+', ','])
                        || hosts.ends_with(['+', ','])
                        || is_indented && self.last_length >= 70) =>
            {
                hosts.push_str(text);
            }
            _ if text.starts_with("cpuset ")
                || text == NONE
                || is_indented && !text.contains(" = ") =>
            {
                self.job.comment = Some(text.to_owned())
            }
            _ => return false,
        }
        self.last_length = text.len();
        true
    }
}

/// Reads the layout in the comment of a table's row. qstat can cut a comment at the table's width. A
/// layout's CPUs are known to be whole if the word `memset` follows them.
fn read_layout(job: &mut Job) {
    let text = job.comment.as_deref().unwrap_or("");
    job.published = text
        .split_once(" memset ")
        .map(|(cpus, _)| records::layout_in(cpus, &job.exec_host))
        .unwrap_or_default();
    job.layout_is_cut = job.published.is_empty()
        && text.starts_with("cpuset ")
        && text.contains(':')
        && text.len() >= 60;
    if job.published.is_empty() && !job.layout_is_cut {
        job.published = records::layout_in(text, &job.exec_host);
    }
}
