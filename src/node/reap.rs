//! Removes the cpusets of dead jobs before a start, since an epilogue may never come.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use super::{
    Node, Resident,
    fate::{self, Evidence, Fate},
    state::{self, Lock},
    stop,
};
use crate::{
    pbs::{Answer, Job, JobId},
    sys::syslog,
    text,
};

/// A job that is worth a question to the server.
pub struct Suspect {
    resident: Resident,
    missing_for: Option<Duration>,
}

/// Those that are `in_the_way`, and with `sweep` also those that the mom has no file for.
pub fn suspects(
    node: &Node,
    lock: &Lock,
    residents: &[Resident],
    in_the_way: &[bool],
    sweep: bool,
) -> Result<Vec<Suspect>> {
    let files = if sweep && !residents.is_empty() { node.mom.job_files() } else { None };
    if let Some(files) = &files {
        state::ids_found_missing()?
            .iter()
            .filter(|id| files.include(id))
            .try_for_each(|id| lock.clear_missing(id))?;
    }
    let mut suspects = Vec::new();
    for (resident, &in_the_way) in residents.iter().zip(in_the_way) {
        let is_missing = files.as_ref().is_some_and(|files| !files.include(&resident.id));
        let missing_for = is_missing.then(|| lock.note_missing(&resident.id)).transpose()?;
        let suspect = || Suspect { resident: resident.clone(), missing_for };
        if in_the_way {
            suspects.insert(0, suspect());
        } else if is_missing && !resident.is_stuck() {
            suspects.push(suspect());
        }
    }
    Ok(suspects)
}

/// Returns what the server said about those that live. Call it without the lock.
pub fn reap(node: &Node, suspects: Vec<Suspect>) -> Result<BTreeMap<JobId, Job>> {
    let (server, node_name) = (node.server(), node.settings.node_name()?);
    let mut server_answers = server.is_installed();
    let mut alive = BTreeMap::new();
    for Suspect { resident, missing_for } in suspects {
        let id = &resident.id;
        // A server that hangs is waited for once.
        let asks = server_answers && !resident.is_stuck() && !node.time_is_short();
        let answer = asks.then(|| server.job(id).inspect_err(|_| server_answers = false).ok()).flatten();
        let evidence = Evidence {
            host: resident.record.as_ref().map_or(&node_name, |record| &record.host),
            host_is_certain: resident.record.is_some() || missing_for.is_some(),
            long_missing: fate::is_long_missing(missing_for, node.settings.orphan_grace),
        };
        let fate = if resident.is_stuck() {
            Fate::Dead("it has ended")
        } else {
            fate::judge(answer.as_ref(), evidence)
        };
        match (fate, answer) {
            (Fate::Dead(reason), _) => match stop::reap(node, &resident, reason) {
                Ok(()) => {}
                // It stays a holder, and fails this start only if it is in the way.
                Err(error) => syslog::error(&text::message(&error.context(format!("job {id}")))),
            },
            (Fate::Alive, Some(Answer::Found(job))) => drop(alive.insert(id.clone(), job)),
            _ => {}
        }
    }
    Ok(alive)
}
