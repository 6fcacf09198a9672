//! Applies the setting `show_other_users`, which says whether users can read about each other's
//! jobs.

use anyhow::Result;

use crate::{
    Node, history,
    store::Cache,
    sys::{Deadline, syslog},
};

/// Opens or closes the existing records and history to other users, if the setting has changed
/// since the last call. If it hasn't changed, this reads one small file. A failure is logged, and
/// the next call tries again.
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

/// Writing a record gives it the permissions that the setting now asks for.
fn rewrite_records(node: &Node, deadline: Deadline) -> Result<()> {
    let gate = node.lock(deadline)?;
    for id in node.store.recorded_ids()? {
        gate.read_locked(&id)?.amend_record(|_| {})?;
    }
    Ok(())
}
