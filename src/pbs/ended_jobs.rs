//! Asks the server about a job that may be over.

use std::io::{self, BufRead};

use anyhow::Result;

use crate::{
    ArrayId, Attributes, Flavor, JobId, Server, json,
    server::{UNAUTHORIZED, UNKNOWN_JOB, failure},
    xml,
};

impl Server {
    /// The attributes that `wants` names, of the job that a person means by `id`, or of each member of
    /// that array. The list is empty if the server has no such job, or won't show it.
    pub fn job_attributes(&self, id: &JobId, wants: fn(&str) -> bool) -> Result<Vec<Attributes>> {
        let read = |output: &mut dyn BufRead| match self.flavor() {
            Flavor::Torque => xml::jobs(&io::read_to_string(output)?, wants),
            Flavor::OpenPbs => json::jobs(output, wants),
        };
        for id in [Some(id.clone()), id.as_array()].into_iter().flatten() {
            // `-x` has Torque print XML, and OpenPBS look in its history too.
            let as_json = ["-f", "-F", "json"]
                .into_iter()
                .filter(|_| self.flavor() == Flavor::OpenPbs);
            let arguments = Vec::from_iter(as_json.chain(["-x", "-t", id.as_str()]));
            let finished = self.stream("qstat", &arguments, read)?;
            match finished.status {
                Some(0) => return finished.output,
                Some(UNKNOWN_JOB | UNAUTHORIZED) => {}
                _ => return Err(failure("qstat", &finished)),
            }
        }
        Ok(Vec::new())
    }
}
