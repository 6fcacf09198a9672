//! A job as the server describes it. The description is the same whichever format it came in. That
//! format is called the source here, and some sources show only a part of a job.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use compact_str::CompactString;
use cpusetctl_linux::sets::{Cpus, Gpus, Mems, Slots};

use super::{
    ArrayId, Asked, Attributes, ExecHost, Flavor, Hold, Host, JobId, JobState, Share, UnknownShare,
    attributes::TASK_USAGE,
    comment::{self, Entry},
    exec_vnode::{Chunk, Vnodes, memory_of},
    memory::Memory,
    momctl::Address,
    short_name,
};

/// On both servers, a job in this `substate` has been sent to its mom, but hasn't begun.
const NOT_BEGUN: &str = "41";

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub detail: Detail,
    pub state: JobState,
    /// The server's own letter for the state, which is only for printing. Empty if it gave none.
    pub state_letter: CompactString,
    pub user: CompactString,
    /// The owner's uid. Only the mom's job file has it.
    pub uid: Option<u32>,
    pub queue: CompactString,
    pub exec_host: ExecHost,
    pub flavor: Flavor,
    /// OpenPBS's allocation, which is amounts on vnodes in place of slots. `None` on Torque.
    pub vnodes: Option<Box<Vnodes>>,
    /// The number of CPUs in OpenPBS's `exec_vnode`.
    pub vnode_cpus: Option<usize>,
    pub exec_port: String,
    /// Torque's attribute `exec_gpus`, or OpenPBS's `resources_used.gpuset`. `None` if the source
    /// doesn't show which GPUs the job has.
    pub exec_gpus: Option<String>,
    pub exclusive: bool,
    /// `None` if the source doesn't show comments.
    pub comment: Option<String>,
    /// The job's published layout, with an entry for each host. Empty if there is none.
    pub published: Vec<Entry>,
    /// The job's comment has a layout, but the source has cut it short.
    pub layout_is_cut: bool,
    /// The CPUs on each host that a Torque with cgroups has chosen by itself. They come from
    /// `cpuset_string`, or else from `task_usage`.
    pub torque_cpusets: Vec<(String, Cpus)>,
    pub asked: Option<Asked>,
    pub memory: Memory,
    /// When the job started, in seconds since 1970. Plain `qstat -f` prints only a local time,
    /// which gives `None`.
    pub start_time: Option<u64>,
    /// The session of the job's script. It is set once the script has started.
    pub session: Option<i32>,
    /// How often the server has sent the job to its nodes.
    pub tries: u32,
    /// The server has sent the job to its nodes, and hasn't heard that this start has succeeded.
    /// On Torque, this is set only from the second try on.
    pub is_starting: bool,
}

/// How much the source tells about a job, from least to most. If two sources describe a job, the
/// more detailed source counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// The list of jobs on a node, from `pbsnodes`.
    NodeList,
    /// Plain `qstat`, which shows neither the request nor the hosts.
    Brief,
    /// `qstat -a` and similar tables.
    Table,
    /// `qstat -f` in any format, or a job file.
    Full,
}

impl Detail {
    /// Whether the source is a table, which cuts ids and names to the width of their columns.
    pub fn is_row(self) -> bool {
        matches!(self, Self::Brief | Self::Table)
    }
}

/// The CPUs that the server shows for a job on one host. These are the CPUs that its user expects.
#[derive(Clone, Debug, PartialEq)]
pub enum Shown {
    /// The job has a published layout.
    Published {
        cpus: Cpus,
        mems: Option<Mems>,
    },
    /// The job is exclusive.
    WholeNode,
    /// The job's slots in `exec_host`, read as CPU numbers.
    Literal(Cpus),
    Nothing,
}

impl Shown {
    /// What the server shows on a host for which the job has no published layout.
    pub fn without_layout(flavor: Flavor, exclusive: bool, slots: &Slots) -> Self {
        match flavor {
            Flavor::OpenPbs => Self::Nothing,
            Flavor::Torque if exclusive => Self::WholeNode,
            Flavor::Torque if slots.is_empty() => Self::Nothing,
            Flavor::Torque => Self::Literal(slots.as_cpus()),
        }
    }

