//! Deals a job's GPUs out to its ranks.

use cpusetctl_linux::{
    machine::{Machine, gpu::Inventory},
    sets::{Cpus, Gpus},
};
use itertools::Itertools;

use super::Environment;

/// CUDA and AMD's HIP both go by this variable.
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";

/// A GPU that a rank can get.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offered {
    /// The GPU's number, as the server and `cpusetctl show` have it. `None` for a GPU that is
    /// known only from `CUDA_VISIBLE_DEVICES`, as by its UUID.
    pub number: Option<u32>,
    /// What `CUDA_VISIBLE_DEVICES` calls the GPU.
    pub name: String,
    /// `None` if it is unknown, or if the GPU has MIG instances that the user may name by theirs.
    pub uuid: Option<String>,
    /// The GPU's NUMA node, if that is known.
    pub node: Option<u32>,
}

/// The GPUs that a process can open, as CUDA numbers them: from 0, by their PCI addresses. A MIG
/// instance goes by its UUID.
pub fn as_cuda_counts(inventory: &Inventory, open: &Gpus) -> Vec<Offered> {
    let gpus = inventory
        .gpus
        .iter()
        .filter(|(number, _)| open.contains(**number));
    let by_address = gpus.sorted_by_key(|(_, gpu)| &gpu.address).enumerate();
    let offer = by_address.map(|(index, (&number, gpu))| Offered {
        number: Some(number),
        name: (gpu.instance.and(gpu.uuid.clone())).unwrap_or(index.to_string()),
        uuid: gpu.uuid.clone(),
        node: gpu.node,
    });
    offer.collect()
}

/// The smallest number of GPUs that a chunk with GPUs asks for, in an OpenPBS request. A host on which
/// the job has any GPUs has at least so many.
pub fn fewest_in_a_chunk(request: &str) -> Option<usize> {
    let resources = request.split(['+', ':']);
    let counts = resources.filter_map(|resource| resource.strip_prefix("ngpus=")?.parse().ok());
    counts.filter(|&count| count > 0).min()
}

/// The GPUs to deal out, of those that the process can `open`. `of_job` is `None` if nothing says
/// which GPUs the job has.
///
/// `CUDA_VISIBLE_DEVICES` can narrow the job's GPUs. But it counts for nothing if it names others,
/// because a launcher can have copied it from the job's first host.
pub fn to_deal(open: &[Offered], of_job: Option<&Gpus>, environment: &Environment) -> Vec<Offered> {
    let is_the_jobs = |gpu: &Offered| match (of_job, gpu.number) {
        (Some(of_job), Some(number)) => of_job.contains(number),
        (Some(_), None) => {
            gpu.name.parse::<u32>().is_err() && open.iter().any(|gpu| gpu.uuid.is_none())
        }
        (None, _) => true,
    };
    let by_name = |name: &str| {
        // CUDA takes the start of a UUID for the whole.
        let has_uuid = |gpu: &Offered| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(name));
        let found = open.iter().find(|gpu| gpu.name == name || has_uuid(gpu));
        Offered {
            name: name.to_owned(),
            ..found.cloned().unwrap_or_default()
        }
    };
    let named = environment.get(VISIBLE).map(|list| {
        // CUDA reads the list up to the first name that can't be a GPU's, such as `-1`.
        let names = list.split(',').map(str::trim);
        let valid = names.take_while(|name| name.starts_with(char::is_alphanumeric));
        valid.map(by_name).collect_vec()
    });
    match (named, of_job) {
        (Some(named), _) if named.iter().all(is_the_jobs) => named,
        (_, Some(_)) => open
            .iter()
            .filter(|gpu| is_the_jobs(gpu))
            .cloned()
            .collect(),
        (_, None) => Vec::new(),
    }
}

/// Returns each rank's GPUs. Every rank gets a GPU, and every GPU a rank. The numbers are as even as
/// they can be, and within that each rank gets the nearest GPUs.
pub fn deal<'a>(machine: &Machine, shares: &[Cpus], gpus: &'a [Offered]) -> Vec<Vec<&'a Offered>> {
    let mut dealt = vec![Vec::new(); shares.len()];
    if gpus.is_empty() {
        return dealt;
    }
    let distances_from = |share| {
        let homes = machine
            .domains_of(share)
            .flat_map(|domain| domain.home().iter());
        let homes = homes.collect_vec();
        let to = |gpu: &Offered| {
            let each = homes
                .iter()
                .filter_map(|&home| Some(machine.distance(home, gpu.node?)));
            // The farthest node counts too, so that a rank on several nodes chooses after a rank that
            // is wholly beside the GPU.
            (each.minmax().into_option()).map_or(u64::MAX, |(nearest, farthest)| nearest + farthest)
        };
        gpus.iter().map(to).collect_vec()
    };
    let distances = shares.iter().map(distances_from).collect_vec();
    if shares.len() >= gpus.len() {
        let seats = seat(shares.len(), gpus.len(), |rank, gpu| distances[rank][gpu]);
        (0..)
            .zip(seats)
            .for_each(|(rank, gpu)| dealt[rank].push(&gpus[gpu]));
    } else {
        let seats = seat(gpus.len(), shares.len(), |gpu, rank| distances[rank][gpu]);
        (gpus.iter().zip(seats)).for_each(|(gpu, rank)| dealt[rank].push(gpu));
    }
    dealt
}

/// Seats `guests` at `tables`, which are no more than the guests, and returns each guest's table.
/// No table gets more than one guest above any other. The shortest distances are served first.
fn seat(guests: usize, tables: usize, distance: impl Fn(usize, usize) -> u64) -> Vec<usize> {
    let (each, mut spare_seats) = (guests / tables, guests % tables);
    let (mut table_of, mut taken) = (vec![None; guests], vec![0; tables]);
    let pairs = (0..guests).cartesian_product(0..tables);
    let by_distance = pairs.into_group_map_by(|&(guest, table)| distance(guest, table));
    for (_, pairs) in by_distance.into_iter().sorted() {
        // A spare seat is given only to a guest who finds no ordinary seat at this distance.
        for is_spare in [false, true] {
            for &(guest, table) in &pairs {
                let has_room = match is_spare {
                    false => taken[table] < each,
                    true => taken[table] == each && spare_seats > 0,
                };
                if has_room && table_of[guest].is_none() {
                    table_of[guest] = Some(table);
                    taken[table] += 1;
                    spare_seats -= usize::from(is_spare);
                }
            }
        }
    }
    table_of.into_iter().flatten().collect()
}

/// The variables that give a rank its GPUs.
pub fn variables(own: &[&Offered], environment: &Environment) -> Vec<(&'static str, String)> {
    if own.is_empty() {
        return Vec::new();
    }
    let mut variables = vec![(VISIBLE, own.iter().map(|gpu| &gpu.name).join(","))];
    // CUDA's own order puts the fastest GPU first.
    if environment.filled(ORDER).is_none() {
        variables.push((ORDER, "PCI_BUS_ID".to_owned()));
    }
    variables
}

/// A rank's GPUs for people to read: by their numbers, or else as the user has named them.
pub fn label(own: &[&Offered]) -> String {
    match own.iter().map(|gpu| gpu.number).collect::<Option<Gpus>>() {
        Some(numbers) => numbers.to_string(),
        None => own.iter().map(|gpu| &gpu.name).join(","),
    }
}
