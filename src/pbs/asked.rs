//! How many CPUs a job asked for, which is not always how many it got.

use super::Attributes;

/// Where Torque keeps a job's `-L` options, from the command line or the script.
pub const L_REQUEST: &str = "L_Request";

#[derive(Clone, Debug, PartialEq)]
pub struct Asked {
    pub cpus: usize,
    pub way: Way,
}

/// The spelling that the count comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Nodes,
    /// A bare count of nodes that isn't on qsub's command line, and so may be the queue's.
    NodesNotTyped,
    /// With or without `nodes`.
    Procs,
    Ncpus,
    Other,
    /// The input has cut the figure short or lacks it.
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

    /// Torque counts `nodes` plus `procs`, and `ncpus` only without either: beside them it is a
    /// queue's default. `None` if the job names no count.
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
            // The server has added `default_chunk` to that sum.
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

/// The CPUs that a job is sure to be granted, by its resources as a mom lists them, such as
/// `mem=1gb,nodes=2:ppn=4`. Torque grants `ncpus=4` a single slot, so that doesn't count.
pub fn cpus_in_resources(resources: &str) -> Option<usize> {
    let value = |name: &str| {
        let mut parts = resources.split(',');
        parts.find_map(|part| part.strip_prefix(name)).unwrap_or("")
    };
    let nodes = value("nodes=").split('#').next().unwrap_or("");
    let counts = [
        sum_of_parts(value("select="), "ncpus="),
        sum_of_parts(nodes, "ppn="),
        value("procs=").parse().ok(),
    ];
    counts.into_iter().flatten().reduce(usize::saturating_add)
}

/// A stock Torque adds `nodes=1` to a job that names no nodes.
fn has_default_node(attributes: &Attributes) -> bool {
    let typed = attributes.get("submit_args");
    nodes(attributes) == "1" && (typed.contains("ncpus=") || !typed.contains("nodes="))
}

/// A job that names no nodes takes its queue's `resources_default.nodes` or, where Torque was built
/// with `--enable-maxdefault`, its `resources_max.nodes`. Nothing in the job tells that from a `#PBS`
/// line, but those mostly have a `ppn`.
fn may_be_inherited(attributes: &Attributes) -> bool {
    let typed = attributes.get("submit_args");
    nodes(attributes).parse::<u32>().is_ok() && !typed.is_empty() && !typed.contains("nodes=")
}

fn nodes(attributes: &Attributes) -> &str {
    let request = attributes.get("Resource_List.nodes");
    request.split('#').next().unwrap_or("")
}

/// How many tasks each part has, and how many slots each of those.
pub fn tasks_of_nodes_and_procs(attributes: &Attributes) -> Vec<(usize, usize)> {
    let procs = attributes.get("Resource_List.procs").parse::<u32>().ok();
    let of_procs = procs.map(|count| (count as usize, 1));
    parts(nodes(attributes), "ppn=")
        .flatten()
        .chain(of_procs)
        .collect()
}

/// The count and size of each part of `2:skylake:ppn=8+host:ppn=4` or `5:ncpus=13`, or `None` for a
/// size that is no number. A part without a count is one, and so is its size.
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

/// The outer `None` is for a field that is absent, the inner for one that is no number.
fn field(part: &str, name: &str) -> Option<Option<usize>> {
    let value = part
        .split(':')
        .find_map(|field| field.trim().strip_prefix(name))?;
    Some(value.parse::<u32>().ok().map(|number| number as usize))
}

/// `-L tasks=2:lprocs=14`, as the server has taken it apart, or else as it was typed.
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
    // A build with cgroups describes every job in this way, and one of `ncpus=4` as a single CPU.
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

/// The values of `-L`. Without `L_Request`, only those on qsub's command line are known.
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

/// A request for that many CPUs that every scheduler honours, on nodes that have `per_node` each.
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
