//! Judges every node of a cluster by its record in `pbsnodes`: is it well, and is it like the others?
//!
//! Nodes are compared by their release and by their whole settings file. They aren't compared by
//! the settings in force, because one file can give each kind of node its own settings on purpose.

use cpusetctl_node::health::INVALID_SETTINGS;
use cpusetctl_pbs::{
    ServerNode,
    report::{self, Profile, Report},
    why_no_job_fits,
};
use itertools::Itertools;
use serde::Serialize;

use super::{
    hosts::{HostNumbers, HostRecords},
    sides::MAX_REPORT_AGE,
};

/// Stands for the release of a node whose report doesn't tell it.
pub const EARLIER_RELEASE: &str = "before 1.4.0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Health {
    Ok,
    /// Torque has cut the node's report short.
    Unknown,
    /// The node can't start jobs, or can be sent none.
    Fault,
    /// The server has lost the node's mom.
    Down,
    /// The node's last report is old, or can't be read.
    Silent,
    NotSetUp,
}

impl From<Health> for &str {
    fn from(health: Health) -> Self {
        match health {
            Health::Ok => "ok",
            Health::Unknown => "unknown",
            Health::Fault => "fault",
            Health::Down => "down",
            Health::Silent => "silent",
            Health::NotSetUp => "not-set-up",
        }
    }
}

/// One host. What it says of itself is `None` if its last report doesn't tell.
#[derive(Debug, Serialize)]
pub struct Member<'a> {
    pub name: &'a str,
    pub release: Option<&'a str>,
    pub mode: Option<&'a str>,
    pub settings: Option<&'a str>,
    pub file: Option<&'a str>,
    pub health: Health,
    /// Why the node isn't well, or else why it is set aside.
    pub reason: Option<String>,
    /// The age of its last report, in seconds.
    pub age: Option<u64>,
    pub release_differs: bool,
    pub file_differs: bool,
    /// An admin has taken the node out of service, and so knows of it already.
    pub set_aside: bool,
}

impl Member<'_> {
    pub fn is_finding(&self) -> bool {
        !self.set_aside
            && (self.health > Health::Unknown || self.release_differs || self.file_differs)
    }

    /// The report of a node that is down or silent can be from before an upgrade.
    fn is_heard(&self) -> bool {
        self.health <= Health::Fault
    }
}

/// A release, and the digest of a settings file.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Norm<'a> {
    pub release: Option<&'a str>,
    pub file: Option<&'a str>,
}

pub struct Fleet<'a> {
    /// The hosts, in the order of the input.
    pub members: Vec<Member<'a>>,
    /// What most nodes have.
    pub usual: Norm<'a>,
}

/// `now` is `None` for saved output, which is then taken to be as old as most of its reports.
/// `callers` is what the calling host has. It decides where two values are equally common.
pub fn judge<'a>(nodes: &'a [ServerNode], now: Option<u64>, callers: Norm) -> Fleet<'a> {
    let now = now.unwrap_or_else(|| time_of_saving(nodes));
    let hosts = HostRecords::by_host(nodes, &mut HostNumbers::default());
    let mut members = Vec::from_iter(hosts.map(|(_, host)| member(&host.parts(), now)));
    let voters = || members.iter().filter(|it| it.is_heard() && !it.set_aside);
    let usual = Norm {
        release: commonest(voters().filter_map(|it| it.release), callers.release),
        file: commonest(voters().filter_map(|it| it.file), callers.file),
    };
    let differs = |own: Option<&str>, usual| own.zip(usual).is_some_and(|(a, b)| a != b);
    for member in members.iter_mut().filter(|it| it.is_heard()) {
        member.release_differs = differs(member.release, usual.release);
        member.file_differs = differs(member.file, usual.file);
    }
    Fleet { members, usual }
}