    pub fn cpus(&self) -> Option<&Cpus> {
        if let Self::Published { cpus, .. } | Self::Literal(cpus) = self {
            Some(cpus)
        } else {
            None
        }
    }
}

impl Job {
    /// A job of which only the id is known.
    pub fn new(id: JobId) -> Self {
        Self::without_allocation(id, &Attributes::default())
    }

    /// Whether `from_attributes` uses the attribute. Readers skip the others, which are most of a
    /// record.
    pub fn wants(attribute: &str) -> bool {
        let is_about_job = matches!(
            attribute,
            "Job_Id" | "jobid" | "job_state" | "euser" | "Job_Owner" | "queue"
        );
        let is_about_run = matches!(
            attribute,
            "execution_uid"
                | "start_time"
                | "session_id"
                | "run_count"
                | "start_count"
                | "substate"
        );
        let is_allocation = matches!(
            attribute,
            "exec_host" | "exec_vnode" | "exec_port" | "exec_gpus" | "node_exclusive"
        );
        let is_layout = matches!(
            attribute,
            "comment"
                | "cpuset_string"
                | "resources_used.cpuset"
                | "resources_used.memset"
                | "resources_used.gpuset"
        );
        let is_of_task = attribute.starts_with(TASK_USAGE)
            && (attribute.ends_with(".cpu_list") || attribute.ends_with(".host"));
        let is_request =
            matches!(attribute, "Resource_List.place" | "schedselect") || Memory::wants(attribute);
        is_about_job
            || is_about_run
            || is_allocation
            || is_layout
            || is_of_task
            || is_request
            || Asked::wants(attribute)
    }

    pub fn from_attributes(attributes: Attributes) -> Result<Self> {
        let id = attributes
            .get(if attributes.has("jobid") {
                "jobid"
            } else {
                "Job_Id"
            })
            .parse()?;
        let mut job = Self::without_allocation(id, &attributes);
        job.read_allocation(&attributes)
            .with_context(|| format!("job {}", job.id))?;
        Ok(job)
    }

    /// Reads the attributes that can't cause an error. `read_allocation` reads the rest.
    fn without_allocation(id: JobId, attributes: &Attributes) -> Self {
        let user = [attributes.get("euser"), attributes.get("Job_Owner")]
            .into_iter()
            .find(|name| !name.is_empty());
        let placed_alone = Hold::of(attributes.get("Resource_List.place"), "")
            .takes_whole_host(attributes.get("exec_vnode").contains('['));
        let has_openpbs_form = attributes.has("exec_vnode")
            || attributes.has("run_count")
            || attributes.get("exec_host").contains('*');
        let state = parse_state(attributes.get("job_state"));
        let session = attributes.get("session_id").parse().ok();
        let session = session.filter(|&session| session > 0);
        let count = |name| attributes.get(name).parse().ok();
        let tries = count("start_count").or(count("run_count")).unwrap_or(0);
        // Torque can take a minute to learn that a job has begun, so its substate casts no doubt on
        // a first start.
        let is_not_begun =
            attributes.get("substate") == NOT_BEGUN && (has_openpbs_form || tries > 1);
        Self {
            id,
            detail: Detail::Full,
            user: user
                .and_then(|name| name.split('@').next())
                .unwrap_or("")
                .into(),
            uid: attributes.get("execution_uid").parse().ok(),
            exec_host: ExecHost::default(),
            flavor: if has_openpbs_form {
                Flavor::OpenPbs
            } else {
                Flavor::Torque
            },
            vnodes: Vnodes::of(attributes).map(Box::new),
            vnode_cpus: None,
            // qstat writes `True`, and the job file has `1`.
            exclusive: placed_alone
                || matches!(
                    attributes.get("node_exclusive"),
                    "True" | "true" | "TRUE" | "1"
                ),
            published: Vec::new(),
            layout_is_cut: false,
            torque_cpusets: Vec::new(),
            asked: Asked::of(attributes),
            memory: Memory::of(attributes),
            start_time: attributes.get("start_time").parse().ok(),
            session,
            tries,
            is_starting: state == JobState::Running
                && (tries > 1 && session.is_none() || is_not_begun),
            // A record without a state has been through grep, or isn't from qstat. The job may then
            // have a comment that the record lacks.
            comment: (attributes.has("comment") || attributes.has("job_state"))
                .then(|| attributes.get("comment").into()),
            state,
            state_letter: attributes.get("job_state").into(),
            queue: attributes.get("queue").into(),
            exec_port: attributes.get("exec_port").into(),
            exec_gpus: Some(
                attributes
                    .get(if has_openpbs_form {
                        "resources_used.gpuset"
                    } else {
                        "exec_gpus"
                    })
                    .into(),
            ),
        }
    }

