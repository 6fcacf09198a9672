//! OpenPBS's `pbsnodes -aSj`: a row for each host or vnode, with its free and total amounts.

use std::collections::HashSet;

use anyhow::anyhow;

use super::{Kind, Line, Saved};

pub const WITHOUT_JOBS: &str = "pbsnodes -S shows no jobs without -j";
/// Without `-L`, a name is cut at this length.
const NAME_WIDTH: usize = 15;

#[derive(Default)]
pub struct Reader {
    /// Those of this table that fill their column.
    long_names: HashSet<String>,
}

impl Reader {
    /// Whether the line was a heading or a row.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        // Every line of `qstat -f` comes through here too.
        if line.text.contains('=') {
            return false;
        }
        let cells: Vec<_> = line.text.split_whitespace().take(11).collect();
        let is_count = |cell: &str| cell.parse::<u32>().is_ok();
        match cells[..] {
            ["vnode", "state", "OS", ..] => saved.unread = Some(WITHOUT_JOBS),
            ["vnode", "state", "njobs", ..] => self.long_names.clear(),
            [
                name,
                state,
                all,
                running,
                suspended,
                memory,
                cpus,
                _,
                gpus,
                jobs,
            ] if [all, running, suspended].into_iter().all(is_count) && memory.contains('/') => {
                if name.len() == NAME_WIDTH && !self.long_names.insert(name.to_owned()) {
                    saved.reject(&anyhow!("the name {name} is cut short: add -L to pbsnodes"));
                    return true;
                }
                let fields = [
                    ("name", name),
                    ("State", state),
                    ("ncpus f/t", cpus),
                    ("ngpus f/t", gpus),
                    ("jobs", jobs),
                ];
                saved.add(Kind::Node, fields.into_iter().collect());
            }
            _ => return false,
        }
        true
    }
}