/// The time of the latest report, leaving out the latest hundredth. So a few nodes whose clocks are
/// ahead don't make all the others look silent.
fn time_of_saving(nodes: &[ServerNode]) -> u64 {
    let time = |node: &ServerNode| Some(node.status.report.as_ref()?.as_ref().ok()?.time);
    let times = nodes
        .iter()
        .filter_map(|node| node.status.time.or(time(node)));
    let mut times = times.sorted_unstable().rev();
    times.nth(times.len() / 100).unwrap_or(0)
}

fn commonest<'a>(values: impl Iterator<Item = &'a str>, callers: Option<&str>) -> Option<&'a str> {
    let counts = values.counts().into_iter();
    let best = counts.max_by_key(|&(value, count)| (count, Some(value) == callers, value));
    best.map(|(value, _)| value)
}

fn member<'a>(vnodes: &[&'a ServerNode], now: u64) -> Member<'a> {
    let sent = vnodes.iter().find_map(|vnode| vnode.status.report.as_ref());
    let report = sent.and_then(|sent| sent.as_ref().ok());
    let profile = report.and_then(|report| report.tail.profile.as_ref());
    let field = |field: fn(&Profile) -> &String| profile.map(|it| field(it).as_str());
    let is_earlier = report.is_some_and(|report| !report.tail.is_cut);
    let age = report.map(|report| now.saturating_sub(report.time));
    // A host is in service as long as any vnode with CPUs is.
    let has_cpus = vnodes.iter().any(|vnode| vnode.offers_cpus());
    let mut working = vnodes.iter().filter(|it| it.offers_cpus() || !has_cpus);
    let aside = working
        .clone()
        .next()
        .filter(|_| working.all(|it| it.is_set_aside()));
    let (health, reason) = health(vnodes, sent, age);
    Member {
        name: &vnodes[0].name,
        release: field(|it| &it.release).or(is_earlier.then_some(EARLIER_RELEASE)),
        mode: field(|it| &it.mode),
        settings: field(|it| &it.settings),
        file: field(|it| &it.file),
        health,
        reason: reason.or_else(|| aside?.why_out()),
        age,
        release_differs: false,
        file_differs: false,
        set_aside: aside.is_some(),
    }
}

fn health(
    vnodes: &[&ServerNode],
    sent: Option<&Result<Report, String>>,
    age: Option<u64>,
) -> (Health, Option<String>) {
    let is_old = age > Some(MAX_REPORT_AGE);
    let tail = sent.and_then(|sent| Some(&sent.as_ref().ok()?.tail));
    let down = vnodes
        .iter()
        .find(|vnode| vnode.is_down() || vnode.is_asleep);
    // Torque's health check marks a node down too. Such a node goes on reporting.
    let is_lost =
        |vnode: &&&ServerNode| is_old || vnode.is_asleep || vnode.message_fault().is_none();
    if let Some(vnode) = down.filter(is_lost) {
        return (Health::Down, Some(vnode.why_lost()));
    }
    let told_to_server = vnodes.iter().find_map(|vnode| vnode.fault());
    let in_report = || {
        let tail = tail.filter(|_| !is_old)?;
        let fault = tail.profile.as_ref().and_then(|it| it.fault.as_deref());
        fault.or(tail.has_invalid_settings.then_some(INVALID_SETTINGS))
    };
    let fault = told_to_server.or_else(in_report).map(str::to_owned);
    let unusable = || Some(format!("it can take no job: {}", why_no_job_fits(vnodes)?));
    if let Some(fault) = fault.or_else(unusable) {
        return (Health::Fault, Some(fault));
    }
    let (health, reason) = match sent {
        None => (
            Health::NotSetUp,
            "it sends no report, so its jobs may not be confined",
        ),
        Some(Err(cause)) if cause == report::CUT_SHORT => (Health::Unknown, report::CUT_SHORT),
        Some(Err(cause)) => (Health::Silent, cause.as_str()),
        Some(Ok(_)) if is_old => (Health::Silent, "its last report is over five minutes old"),
        Some(Ok(it)) if it.tail.is_cut && it.tail.profile.is_none() => {
            (Health::Unknown, report::CUT_SHORT)
        }
        Some(Ok(_)) => return (Health::Ok, None),
    };
    (health, Some(reason.to_owned()))
}
