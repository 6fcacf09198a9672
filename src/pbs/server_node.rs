//! A node as `pbsnodes` describes it.

use anyhow::{Context, Result, ensure};

use super::{JobId, is_host_name, job::Attributes};
use crate::sets::Slots;

#[derive(Clone, Debug)]
pub struct ServerNode {
    pub name: String,
    pub state: String,
    pub np: Option<usize>,
    /// Suspended jobs are missing here.
    pub jobs: Vec<(JobId, Slots)>,
    pub port: Option<u16>,
}

impl ServerNode {
    pub fn wants(attribute: &str) -> bool {
        matches!(attribute, "name" | "state" | "np" | "jobs" | "mom_manager_port")
    }

    pub fn from_attributes(mut attributes: Attributes) -> Result<Self> {
        let name = attributes.take("name");
        ensure!(is_host_name(&name), "\"{name:.80}\" is not a node's name");
        Ok(Self {
            state: attributes.take("state"),
            np: attributes.take("np").parse().ok(),
            jobs: parse_jobs(&attributes.take("jobs")).with_context(|| format!("the jobs of {name}"))?,
            port: attributes.take("mom_manager_port").parse().ok(),
            name,
        })
    }

    /// `pbsnodes` has no flag for an exclusive job: it shows a full node with slots to spare.
    pub fn has_exclusive_job(&self) -> bool {
        let spare = |slots: &Slots| self.np.is_some_and(|np| slots.len() < np);
        self.state.contains("job-exclusive") && matches!(&self.jobs[..], [(_, slots)] if spare(slots))
    }
}

/// `0/ID, 1/ID` or `1-3,17-22/ID,27-28/ID`, where a comma ends a job only after its id.
fn parse_jobs(text: &str) -> Result<Vec<(JobId, Slots)>> {
    let mut jobs = std::collections::BTreeMap::<JobId, Vec<Slots>>::new();
    let mut pending = Vec::new();
    for item in text.split([',', '+']).filter(|item| !item.trim().is_empty()) {
        let (slots, id) = item.split_once('/').map_or((item, None), |(slots, id)| (slots, Some(id)));
        pending.push(slots.parse()?);
        if let Some(id) = id {
            jobs.entry(id.parse()?).or_default().append(&mut pending);
        }
    }
    ensure!(pending.is_empty(), "the list is cut short");
    Ok(jobs.into_iter().map(|(id, slots)| (id, Slots::union_of(&slots))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_jobs_gives_each_job_its_slots() {
        for text in ["0/1.s, 1/1.s, 3/1.s, 2/2.s", "0-1,3/1.s,2/2.s", " 0-1,3/1.s+2/2.s "] {
            let jobs: Vec<_> =
                parse_jobs(text).unwrap().iter().map(|(id, slots)| format!("{id} {slots}")).collect();
            assert_eq!(jobs, ["1.s 0-1,3", "2.s 2"], "{text}");
        }
        assert!(parse_jobs("0/1.s,2").is_err());
    }
}
