//! Reads the table of OpenPBS's `pbsnodes -aSj`. It has a row for each host or vnode, with free and
//! total amounts.

use std::collections::HashSet;

use anyhow::anyhow;

use super::{Kind, Line, Saved};

pub const WITHOUT_JOBS: &str = "pbsnodes -S shows no jobs without -j";
/// Without `-L`, pbsnodes cuts a name at this length.
const NAME_WIDTH: usize = 15;

#[derive(Default)]
pub struct Reader {
    /// The names in this table that fill their column. If such a name comes twice, it has been cut.
    long_names: HashSet<String>,
    /// The number of the line after the last heading or row.
    next_row: Option<usize>,
}

impl Reader {
    /// Returns whether the line was a heading or a row.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        // Every line of `qstat -f` comes through here too, so turn those away quickly.
        if line.text.contains('=') {
            return false;
        }
        // A size below 1,000 bytes contains blanks, as in `0 b/0 b`. Drop its unit, so that it
        // makes one cell like any other size.
        let words = line.text.split_whitespace().enumerate();
        let cells = words.filter(|&(at, word)| at < 6 || word != "b" && !word.starts_with("b/"));
        let cells: Vec<_> = cells.map(|(_, word)| word).take(10).collect();
        let is_count = |cell: &str| cell.parse::<u32>().is_ok();
        let is_in_table = self.next_row == Some(line.number);
        match cells[..] {
            ["vnode", "state", "OS", ..] => saved.unread = Some(WITHOUT_JOBS),
            ["vnode", "state", "njobs", ..] => self.long_names.clear(),
            [dashes, ..] if is_in_table && dashes.starts_with("-----") => {}
            [name, state, all, running, suspended, _, cpus, _, gpus, jobs]
                if [all, running, suspended].into_iter().all(is_count) && gpus.contains('/') =>
            {
                let fields = [
                    ("name", name),
                    ("State", state),
                    ("ncpus f/t", cpus),
                    ("ngpus f/t", gpus),
                    ("jobs", jobs),
                ];
                if name.len() == NAME_WIDTH && !self.long_names.insert(name.to_owned()) {
                    saved.reject(&anyhow!("the name {name} is cut short: add -L to pbsnodes"));
                } else {
                    saved.add(Kind::Node, fields.into_iter().collect());
                }
            }
            [name, state, ref rest @ ..]
                if is_state(state)
                    && rest.iter().take(3).all(|cell| is_count(cell))
                    && (is_in_table || rest.len() > 3) =>
            {
                saved.reject(&anyhow!("the row of {name:.80} is cut short or misshapen"));
            }
            _ => return false,
        }
        self.next_row = Some(line.number + 1);
        true
    }
}

/// Whether the cell starts like one of the states that OpenPBS gives a vnode.
fn is_state(cell: &str) -> bool {
    const STARTS: &str = "free job- busy offline down Stale state-unknown resv- provisioning wait- \
        maintenance initializing unresolvable sleep <various>";
    STARTS.split(' ').any(|start| cell.starts_with(start))
}
