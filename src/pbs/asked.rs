//! Works out how many CPUs a job has asked for. That isn't always how many it gets.

use super::Attributes;

/// The attribute in which Torque keeps a job's `-L` options, from the command line or the script.
pub const L_REQUEST: &str = "L_Request";

/// The number of CPUs that a job has asked for, and the way in which it has asked.
#[derive(Clone, Debug, PartialEq)]
pub struct Asked {
    pub cpus: usize,
    pub way: Way,
}

/// The part of the request that the number of CPUs comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Nodes,
    /// `nodes=N` without `ppn`, where qsub's command line has no `nodes`. It may come from the
    /// queue.
    NodesNotTyped,
    /// `procs`, with or without `nodes`.
    Procs,
    Ncpus,
    /// `select`, `-L`, or a column in a table of qstat.
    Other,
    /// The number is only a lower bound, because the source has cut it short or lacks it.
    AtLeast,
}

impl Asked {
    pub fn wants(attribute: &str) -> bool {
        matches!(
            attribute,
            "Resource_List.nodes"
                | "Resource_List.procs"
                | "Resource_List.ncpus"
                | "Resource_List.select"
                | "submit_args"
                | L_REQUEST
                | "request_version"
        ) || attribute
            .strip_prefix("req_information.")
            .is_some_and(|rest| rest.starts_with("task_count.") || rest.starts_with("lprocs."))
    }

    /// Returns `None` if the job names no number of CPUs.
    ///
    /// Torque adds up `nodes` and `procs`. It counts `ncpus` only if the job has neither, because
    /// beside them `ncpus` is a queue's default.
    pub fn of(attributes: &Attributes) -> Option<Self> {
        let number = |name| {
            attributes
                .get(name)
                .parse::<u32>()
                .ok()
                .map(|number| number as usize)
        };
        let nodes = sum_of_parts(nodes(attributes), "ppn=");
        let select = sum_of_parts(attributes.get("Resource_List.select"), "ncpus=");
        let (cpus, way) = match (
            select,
            nodes,
            number("Resource_List.procs"),
            number("Resource_List.ncpus"),
        ) {
            // `Resource_List.ncpus` is the better sum, because the server has added its
            // `default_chunk` there.
            (Some(cpus), .., sum) => (sum.unwrap_or(cpus), Way::Other),
            (_, Some(1), None, Some(cpus @ 2..)) if has_default_node(attributes) => {
                (cpus, Way::Ncpus)
            }
            (_, nodes, Some(procs), _) => (nodes.unwrap_or(0).saturating_add(procs), Way::Procs),
            (_, Some(cpus @ 2..), ..) if may_be_inherited(attributes) => (cpus, Way::NodesNotTyped),
            (_, Some(cpus), ..) => (cpus, Way::Nodes),
            (.., ncpus) => tasks(attributes)
                .map(|cpus| (cpus, Way::Other))
                .or(ncpus.map(|cpus| (cpus, Way::Ncpus)))?,
        };
        Some(Self { cpus, way })
    }
}

/// The number of CPUs that a job is sure to be granted. `resources` is the request as a mom lists
/// it, such as `mem=1gb,nodes=2:ppn=4`. `ncpus` doesn't count, because Torque grants `ncpus=4` a
/// single slot.
pub fn cpus_in_resources(resources: &str) -> Option<usize> {
    let value = |name| value_in(resources, name);
    let nodes = value("nodes=").split('#').next().unwrap_or("");
    let counts = [
        sum_of_parts(value("select="), "ncpus="),
        sum_of_parts(nodes, "ppn="),
        value("procs=").parse().ok(),
    ];
    counts.into_iter().flatten().reduce(usize::saturating_add)
}

/// The most hosts that a Torque job can have, or 0 if its `resources` don't tell. Several of a
/// request's nodes can end up on one host.
pub fn most_hosts(resources: &str) -> usize {
    let nodes = parts(value_in(resources, "nodes="), "ppn=").flatten();
    let procs = value_in(resources, "procs=").parse().unwrap_or(0);
    nodes.fold(procs, |sum, (count, _)| sum.saturating_add(count))
}

/// The value of one resource in a list such as `nodes=2,mem=1gb`, or nothing. `name` ends with its `=`.
pub fn value_in<'a>(resources: &'a str, name: &str) -> &'a str {
    let mut parts = resources.split(',');
    parts.find_map(|part| part.strip_prefix(name)).unwrap_or("")
}