    fn read_allocation(&mut self, attributes: &Attributes) -> Result<()> {
        let given = |name| Some(attributes.get(name)).filter(|text| !text.is_empty());
        self.exec_host = given("exec_host")
            .map(str::parse)
            .transpose()?
            .unwrap_or_default();
        self.published = comment::read(attributes.get("comment"), &self.exec_host);
        if let Some(vnodes) = self
            .vnodes
            .as_ref()
            .filter(|vnodes| !vnodes.exec_vnode.is_empty())
        {
            // For a chunk that spans vnodes, `exec_host` says `*0`. Only `exec_vnode` has its CPUs.
            let chunks = vnodes.chunks()?;
            self.vnode_cpus = Some(chunks.iter().map(|chunk| chunk.ncpus).sum());
            if attributes.get("exec_host").contains("*0") {
                let counts = sum_by_host(&chunks, |chunk| chunk.ncpus);
                for host in &mut self.exec_host.0 {
                    let on_vnodes = counts.get(&short_name(&host.name)).copied();
                    host.count = host.count.max(on_vnodes.unwrap_or(0));
                }
            }
        }
        if let Some(text) = given("cpuset_string") {
            self.torque_cpusets = comment::by_host(text)
                .with_context(|| format!("bad cpuset_string \"{text:.80}\""))?;
        } else {
            self.torque_cpusets = cpus_of_tasks(attributes, &self.exec_host)?;
        }
        if let Some(text) = given("resources_used.cpuset") {
            let layout = comment::read_resources(text, attributes.get("resources_used.memset"));
            self.published =
                layout.with_context(|| format!("bad resources_used.cpuset \"{text:.80}\""))?;
            self.flavor = Flavor::OpenPbs;
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        is_running(&self.id, self.state, !self.exec_host.0.is_empty())
    }

    pub fn is_on_nodes(&self) -> bool {
        is_on_nodes(&self.id, self.state, !self.exec_host.0.is_empty())
    }

    /// The CPUs that the server shows on each of the job's hosts, in the order of `exec_host`.
    pub fn shown(&self) -> Vec<Shown> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        self.published.iter().for_each(|entry| {
            by_name
                .entry(short_name(&entry.host))
                .or_default()
                .push(entry)
        });
        let shown = |host: &Host| {
            let alike = by_name
                .get(&short_name(&host.name))
                .map_or(&[][..], Vec::as_slice);
            match super::find_host(alike, |entry| &entry.host, &host.name) {
                Some(entry) => Shown::Published {
                    cpus: entry.cpus.clone(),
                    mems: entry.mems.clone(),
                },
                None => Shown::without_layout(self.flavor, self.exclusive, &host.slots),
            }
        };
        self.exec_host.0.iter().map(shown).collect()
    }

    pub fn shown_on(&self, host: &Host) -> Shown {
        let mut hosts = self.exec_host.0.iter().zip(self.shown());
        hosts
            .find(|(other, _)| other.name == host.name)
            .map_or(Shown::Nothing, |(_, shown)| shown)
    }

    /// The most memory that the job can claim on that host, in bytes.
    pub fn memory_on(&self, host: &Host) -> u64 {
        match self.vnodes {
            Some(_) => self.share_on(host).unwrap_or_default().resident(),
            None => self.memory.most(host, &self.exec_host),
        }
    }

