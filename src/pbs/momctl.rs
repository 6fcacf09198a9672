//! Asks Torque's moms for their reports, by running `momctl`.
//!
//! `momctl` takes a list of hosts, and asks them one after the other. Each question uses up one of
//! the host's 500 or so ports below 1,024 for a minute, and the mom and `trqauthd` need those ports
//! too. So callers should ask no more than `MOST_ASKED` moms where they have a choice.

use std::{
    collections::HashMap,
    io::BufRead,
    sync::Mutex,
    thread::{self, Builder},
};

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    text,
};
use itertools::Itertools;

use super::{Server, report::Report};

pub const MOST_ASKED: usize = 128;
/// What a mom answers when `momctl -q` asks for a name that isn't in the mom's config.
pub const NO_SUCH_RESOURCE: &str = "? 15201";
/// How many `momctl` share the hosts between them.
const CLIENTS: usize = 16;
/// `momctl` silently drops the rest of a longer list of hosts.
const LONGEST_LIST: usize = 65_535;

/// A mom's host, and the port on which it answers `momctl`. `None` is Torque's usual port.
pub type Address<'a> = (&'a str, Option<u16>);

impl Server {
    /// Asks each of `moms` for the output of `cpusetctl report`, and returns the answers in the same
    /// order. An answer is `None` if that mom isn't set up to run the command.
    pub fn reports_of(&self, moms: &[Address]) -> Vec<Result<Option<Report>>> {
        let lists = lists(moms);
        let (queue, answers) = (Mutex::new(lists.iter()), Mutex::new(HashMap::new()));
        let work = || {
            while let Some(list) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                let of_list = list.iter().copied().zip(self.ask(list)).collect_vec();
                if let Ok(mut answers) = answers.lock() {
                    answers.extend(of_list);
                }
            }
        };
        thread::scope(|scope| {
            // This thread works too, so all lists are asked even if no other thread can be started.
            for _ in 1..lists.len().min(CLIENTS) {
                let _ = Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        let mut answers = answers.into_inner().unwrap_or_default();
        let named_twice = |host| Err(no_report(host, "it is named twice"));
        (moms.iter())
            .map(|mom| answers.remove(mom).unwrap_or_else(|| named_twice(mom.0)))
            .collect()
    }

    /// Runs one `momctl` for moms that have the same port.
    fn ask(&self, moms: &[Address]) -> Vec<Result<Option<Report>>> {
        let hosts = moms.iter().map(|(host, _)| host).join(",");
        let arguments = arguments(&hosts, moms[0].1, &["-q", "cpusets"]);
        // The lines are collected outside the call, so that they are kept if a later mom is mute.
        let mut lines = HashMap::new();
        let finished = self.stream("momctl", &arguments, |output| {
            for line in output.lines().map_while(Result::ok).take(10 * moms.len()) {
                // A line is `   n1:      cpusets = 'cpusets=v1;…;end'`.
                if let Some((host, said)) = line.split_once(':') {
                    lines.insert(host.trim().to_owned(), said.to_owned());
                }
            }
        });
        let answer = |&(host, _): &Address| match (lines.get(host), &finished) {
            (Some(said), _) => read_answer(host, said),
            (None, Ok(finished)) => Err(no_report(host, &finished.message)),
            (None, Err(error)) if ErrorKind::of(error) == ErrorKind::Transient => {
                Err(no_report(host, &text::cause(error)))
            }
            (None, Err(error)) => Err(NodeFault::Clients.mark(ErrorKind::Node.error(
                text::cause(error),
                "mend or reinstall Torque's momctl on this node",
            ))),
        };
        moms.iter().map(answer).collect()
    }

    /// Runs momctl, and returns all that it prints. Its exit status doesn't tell whether the mom
    /// has answered.
    pub fn momctl(&self, host: &str, port: Option<u16>, question: &[&str]) -> Result<String> {
        let finished = self.run("momctl", &arguments(host, port, question))?;
        Ok(finished.output + &finished.message)
    }
}

/// Deals the moms out into lists, each for one `momctl`. The moms of a list have the same port.
fn lists<'a>(moms: &[Address<'a>]) -> Vec<Vec<Address<'a>>> {
    let longest_name = moms.iter().map(|(host, _)| host.len()).max().unwrap_or(0);
    let size = (moms.len().div_ceil(CLIENTS)).min(LONGEST_LIST / (longest_name + 1));
    let by_port = moms.iter().copied().into_group_map_by(|&(_, port)| port);
    (by_port.values())
        .flat_map(|alike| alike.chunks(size.max(1)).map(<[_]>::to_vec))
        .collect()
}

fn arguments(hosts: &str, port: Option<u16>, question: &[&str]) -> Vec<String> {
    let port = port.map(|port| port.to_string());
    let port = port.iter().flat_map(|port| ["-p", port]);
    let all = ["-h", hosts].into_iter().chain(port);
    all.chain(question.iter().copied()).map_into().collect()
}

fn read_answer(host: &str, said: &str) -> Result<Option<Report>> {
    match said.find("v1;") {
        Some(start) => {
            (said[start..].parse().map(Some)).map_err(|cause| no_report(host, &text::cause(&cause)))
        }
        None if said.contains(NO_SUCH_RESOURCE) => Ok(None),
        None => Err(no_report(host, said.trim())),
    }
}

fn no_report(host: &str, cause: &str) -> anyhow::Error {
    NodeFault::NotThisNode.mark(ErrorKind::Transient.error(
        format!("momctl -q cpusets on {host} gave no report: {cause:.200}"),
        format!("see that the mom on {host} is up, and run cpusetctl doctor there"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_moms_is_dealt_out_to_a_few_clients() {
        for count in [1, 17, 10_000] {
            let names = (0..count).map(|number| format!("n{number}.example.org"));
            let names = names.collect_vec();
            let mut moms = names.iter().map(|name| (&name[..], None)).collect_vec();
            moms[0].1 = Some(30003);
            let lists = lists(&moms);
            assert!(lists.len() <= CLIENTS + 1, "{count}");
            let has_one_port = |list: &Vec<Address>| list.iter().map(|mom| mom.1).all_equal();
            assert!(lists.iter().all(has_one_port));
            assert!(lists.concat().iter().sorted().eq(moms.iter().sorted()));
        }
    }
}