/// Whether the job's `nodes=1` seems to be the default that a stock Torque adds to a job that names
/// no nodes.
fn has_default_node(attributes: &Attributes) -> bool {
    let typed = attributes.get("submit_args");
    nodes(attributes) == "1" && (typed.contains("ncpus=") || !typed.contains("nodes="))
}

/// Whether the job's `nodes` may come from its queue. A job that names no nodes gets the queue's
/// `resources_default.nodes`. If Torque was built with `--enable-maxdefault`, it can get
/// `resources_max.nodes`. The job doesn't show whether its `nodes` came from there or from a `#PBS`
/// line, but such a line usually has a `ppn`.
fn may_be_inherited(attributes: &Attributes) -> bool {
    let typed = attributes.get("submit_args");
    nodes(attributes).parse::<u32>().is_ok() && !typed.is_empty() && !typed.contains("nodes=")
}

fn nodes(attributes: &Attributes) -> &str {
    let request = attributes.get("Resource_List.nodes");
    request.split('#').next().unwrap_or("")
}

/// For each part of `nodes=` and for `procs=`, the number of tasks and the slots of each task. For
/// example, `nodes=2:ppn=4` is 2 tasks of 4 slots.
pub fn tasks_of_nodes_and_procs(attributes: &Attributes) -> Vec<(usize, usize)> {
    let procs = attributes.get("Resource_List.procs").parse::<u32>().ok();
    let of_procs = procs.map(|count| (count as usize, 1));
    parts(nodes(attributes), "ppn=")
        .flatten()
        .chain(of_procs)
        .collect()
}

/// Splits a request such as `2:skylake:ppn=8+host:ppn=4` or `5:ncpus=13` at its plus signs, and
/// returns the count and the size of each part. `size` is the field that has the size, such as
/// `ppn=`. A missing count or size is 1. A part whose size isn't a number gives `None`.
fn parts(request: &str, size: &str) -> impl Iterator<Item = Option<(usize, usize)>> {
    let parts = request.split('+').filter(|_| !request.is_empty());
    parts.map(move |part| {
        let count = part.split(':').next()?.trim().parse::<u32>().unwrap_or(1);
        Some((count as usize, field(part, size).unwrap_or(Some(1))?))
    })
}

fn sum_of_parts(request: &str, size: &str) -> Option<usize> {
    let sum = parts(request, size).try_fold(0, |sum: usize, part| {
        let (count, size) = part?;
        Some(sum.saturating_add(count.saturating_mul(size)))
    });
    sum.filter(|_| !request.is_empty())
}

/// Reads a field such as `ppn=8`. Returns `None` if the field is absent, and `Some(None)` if its
/// value isn't a number.
fn field(part: &str, name: &str) -> Option<Option<usize>> {
    let value = part
        .split(':')
        .find_map(|field| field.trim().strip_prefix(name))?;
    Some(value.parse::<u32>().ok().map(|number| number as usize))
}

/// The CPUs of a request such as `-L tasks=2:lprocs=14`. They come from the server's own breakdown
/// of the request if there is one, and otherwise from what the user typed.
fn tasks(attributes: &Attributes) -> Option<usize> {
    let parsed = attributes
        .under("req_information.task_count.")
        .map(|(index, count)| {
            let each = attributes.get(&format!("req_information.lprocs.{index}"));
            format!(
                "tasks={count}:lprocs={}",
                if each.is_empty() { "1" } else { each }
            )
        });
    let mut requests: Vec<_> = parsed.collect();
    // A Torque with cgroups has such a breakdown for every job, even without `-L`. It shows
    // `ncpus=4` as a single CPU, so it can't be used for that job.
    if requests.is_empty()
        || attributes.has("Resource_List.ncpus") && attributes.get("request_version") != "2"
    {
        requests = typed_tasks(attributes).map(str::to_owned).collect();
    }
    let cpus = |request: &String| {
        Some(
            field(request, "tasks=")??
                .saturating_mul(field(request, "lprocs=").unwrap_or(Some(1))?),
        )
    };
    requests.first()?;
    requests.iter().try_fold(0, |sum: usize, request| {
        Some(sum.saturating_add(cpus(request)?))
    })
}

