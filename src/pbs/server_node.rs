//! A node as `pbsnodes` describes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use compact_str::CompactString;
use cpusetctl_linux::sets::Slots;

use super::{
    Attributes, Detail, ExecHost, Flavor, Host, Job, JobId, is_host_name, parse_size,
    report::{self, Report},
};

/// What `pbsnodes -a` prints for an attribute in which a host's vnodes differ.
const VARIOUS: &str = "<various>";
const NO_REPORT_FROM_OLD_MOM: &str = "a pbs_mom before 6.0.2 sends its report only after cpusetctl setup, and only if its config has no $varattr; else run cpusetctl audit on that node";

#[derive(Clone, Debug, Default)]
pub struct ServerNode {
    /// The host's name. For an OpenPBS vnode, this is the name of the host that it belongs to.
    pub name: String,
    /// The record's own name. It differs from `name` for an OpenPBS vnode such as `n1[0]`.
    pub vnode: String,
    pub state: String,
    /// OpenPBS's `comment`, or Torque's `note`.
    pub comment: String,
    /// What a Torque mom's health check has last printed, if that wasn't `OK`.
    pub message: CompactString,
    /// Empty on Torque.
    pub sharing: String,
    /// OpenPBS's `resources_available.vntype`, or nothing.
    pub vntype: CompactString,
    /// The number of slots on Torque, or of CPUs on OpenPBS.
    pub np: Option<usize>,
    /// The number of CPUs that jobs have. Only OpenPBS states it. On Torque, count the slots in
    /// `jobs`.
    pub assigned_cpus: Option<usize>,
    /// The node's memory, in bytes. Only OpenPBS states it.
    pub memory: Option<u64>,
    pub gpus: usize,
    /// The number of GPUs that jobs have. Torque states it only if its mom is built for NVIDIA's
    /// GPUs.
    pub assigned_gpus: Option<usize>,
    /// Torque has powered the node down, or has put it to sleep.
    pub is_asleep: bool,
    /// The node's jobs, each with its slots. Suspended jobs aren't listed.
    pub jobs: Vec<(JobId, Slots)>,
    /// Some of the node's jobs are missing from `jobs`, because the source has garbled their ids.
    pub has_unnamed_jobs: bool,
    pub port: Option<u16>,
    pub flavor: Flavor,
    /// Whether this record adds up several vnodes, as `pbsnodes -a` does for a host. `None` if the
    /// record doesn't tell.
    pub is_sum: Option<bool>,
    pub status: Status,
}

/// What the node's mom last told the server.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// When the mom sent this, in seconds since 1970. Only Torque tells.
    pub time: Option<u64>,
    /// The jobs that the mom had then, which can differ from the server's.
    pub jobs: Vec<JobId>,
    /// The output of the node's `cpusetctl report`, or the reason why it can't be read. `None` if
    /// the node sends no report.
    pub report: Option<Result<Report, String>>,
}

impl ServerNode {
    pub fn wants(attribute: &str) -> bool {
        matches!(
            attribute,
            "name"
                | "state"
                | "comment"
                | "note"
                | "sharing"
                | "np"
                | "jobs"
                | "mom_manager_port"
                | "status"
                | "Mom"
                | "gpus"
                | "gpu_status"
                | "power_state"
                | "resources_available.mem"
                | "resources_available.ngpus"
                | "resources_assigned.ngpus"
                | "resources_assigned.ncpus"
                | "resources_available.ncpus"
                | "resources_available.host"
                | "resources_available.vnode"
                | "resources_available.vntype"
                | "resources_available.cpusets"
        )
    }

    /// Whether a record has attributes that only OpenPBS gives a node.
    pub fn is_of_openpbs(attributes: &Attributes) -> bool {
        attributes.has("Mom") || attributes.has("resources_available.ncpus")
    }