    /// The names of the job's hosts. There are none if the source shows only one host's part of the
    /// job.
    pub fn all_hosts(&self) -> impl Iterator<Item = &str> {
        let hosts = self
            .exec_host
            .0
            .iter()
            .filter(|_| self.detail != Detail::NodeList);
        hosts.map(|host| host.name.as_str())
    }

    /// The bytes of memory that the job has asked for, over all its hosts. `None` if it states
    /// none.
    pub fn memory_in_all(&self) -> Option<u64> {
        let sum = match &self.vnodes {
            Some(vnodes) => memory_of(&vnodes.chunks().ok()?),
            None => self.memory.in_all(&self.exec_host),
        };
        Some(sum.resident()).filter(|&bytes| bytes > 0)
    }

    /// That host's share of the memory that the job has asked for.
    pub fn share_on(&self, host: &Host) -> Result<Share, UnknownShare> {
        let Some(vnodes) = &self.vnodes else {
            return self.memory.share(host, &self.exec_host);
        };
        match vnodes.chunks_on(&host.name) {
            Ok(chunks) => Ok(memory_of(&chunks)),
            Err(_) => Err(UnknownShare::BadSize("select".to_owned())),
        }
    }

    /// The job's GPUs on that host, or `None` if the source doesn't show them.
    pub fn gpus_on(&self, host: &Host) -> Option<Gpus> {
        let index = self
            .exec_host
            .0
            .iter()
            .position(|other| other.name == host.name)?;
        self.gpus().swap_remove(index)
    }

    /// The job's GPUs on each of its hosts, in the order of `exec_host`. Torque writes them as
    /// `n1-gpu/0+n1-gpu/1`, and on OpenPBS they are published as `{"n1": "0-1"}`.
    pub fn gpus(&self) -> Vec<Option<Gpus>> {
        let text = self.exec_gpus.as_deref().unwrap_or("");
        let of_torque = text.split('+').filter_map(|entry| {
            let (name, numbers) = entry.trim().split_once("-gpu/")?;
            Some((name.to_owned(), numbers.parse().ok()?))
        });
        let mut shown = HashMap::<_, Gpus>::new();
        for (name, gpus) in comment::object(text).unwrap_or_else(|| of_torque.collect()) {
            let so_far = shown.entry(short_name(&name)).or_default();
            *so_far = so_far.union(&gpus);
        }
        let with_gpus = self.vnodes.as_ref().filter(|vnodes| vnodes.names_gpus());
        let chunks = with_gpus.and_then(|vnodes| vnodes.chunks().ok());
        let due = sum_by_host(&chunks.unwrap_or_default(), |chunk| chunk.ngpus);
        let on = |host: &Host| {
            let name = short_name(&host.name);
            let has_none =
                self.exec_gpus.is_some() && due.get(&name).is_none_or(|&count| count == 0);
            shown.get(&name).cloned().or(has_none.then(Gpus::default))
        };
        self.exec_host.0.iter().map(on).collect()
    }

    /// The job's moms, in the order of `exec_host`. Their ports are known only from `exec_port`.
    pub fn moms(&self) -> impl Iterator<Item = Address<'_>> {
        let ports: Vec<_> = self.exec_port.split('+').collect();
        self.exec_host.0.iter().map(move |host| {
            let port = ports
                .get(host.entry)
                .and_then(|port| port.trim().parse().ok());
            (host.name.as_str(), port)
        })
    }
}

/// Whether a job has its CPUs now. The server shows an array's parent as running too, but a parent
/// has no hosts.
pub fn is_running(id: &JobId, state: JobState, has_hosts: bool) -> bool {
    !id.is_array_parent()
        && (state == JobState::Running || state == JobState::Unstated && has_hosts)
}

/// Whether a job is running, exiting, suspended or on its way to a node.
pub fn is_on_nodes(id: &JobId, state: JobState, has_hosts: bool) -> bool {
    match state {
        JobState::InTransit | JobState::Suspended | JobState::Exiting => !id.is_array_parent(),
        _ => is_running(id, state, has_hosts),
    }
}