/// The values of the job's `-L` options. Without `L_Request`, only the options on qsub's command
/// line are known.
pub fn typed_tasks(attributes: &Attributes) -> impl Iterator<Item = &str> {
    let source = if attributes.has(L_REQUEST) {
        L_REQUEST
    } else {
        "submit_args"
    };
    let values = attributes
        .get(source)
        .split("-L")
        .skip(1)
        .filter_map(|rest| rest.split_whitespace().next());
    values.filter(|request| request.starts_with("tasks="))
}

/// Suggests a request for that many CPUs that every scheduler honours. Each node has `per_node`
/// CPUs.
pub fn request_that_works(cpus: usize, per_node: usize) -> String {
    let nodes = cpus.div_ceil(per_node.max(1)).max(1);
    let parts = [
        (cpus % nodes, cpus / nodes + 1),
        (nodes - cpus % nodes, cpus / nodes),
    ];
    let parts: Vec<_> = parts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, each)| format!("{count}:ppn={each}"))
        .collect();
    format!("-l nodes={}", parts.join("+"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(resources: &str) -> Option<usize> {
        let pairs = resources.split(',').filter_map(|pair| pair.split_once('='));
        Asked::of(
            &pairs
                .map(|(name, value)| (format!("Resource_List.{name}"), value))
                .collect(),
        )
        .map(|asked| asked.cpus)
    }

    #[test]
    fn every_spelling_of_a_request_is_counted() {
        for (resources, cpus) in [
            ("nodes=1:ppn=2+2:ppn=3", 8),
            ("nodes=2:skylake:ppn=8", 16),
            ("nodes=host:ppn=4+other", 5),
            ("nodes=8", 8),
            ("nodes=2:ppn=4:gpus=2#excl", 8),
            ("nodes=1:ppn=3,ncpus=1", 3),
            ("procs=3", 3),
            ("nodes=2,procs=3", 5),
            ("ncpus=4", 4),
            ("nodes=1,ncpus=8", 8),
            ("select=2,ncpus=64", 64),
            ("select=5:ncpus=13+mem=1gb,ncpus=66", 66),
        ] {
            assert_eq!(asked(resources), Some(cpus), "{resources}");
        }
        assert_eq!((asked("walltime=1"), asked("nodes=1:ppn=x")), (None, None));
    }

    #[test]
    fn only_a_bare_count_that_was_not_typed_may_be_the_queues() {
        for (nodes, typed, way) in [
            ("4", "-q wide job.sh", Way::NodesNotTyped),
            ("4", "-l ncpus=2 job.sh", Way::NodesNotTyped),
            ("4", "-l nodes=4 job.sh", Way::Nodes),
            ("4:ppn=2", "job.sh", Way::Nodes),
            ("4", "", Way::Nodes),
            ("1", "job.sh", Way::Nodes),
        ] {
            let pairs = [("Resource_List.nodes", nodes), ("submit_args", typed)];
            let asked = Asked::of(&pairs.into_iter().collect());
            assert_eq!(asked.map(|asked| asked.way), Some(way), "{nodes} {typed}");
        }
    }

    #[test]
    fn tasks_are_counted_from_either_source() {
        let cpus = |pairs: &[(&str, &str)]| {
            Asked::of(&pairs.iter().copied().collect()).map(|asked| asked.cpus)
        };
        let parsed = [
            ("req_information.task_count.0", "2"),
            ("req_information.lprocs.0", "14"),
            ("req_information.task_count.1", "1"),
        ];
        assert_eq!(cpus(&parsed), Some(29));
        assert_eq!(
            cpus(&[("submit_args", "-N x -L tasks=1:lprocs=14 -Ltasks=2 job.sh")]),
            Some(16)
        );
        assert_eq!(cpus(&[("submit_args", "-L tasks=1:lprocs=all")]), None);
        assert_eq!(cpus(&[parsed[2], ("Resource_List.ncpus", "4")]), Some(4));
    }

    #[test]
    fn the_suggested_request_adds_up_and_fits_the_nodes() {
        assert_eq!(request_that_works(4, 16), "-l nodes=1:ppn=4");
        assert_eq!(request_that_works(32, 16), "-l nodes=2:ppn=16");
        assert_eq!(request_that_works(5, 4), "-l nodes=1:ppn=3+1:ppn=2");
    }
}