    pub fn from_attributes(attributes: Attributes, flavor: Flavor) -> Result<Self> {
        let names = [
            attributes.get("resources_available.host"),
            attributes.get("name").split('[').next().unwrap_or(""),
        ];
        let name = names.into_iter().find(|name| is_host_name(name));
        let name = name
            .with_context(|| format!("\"{:.80}\" is not a node's name", attributes.get("name")))?
            .to_owned();
        let listed = attributes.get("jobs");
        let is_openpbs = flavor == Flavor::OpenPbs;
        let jobs = if is_openpbs {
            parse_openpbs_jobs(listed)
        } else {
            parse_jobs(listed)
        };
        let count = |name| {
            attributes
                .get(name)
                .parse::<u32>()
                .ok()
                .map(|count| count as usize)
        };
        let gpu_states = || attributes.get("gpu_status").split("gpu_state=").skip(1);
        let assigned_on_torque = gpu_states()
            .filter(|state| !state.starts_with("Unallocated"))
            .count();
        Ok(Self {
            np: count("np").or(count("resources_available.ncpus")),
            assigned_cpus: count("resources_assigned.ncpus"),
            memory: parse_size(attributes.get("resources_available.mem")).ok(),
            gpus: count("gpus")
                .or(count("resources_available.ngpus"))
                .unwrap_or(0),
            assigned_gpus: if is_openpbs {
                // OpenPBS leaves this attribute out until a job has had a GPU on the node.
                count("resources_assigned.ngpus").or(count("resources_assigned.ncpus").map(|_| 0))
            } else {
                gpu_states().next().map(|_| assigned_on_torque)
            },
            is_asleep: !matches!(attributes.get("power_state"), "" | "Running"),
            jobs: jobs.with_context(|| format!("the jobs of {name}"))?,
            has_unnamed_jobs: false,
            port: attributes.get("mom_manager_port").parse().ok(),
            status: if is_openpbs {
                openpbs_status(attributes.get("resources_available.cpusets"))
            } else {
                parse_status(attributes.get("status"))
            },
            is_sum: match attributes.get("resources_available.vnode") {
                vnode if vnode == VARIOUS || attributes.get("state") == VARIOUS => Some(true),
                "" => None,
                _ => Some(false),
            },
            vnode: attributes.get("name").into(),
            state: attributes.get("state").into(),
            comment: [attributes.get("comment"), attributes.get("note")].concat(),
            message: message_in(attributes.get("status")).into(),
            sharing: attributes.get("sharing").into(),
            vntype: attributes.get("resources_available.vntype").into(),
            flavor,
            name,
        })
    }

    /// How many CPUs a job with those `slots` has on this node, or `None` if the record doesn't
    /// tell.
    pub fn cpus_of(&self, slots: &Slots) -> Option<usize> {
        let has_one_job = self.jobs.len() == 1 && !self.has_unnamed_jobs;
        let of_only_job = self.assigned_cpus.filter(|_| has_one_job);
        let listed = Some(slots.len()).filter(|&count| count > 0);
        // Either count can be too high, so take the smaller. A job without CPUs is listed with one
        // slot, and a reservation's CPUs count as assigned.
        listed.into_iter().chain(of_only_job).min()
    }

    /// OpenPBS's number of CPUs. This is `None` on Torque, whose `np` counts slots.
    pub fn ncpus(&self) -> Option<usize> {
        self.np.filter(|_| self.flavor == Flavor::OpenPbs)
    }

    /// Whether this is a vnode that its mom no longer reports. The scheduler sends it no job.
    pub fn is_stale(&self) -> bool {
        self.state.to_ascii_lowercase().contains("stale")
    }

    /// Whether this is a vnode that the scheduler can give a CPU on, now or when its jobs have ended.
    pub fn offers_cpus(&self) -> bool {
        !self.is_stale() && self.np > Some(0)
    }

    pub fn lists(&self, id: &JobId) -> bool {
        self.jobs.iter().any(|(listed, _)| listed.matches(id))
    }

