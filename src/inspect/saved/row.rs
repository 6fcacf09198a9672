//! Reads one row of `qstat`'s tables. A job's name can contain blanks, so the columns after the
//! name are recognised by their shape and not by their position.

use anyhow::{Context, Result};
use cpusetctl_pbs::{Asked, Detail, ExecHost, Flavor, Job, JobId, asked::Way, parse_state};

/// The columns of `qstat -a`: id, user, queue, name, session, nodes, tasks, memory, time limit,
/// state and elapsed time.
pub const COLUMNS: usize = 11;
pub const NONE: &str = "--";
/// The column for a job's name has room for at most this many words.
const MOST_WORDS_IN_NAME: usize = 16;

pub struct Cells {
    pub job: Job,
    /// With `qstat -1`, the job's hosts and its comment are on the same line as the job.
    pub hosts: Option<String>,
    pub comment: String,
}

/// Whether the text looks like the start of a row: an id, three names and three numbers.
pub fn is_start(text: &str) -> bool {
    let mut cells = text.split_whitespace();
    cells.next().is_some_and(is_id)
        && cells.skip(3).take(3).filter(|cell| is_number(cell)).count() == 3
}

/// Whether the line's first word is a job's id with its server.
pub fn starts_with_id(text: &str) -> bool {
    let first = text.split_whitespace().next().unwrap_or("");
    let id = first.trim_end_matches('*').parse::<JobId>();
    id.is_ok_and(|id| id.server().starts_with(char::is_alphabetic))
}

/// Returns `None` if the line isn't a row.
pub fn parse(text: &str, flavor: Flavor) -> Option<Result<Cells>> {
    if !text.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let cells: Vec<_> = text.split_whitespace().collect();
    // Whether the cells from `at` on look like nodes, tasks, memory, time limit, state and elapsed
    // time.
    let has_figures_at = |&at: &usize| {
        matches!(cells.get(at..at + 6), Some(&[nodes, tasks, _, limit, state, _])
            if is_number(nodes) && is_number(tasks) && is_time(limit) && is_state(state))
    };
    let with_name =
        (5..5 + MOST_WORDS_IN_NAME).find(|at| has_figures_at(at) && is_number(cells[at - 1]));
    // A row of Torque's `qstat -R` has neither a name nor a session.
    let without_name = || Some(3).filter(|at| cells.len() >= 12 && has_figures_at(at));
    match (with_name.or_else(without_name), &cells[..]) {
        (Some(at), _) => Some(parse_wide(&cells, at, flavor)),
        (None, &[id, _, .., user, used, state, queue])
            // Torque can be set to leave the server out of ids.
            if (is_id(id) || id.parse::<JobId>().is_ok()) && is_state(state) && is_time(used) =>
        {
            Some(
                job(id, [user, queue, state], Detail::Brief).map(|job| Cells {
                    job,
                    hosts: None,
                    comment: String::new(),
                }),
            )
        }
        _ => None,
    }
}

fn job(id: &str, [user, queue, state]: [&str; 3], detail: Detail) -> Result<Job> {
    let is_whole = id.contains('.') || !id.ends_with('*');
    let parsed = id.trim_end_matches('*').parse().ok().filter(|_| is_whole);
    let mut job = Job::new(parsed.with_context(|| {
        format!("the id {id:.40} is cut short: add -w to qstat, or use qstat -f")
    })?);
    (job.detail, job.user, job.queue) = (detail, user.into(), queue.into());
    (job.state, job.state_letter) = (parse_state(state), state.into());
    Ok(job)
}

/// Reads a row of `qstat -a` or a similar table. `at` is the column with the number of nodes.
fn parse_wide(cells: &[&str], at: usize, flavor: Flavor) -> Result<Cells> {
    let mut job = job(cells[0], [cells[1], cells[2], cells[at + 4]], Detail::Table)?;
    job.session = cells[at - 1].parse().ok();
    job.asked = Some(asked(cells[at], cells[at + 1], flavor));
    // With `-T`, the last column can be a day and an hour, such as `Tu 14`.
    let is_day = cells[at + 5].len() == 2 && cells[at + 5].starts_with(char::is_alphabetic);
    let more = if at == 3 { 3 } else { usize::from(is_day) };
    let rest = cells.get(at + 6 + more..).unwrap_or_default();
    let are_hosts = |cell: &&&str| {
        **cell == NONE || cell.contains('/') || rest.len() == 1 && cell.parse::<ExecHost>().is_ok()
    };
    let hosts = rest
        .first()
        .filter(are_hosts)
        .map(|&hosts| hosts.to_owned());
    let comment = rest[usize::from(hosts.is_some())..].join(" ");
    Ok(Cells {
        job,
        hosts,
        comment,
    })
}

/// Works out the CPUs that a job asked for, from its columns for nodes and tasks.
///
/// OpenPBS cuts a number that is too long, and puts `*` in place of two or more digits. So `10*` is
/// at least 1,000. It shows no tasks for `ncpus=0`. Torque shows no tasks where it can't count
/// them, and cuts a number without marking the cut.
fn asked(nodes: &str, tasks: &str, flavor: Flavor) -> Asked {
    let least = |cell: &str| {
        let number = cell.trim_end_matches('*').parse::<u32>().unwrap_or(0) as usize;
        if cell.ends_with('*') {
            number * 100
        } else {
            number
        }
    };
    let (nodes, cpus) = (least(nodes).max(1), least(tasks));
    if tasks.ends_with('*') {
        Asked {
            cpus,
            way: Way::AtLeast,
        }
    } else if flavor == Flavor::Torque && cpus < nodes {
        Asked {
            cpus: nodes,
            way: Way::AtLeast,
        }
    } else {
        Asked {
            cpus,
            way: Way::Other,
        }
    }
}

fn is_id(cell: &str) -> bool {
    cell.starts_with(|first: char| first.is_ascii_digit()) && cell.contains(['.', '*'])
}

fn is_number(cell: &str) -> bool {
    cell == NONE || cell.trim_end_matches('*').parse::<u32>().is_ok()
}

/// With `qstat -p` the cell is a percentage, which counts too.
fn is_time(cell: &str) -> bool {
    cell.bytes()
        .all(|byte| byte.is_ascii_digit() || b":-*%".contains(&byte))
}

fn is_state(cell: &str) -> bool {
    cell.len() == 1 && cell.starts_with(|letter: char| letter.is_ascii_uppercase())
}
