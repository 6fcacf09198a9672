//! Removes the cpusets of dead jobs before a start, since an epilogue may never come.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use super::{
    Node, Resident,
    fate::{self, Evidence, Fate},
    ownership,
    state::{self, Lock},
    stop, strays,
};
use crate::{
    pbs::{Answer, Job, JobId, MomsJobs, ServerNode},
    sys::syslog,
    text,
};

/// A job that is worth a question to the server.
pub struct Suspect {
    pub resident: Resident,
    pub mom_has_it: Option<bool>,
    pub missing_for: Option<Duration>,
}

impl Suspect {
    /// Its name for this node.
    fn host(&self, node: &Node) -> Result<String> {
        self.resident.record.as_ref().map_or_else(
            || node.settings.node_name(),
            |record| Ok(record.host.clone()),
        )
    }

    /// `here` is what `pbsnodes` says about the node.
    pub fn judge(
        &self,
        node: &Node,
        answer: Option<&Answer<Job>>,
        here: Option<&ServerNode>,
    ) -> Result<Fate> {
        let resident = &self.resident;
        if ownership::other_mom(node, resident).is_some() {
            return Ok(Fate::InDoubt);
        }
        let evidence = Evidence {
            host: &self.host(node)?,
            host_is_certain: resident.record.is_some() || self.mom_has_it == Some(false),
            is_listed: here.map(|here| here.lists(&resident.id)),
            mom_has_it: self.mom_has_it,
            long_missing: fate::is_long_missing(self.missing_for, node.settings.orphan_grace),
            has_processes: !resident.processes()?.is_empty()
                || !strays::of(node, resident)?.is_empty(),
        };
        Ok(fate::judge(answer, evidence))
    }
}

/// Those that are `in_the_way`, and with `sweep` also those that are not among the mom's.
pub fn suspects(
    node: &Node,
    lock: &Lock,
    residents: &[Resident],
    in_the_way: &[bool],
    moms_jobs: Option<&MomsJobs>,
    sweep: bool,
) -> Result<Vec<Suspect>> {
    if let Some(moms_jobs) = moms_jobs {
        state::ids_found_missing()?
            .iter()
            .filter(|id| moms_jobs.include(id))
            .try_for_each(state::clear_missing)?;
    }
    let mut suspects = Vec::new();
    for (resident, &in_the_way) in residents.iter().zip(in_the_way) {
        let mom_has_it = moms_jobs.map(|moms_jobs| moms_jobs.include(&resident.id));
        let is_missing =
            sweep && mom_has_it == Some(false) && ownership::other_mom(node, resident).is_none();
        let missing_for = is_missing
            .then(|| lock.note_missing(&resident.id))
            .transpose()?;
        let suspect = || Suspect {
            resident: resident.clone(),
            mom_has_it,
            missing_for,
        };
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
    let server = node.server();
    let mut server_answers = server.is_installed();
    let (mut alive, mut by_name) = (BTreeMap::new(), BTreeMap::new());
    for suspect in suspects {
        let (resident, id) = (&suspect.resident, &suspect.resident.id);
        // A server that hangs is waited for once.
        let asks = server_answers && !resident.is_stuck() && !node.time_is_short();
        let answer = asks
            .then(|| server.job(id).inspect_err(|_| server_answers = false).ok())
            .flatten();
        // pbsnodes has the last word, since a job that it lists is never reaped.
        let needs_listing =
            answer.is_some() && suspect.judge(node, answer.as_ref(), None)? != Fate::Alive;
        let here = match needs_listing {
            true => by_name
                .entry(suspect.host(node)?)
                .or_insert_with_key(|name| server.node(name).ok())
                .as_ref(),
            false => None,
        };
        let fate = match resident.is_stuck() {
            true => Fate::Dead("it has ended"),
            false => suspect.judge(node, answer.as_ref(), here)?,
        };
        if fate == Fate::Alive || here.is_some_and(|here| here.lists(id)) {
            state::clear_missing(id)?;
        }
        match (fate, answer) {
            (Fate::Dead(reason), _) => match stop::reap(node, resident, reason) {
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
