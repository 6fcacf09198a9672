//! Finds what `setup` has to change after the setting `show_other_users` has changed.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use cpusetctl_linux::ticket::STORE;
use cpusetctl_node::{
    Node,
    history::{file, readers},
    store::Cache,
};

/// Lists the directories whose files the node's `privacy::follow_setting` would now open or close
/// to other users.
pub fn pending(node: &Node) -> Vec<&'static str> {
    let wanted = node.settings.show_other_users;
    if node.store.recall(Cache::Privacy) == Some(wanted) {
        return Vec::new();
    }
    let directory = Path::new(file::DIRECTORY);
    let has_users_copies = readers::directory_of_user(directory, 0).is_some();
    let differs = |path: &PathBuf| {
        let is_open = path.metadata().is_ok_and(|file| file.mode() & 0o004 != 0);
        is_open != wanted || has_users_copies == wanted
    };
    let has_history = file::paths(directory).is_ok_and(|paths| paths.iter().any(differs));
    let has_records = node.store.recorded_ids().is_ok_and(|ids| !ids.is_empty());
    let directories = [
        has_history.then_some(file::DIRECTORY),
        has_records.then_some(STORE),
    ];
    directories.into_iter().flatten().collect()
}