    /// Describes the part of a job that is on this node, if the job is listed here. Nothing more
    /// can be known where the server refuses `qstat`. `resources` is the job's request as a
    /// prologue gets it, such as `nodes=2:ppn=4,mem=1gb`.
    pub fn part_of(&self, id: &JobId, resources: &str) -> Result<Option<Job>> {
        let Some((_, slots)) = self.jobs.iter().find(|(listed, _)| listed.matches(id)) else {
            return Ok(None);
        };
        let pairs = resources
            .split(',')
            .filter_map(|resource| resource.split_once('='));
        let requested = pairs.map(|(name, value)| (format!("Resource_List.{name}"), value));
        let mut job = Job::from_attributes(
            requested
                .chain([("Job_Id".to_owned(), id.as_str())])
                .collect(),
        )?;
        let host = Host {
            name: self.name.clone(),
            slots: slots.clone(),
            entry: 0,
            entries: 1,
            count: slots.len(),
        };
        job.detail = Detail::NodeList;
        // `pbsnodes` doesn't show a job's GPUs, so they are unknown if the job may have any. A job
        // that names no CPUs may have asked with `-L`, which isn't among the resources.
        if job.asked.is_none() || resources.contains("gpus") {
            job.exec_gpus = None;
        }
        job.exec_host = ExecHost(vec![host]);
        job.exclusive = self.has_exclusive_job();
        Ok(Some(job))
    }

    /// `pbsnodes` has no flag for an exclusive job. The sign is a node that is shown as full,
    /// although its only job leaves slots unused.
    pub fn has_exclusive_job(&self) -> bool {
        let spare = |slots: &Slots| self.np.is_some_and(|np| slots.len() < np);
        self.state.contains("job-exclusive")
            && matches!(&self.jobs[..], [(_, slots)] if spare(slots))
    }
}

/// Says why an OpenPBS host that is in service can take no job, if it can't. `vnodes` are all the
/// host's vnodes.
pub fn why_no_job_fits(vnodes: &[&ServerNode]) -> Option<&'static str> {
    let is_in_service = |vnode: &&ServerNode| {
        let is_out = ["down", "offline", "unknown"]
            .iter()
            .any(|word| vnode.state.contains(word));
        vnode.ncpus().is_some() && !is_out
    };
    if !vnodes.iter().any(is_in_service) || vnodes.iter().any(|vnode| vnode.offers_cpus()) {
        return None;
    }
    Some(match vnodes.iter().any(|vnode| vnode.is_stale()) {
        true => "the vnodes that have its CPUs are Stale",
        false => "the server has ncpus=0 for it",
    })
}

/// Reads Torque's list of jobs, which is `0/ID, 1/ID` or `1-3,17-22/ID,27-28/ID`. A comma ends a
/// job only if it comes after the job's id.
fn parse_jobs(text: &str) -> Result<Vec<(JobId, Slots)>> {
    let mut jobs = BTreeMap::<JobId, Vec<Slots>>::new();
    let mut pending = Vec::new();
    for item in job_items(text) {
        let (slots, id) = item
            .split_once('/')
            .map_or((item, None), |(slots, id)| (slots, Some(id)));
        pending.push(slots.parse()?);
        if let Some(id) = id {
            jobs.entry(id.parse()?).or_default().append(&mut pending);
        }
    }
    ensure!(pending.is_empty(), "the list is cut short");
    Ok(merged(jobs))
}

/// Reads OpenPBS's list of jobs, which is `ID/0, ID/1`. Its JSON has only the ids.
fn parse_openpbs_jobs(text: &str) -> Result<Vec<(JobId, Slots)>> {
    let mut jobs = BTreeMap::<JobId, Vec<Slots>>::new();
    for item in job_items(text) {
        let (id, slot) = item.split_once('/').unwrap_or((item, ""));
        jobs.entry(id.parse()?).or_default().push(slot.parse()?);
    }
    // A host's record joins the lists of its vnodes, and each of those counts from 0. So a job can
    // have the same number twice, and then its slots are numbered afresh.
    for slots in jobs.values_mut() {
        let count: usize = slots.iter().map(Slots::len).sum();
        if Slots::union_of(&*slots).len() < count {
            *slots = vec![(0..count as u32).collect()];
        }
    }
    Ok(merged(jobs))
}

