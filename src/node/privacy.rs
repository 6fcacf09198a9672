//! What users can learn about each other's jobs: the setting `show_other_users`.

use anyhow::Result;

use crate::{
    Node, history,
    store::Cache,
    sys::{Deadline, syslog},
};

/// Closes or opens the records and the history that are already there, after an upgrade or a change
/// of the setting. Otherwise it costs one read. A failure is logged, and the next call tries again.
pub fn follow_setting(node: &Node) {
    let wanted = node.settings.show_other_users;
    if node.store.recall(Cache::Privacy) == Some(wanted) {
        return;
    }
    let deadline = Deadline::after(history::writer::PATIENCE);
    let remember = || node.store.remember(Cache::Privacy, &wanted);
    match rewrite_records(node, deadline).and_then(|()| history::writer::arrange(node, remember)) {
        Ok(child) => _ = child.wait(deadline),
        Err(error) => syslog::warning(&format!("show_other_users has to wait: {error:#}")),
    }
}

fn rewrite_records(node: &Node, deadline: Deadline) -> Result<()> {
    let gate = node.lock(deadline)?;
    for id in node.store.recorded_ids()? {
        gate.read_locked(&id)?.amend_record(|_| {})?;
    }
    Ok(())
}