/// Reads a job's state from its letter in `qstat`. No other code knows what the letters mean.
pub fn parse_state(letter: &str) -> JobState {
    match letter {
        "Q" | "W" => JobState::Queued,
        "H" => JobState::Held,
        "T" => JobState::InTransit,
        // An array that has begun is `R` on Torque, and `B` on OpenPBS.
        "R" | "B" => JobState::Running,
        // `U` is a job that OpenPBS has suspended because its workstation is in use.
        "S" | "U" => JobState::Suspended,
        "E" => JobState::Exiting,
        "C" | "F" | "X" => JobState::Finished,
        "M" => JobState::Moved,
        "" => JobState::Unstated,
        _ => JobState::Other,
    }
}

fn sum_by_host(chunks: &[Chunk], amount: fn(&Chunk) -> usize) -> HashMap<CompactString, usize> {
    let mut sums = HashMap::new();
    for chunk in chunks {
        *sums.entry(short_name(&chunk.host)).or_default() += amount(chunk);
    }
    sums
}

/// Collects the CPUs on each host from Torque's `task_usage`. Each task has a `cpu_list` and then a
/// `host`. If the `host` is missing, as it can be after grep, only a job on one host can be read.
fn cpus_of_tasks(attributes: &Attributes, all: &ExecHost) -> Result<Vec<(String, Cpus)>> {
    let mut by_host = BTreeMap::<&str, Vec<Cpus>>::new();
    let mut fields = attributes.of_tasks().peekable();
    while let Some((name, list)) = fields.next() {
        let Some(task) = name.strip_suffix("cpu_list") else {
            continue;
        };
        let host = match (fields.peek(), &all.0[..]) {
            (Some((next, host)), _) if next.strip_prefix(task) == Some("host") => host,
            (_, [only]) => only.name.as_str(),
            _ => return Ok(Vec::new()),
        };
        let cpus = list.parse().with_context(|| format!("bad {name:.80}"))?;
        by_host.entry(host).or_default().push(cpus);
    }
    let union = |(host, cpus): (&str, Vec<Cpus>)| (host.to_owned(), Cpus::union_of(&cpus));
    Ok(by_host
        .into_iter()
        .map(union)
        .filter(|(_, cpus)| !cpus.is_empty())
        .collect())
}

/// Makes job 1 with those attributes, for the tests of this crate and of other crates.
pub fn example(attributes: &[(&str, &str)]) -> Job {
    let pairs = [("Job_Id", "1.srv")].iter().chain(attributes);
    Job::from_attributes(pairs.copied().collect()).unwrap()
}

#[cfg(test)]
mod tests {
    use super::{example as job, *};

    #[test]
    fn gpus_and_ports_are_those_of_the_host() {
        let job = job(&[
            ("exec_host", "a/0+a/1+b/0"),
            ("exec_port", "15003+15003+30003"),
            ("exec_gpus", "a-gpu/1+b-gpu/3+b-gpu/2"),
        ]);
        assert_eq!(job.gpus_on(&job.exec_host.0[1]), "2-3".parse().ok());
        assert_eq!(job.moms().nth(1).unwrap().1, Some(30003));
    }

    #[test]
    fn a_published_layout_outranks_exclusive_which_outranks_the_slots() {
        let shown = |attributes: &[(&str, &str)]| {
            let job = job(&[&[("exec_host", "a/4-5")], attributes].concat());
            job.shown_on(&job.exec_host.0[0])
        };
        assert_eq!(shown(&[]), Shown::Literal("4-5".parse().unwrap()));
        assert_eq!(shown(&[("node_exclusive", "True")]), Shown::WholeNode);
        assert_eq!(
            shown(&[
                ("node_exclusive", "1"),
                ("comment", "cpuset a:8-9 memset a:1")
            ]),
            Shown::Published {
                cpus: "8-9".parse().unwrap(),
                mems: "1".parse().ok()
            }
        );
    }
}
