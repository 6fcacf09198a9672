//! `qstat -a`, `-an`, `-n1` and `-ns`: a row for each job, and its hosts and comment after it.

use anyhow::{Context, anyhow};

use super::{Line, Saved};
use crate::pbs::{Asked, Detail, ExecHost, Flavor, Job, asked::Way, comment};

/// Id, user, queue, name, session, nodes, tasks, memory, time, state and elapsed time.
const COLUMNS: usize = 11;
const NONE: &str = "--";

#[derive(Default)]
pub struct Reader {
    row: Option<Row>,
    /// The start of a row that a mail program has wrapped.
    wrapped: Option<String>,
    flavor: Flavor,
}

struct Row {
    job: Job,
    indent: usize,
    hosts: Option<String>,
    last_length: usize,
}

impl Reader {
    /// Whether the line was a row, or certainly a part of one.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let joined = self.wrapped.as_ref().and_then(|start| {
            parse_row(&Line {
                text: &format!("{start} {}", line.text),
                ..*line
            })
        });
        self.wrapped.take_if(|_| joined.is_some());
        if let Some(row) = joined.or_else(|| parse_row(line)) {
            self.finish(saved);
            self.row = Some(row);
            return true;
        }
        if self.row.as_mut().is_some_and(|row| row.go_on(line)) {
            return true;
        }
        self.finish(saved);
        if starts_row(line.text) {
            self.wrapped = Some(line.text.to_owned());
            return true;
        }
        if line.text.starts_with("-----") && line.text.split_whitespace().count() == COLUMNS {
            // Without a `*` in some exec_host, the width of the NDS column is all that tells the
            // two apart.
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
        saved.jobs.push(job);
    }
}

/// An id, three names and three numbers.
fn starts_row(text: &str) -> bool {
    let is_number = |cell: &&str| *cell == NONE || cell.parse::<u32>().is_ok();
    text.starts_with(|first: char| first.is_ascii_digit())
        && text
            .split_whitespace()
            .next()
            .is_some_and(|id| id.contains('.'))
        && text
            .split_whitespace()
            .skip(4)
            .take(3)
            .filter(is_number)
            .count()
            == 3
}

/// A job's name can hold blanks, so the columns after it are counted from the right.
fn parse_row(line: &Line) -> Option<Row> {
    if line.is_continued || !line.text.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let cells: Vec<_> = line.text.split_whitespace().collect();
    let is_state = |cell: &str| {
        cell.len() == 1 && cell.starts_with(|letter: char| letter.is_ascii_uppercase())
    };
    let is_time = |cell: &str| {
        cell.bytes()
            .all(|byte| byte.is_ascii_digit() || b":-*".contains(&byte))
    };
    let ends_row = |&end: &usize| {
        end >= COLUMNS
            && is_state(cells[end - 2])
            && is_time(cells[end - 1])
            && is_time(cells[end - 3])
    };
    let end = [cells.len(), cells.len() - 1].into_iter().find(ends_row)?;
    let mut job = Job::new(cells[0].trim_end_matches('*').parse().ok()?);
    job.detail = Detail::Table;
    (job.user, job.queue, job.state) = (cells[1].into(), cells[2].into(), cells[end - 2].into());
    job.session = cells[end - 7].parse().ok();
    job.asked = cells[end - 5].parse().ok().map(|cpus: u32| Asked {
        cpus: cpus as usize,
        way: Way::Other,
    });
    Some(Row {
        job,
        indent: line.indent,
        hosts: cells.get(end).map(|&hosts| hosts.to_owned()),
        last_length: 0,
    })
}

impl Row {
    fn go_on(&mut self, line: &Line) -> bool {
        let (text, is_indented) = (line.text, line.indent > self.indent);
        let is_word = !text.contains(char::is_whitespace);
        if self.job.comment.is_some() {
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
                self.take_comment(text)
            }
            _ => return false,
        }
        self.last_length = text.len();
        true
    }

    /// The comment is cut at the table's width. A layout's CPUs are whole if its `memset` has
    /// begun.
    fn take_comment(&mut self, text: &str) {
        self.job.published = text
            .split_once(" memset ")
            .map(|(cpus, _)| comment::read(cpus))
            .unwrap_or_default();
        self.job.layout_is_cut = self.job.published.is_empty()
            && text.starts_with("cpuset ")
            && text.contains(':')
            && text.len() >= 60;
        if self.job.published.is_empty() && !self.job.layout_is_cut {
            self.job.published = comment::read(text);
        }
        self.job.comment = Some(text.to_owned());
    }
}
