//! Asks the server about a job that may be over, and sends words to a job's output.

use std::io::{self, BufRead};

use anyhow::Result;
use cpusetctl_linux::sys::privilege;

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

    /// On Torque, has the job's first node add `text` to the output of a job that is still running. The
    /// server lets any host do that for the job's owner, and only an operator's for root.
    pub fn message(&self, id: &JobId, owner: u32, text: &str) -> Result<()> {
        let mut qmsg = self.command("qmsg")?;
        privilege::run_as_user(qmsg.args(["-O", text, id.as_str()]), owner);
        let finished = self.finish(&mut qmsg, |_| ())?;
        match finished.status {
            Some(0) => Ok(()),
            _ => Err(failure("qmsg", &finished)),
        }
    }
}