/// Splits a node's list of jobs. The word `<various>` is left out, which PBS Pro prints for a host
/// whose vnodes differ.
pub fn job_items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '+'])
        .map(str::trim)
        .filter(|item| !item.is_empty() && *item != VARIOUS)
}

fn merged(jobs: BTreeMap<JobId, Vec<Slots>>) -> Vec<(JobId, Slots)> {
    jobs.into_iter()
        .map(|(id, slots)| (id, Slots::union_of(&slots)))
        .collect()
}

/// OpenPBS doesn't pass on the mom's list of jobs. But the hook reaps dead jobs just before it
/// reports, so the mom had every job that is in the report.
fn openpbs_status(line: &str) -> Status {
    let report = (!line.is_empty()).then(|| {
        line.parse::<Report>()
            .map_err(|error| cpusetctl_linux::text::cause(&error))
    });
    let jobs = report
        .iter()
        .flatten()
        .flat_map(|report| &report.jobs)
        .map(|job| job.id.clone())
        .collect();
    Status {
        time: None,
        jobs,
        report,
    }
}

/// The rest of a Torque `status`, from the value of the field `name` on. `name` ends with `=`.
fn after_field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let mut places = status.match_indices(name);
    let (at, _) = places.find(|(at, _)| *at == 0 || status[..*at].ends_with(','))?;
    Some(&status[at + name.len()..])
}

/// The field `message` of a Torque `status`. A site's health check can print commas, so the message
/// ends only at a comma that another `name=` follows.
fn message_in(status: &str) -> &str {
    let rest = after_field(status, "message=").unwrap_or("");
    let is_in_name = |character: char| character.is_ascii_lowercase() || character == '_';
    let ends_it = |at: &usize| {
        rest[at + 1..]
            .trim_start_matches(is_in_name)
            .starts_with('=')
    };
    let end = rest.match_indices(',').map(|(at, _)| at).find(ends_it);
    rest[..end.unwrap_or(rest.len())].trim()
}

/// Reads Torque's `status`, such as `rectime=17,jobs=1.s(cput=1,mem=2kb),gres=cpusets:…`. Commas
/// separate its fields, but also occur in the parentheses after each job.
fn parse_status(text: &str) -> Status {
    let mut depth = 0usize;
    let mut is_outside = |character: &char| {
        let was_outside = depth == 0;
        depth = if *character == '(' {
            depth + 1
        } else {
            depth.saturating_sub(usize::from(*character == ')'))
        };
        was_outside && depth == 0
    };
    let field = |name| after_field(text, name);
    let until_comma = |rest: &'_ str| rest.split(',').next().unwrap_or("").to_owned();
    let jobs: String = field("jobs=")
        .unwrap_or("")
        .chars()
        .filter(&mut is_outside)
        .take_while(|&character| character != ',')
        .collect();
    // In `gres`, our report comes after the site's own resources, and can be cut short.
    let in_gres = || Some(until_comma(field("gres=")?.split_once("cpusets:")?.1));
    let report = field("varattr=")
        .and_then(|rest| report::from_varattr(&until_comma(rest)))
        .or_else(in_gres);
    Status {
        time: field("rectime=").and_then(|time| until_comma(time).trim().parse().ok()),
        jobs: jobs
            .split_whitespace()
            .filter_map(|id| id.parse().ok())
            .collect(),
        report: report.map(|line| match line.parse() {
            // An old mom passes on the command from its config, without running it.
            Err(_) if line.starts_with('!') => Err(NO_REPORT_FROM_OLD_MOM.to_owned()),
            parsed => parsed.map_err(|error| cpusetctl_linux::text::cause(&error)),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(attributes: &[(&str, &str)]) -> Result<ServerNode> {
        let pairs = [("name", "n")].iter().chain(attributes);
        ServerNode::from_attributes(pairs.copied().collect(), Flavor::Torque)
    }

    #[test]
    fn every_spelling_of_jobs_gives_each_job_its_slots() {
        for text in [
            "0/1.s, 1/1.s, 3/1.s, 2/2.s",
            "0-1,3/1.s,2/2.s",
            " 0-1,3/1.s+2/2.s ",
        ] {
            let jobs: Vec<_> = node(&[("jobs", text)])
                .unwrap()
                .jobs
                .iter()
                .map(|(id, slots)| format!("{id} {slots}"))
                .collect();
            assert_eq!(jobs, ["1.s 0-1,3", "2.s 2"], "{text}");
        }
        assert!(node(&[("jobs", "<various>")]).unwrap().jobs.is_empty());
        assert!(node(&[("jobs", "0/1.s,2")]).is_err());
    }

    #[test]
    fn the_status_gives_the_moms_jobs_and_its_report() {
        let text = "rectime=17,jobs=1.s(cput=1,mem=2kb) 2.s(a=b),state=free,gres=scratch:5+cpusets:v1;9;0-3;end,netload=0";
        let status = node(&[("status", text)]).unwrap().status;
        assert_eq!(
            (status.time, status.jobs.len(), status.jobs[1].as_str()),
            (Some(17), 2, "2.s")
        );
        assert_eq!(status.report.unwrap().unwrap().time, 9);
        assert!(
            node(&[("status", "gres=cpusets:v1;9;0-3;e,netload=0")])
                .unwrap()
                .status
                .report
                .unwrap()
                .is_err()
        );
    }

    #[test]
    fn a_dense_nodes_report_is_read_from_varattr_and_the_sites_own_varattr_is_passed_over() {
        let jobs: String = (0..400)
            .map(|job| {
                format!(
                    "{}[{job}]:{job}_{}/0-7/p;",
                    10_000_000 + job * 977,
                    job + 400
                )
            })
            .collect();
        let line = format!("v1;9;0-799;@s;{jobs}end");
        let read = |varattr: &str, line: &str| {
            let text = format!("varattr={varattr},gres=cpusets:{line:.1015},netload=0");
            node(&[("status", &text)]).unwrap().status.report.unwrap()
        };
        let whole = report::to_varattr(&line, 16_000);
        assert_eq!(read(&whole, &line).unwrap().to_string(), line);
        for varattr in [&report::to_varattr(&line, 5_000), " ", "matlab=7.1"] {
            assert_eq!(read(varattr, &line).unwrap_err(), report::CUT_SHORT);
        }
        assert_eq!(read("matlab=7.1", "v1;8;0-3;end").unwrap().time, 8);
    }

    #[test]
    fn an_old_mom_sends_the_command_in_place_of_its_report() {
        let text = "netload=? 0,gres=cpusets:!/usr/bin/cpusetctl report,loadave=0.00";
        let report = node(&[("status", text)]).unwrap().status.report;
        assert_eq!(report.unwrap().unwrap_err(), NO_REPORT_FROM_OLD_MOM);
    }

    #[test]
    fn a_full_node_with_slots_to_spare_has_an_exclusive_job() {
        let exclusive = |state, jobs| {
            node(&[("state", state), ("np", "4"), ("jobs", jobs)])
                .unwrap()
                .has_exclusive_job()
        };
        assert!(exclusive("job-exclusive", "0/1.s"));
        assert!(
            !exclusive("job-exclusive", "0-3/1.s")
                && !exclusive("free", "0/1.s")
                && !exclusive("job-exclusive", "0/1.s,1/2.s")
        );
    }
}
