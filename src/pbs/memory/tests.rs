use super::{Share, UnknownShare};
use crate::{Job, test_job};

/// Makes a job from `NAME=VALUE` pairs. A name without a dot or an underscore is under
/// `Resource_List`.
fn job(exec_host: &str, request: &str) -> Job {
    let in_full = |(name, value): (&str, _)| match name.contains(['.', '_']) {
        true => (name.to_owned(), value),
        false => (format!("Resource_List.{name}"), value),
    };
    let pairs: Vec<_> = request
        .split(' ')
        .filter_map(|pair| pair.split_once('='))
        .map(in_full)
        .collect();
    let wanted = pairs
        .iter()
        .map(|(name, value)| (name.as_str(), *value))
        .filter(|(name, _)| Job::wants(name));
    test_job(&wanted.chain([("exec_host", exec_host)]).collect::<Vec<_>>())
}

fn shares(job: &Job) -> Result<Vec<(u64, u64)>, UnknownShare> {
    let in_gigabytes = |Share { mem, vmem }| (mem >> 30, vmem >> 30);
    job.exec_host
        .0
        .iter()
        .map(|host| job.memory.share(host, &job.exec_host).map(in_gigabytes))
        .collect()
}

#[test]
fn every_way_of_stating_memory_counts() {
    for (exec_host, request, gigabytes) in [
        (
            "a/0+b/0-2",
            "Resource_List.mem=8gb Resource_List.pmem=1gb Resource_List.nodes=a+b:ppn=3",
            &[4, 6][..],
        ),
        ("a/0-2", "Resource_List.pmem=1gb", &[3]),
        (
            "a/0+a/1+b/0-3",
            "Resource_List.mem=6gb Resource_List.nodes=2+1:ppn=4",
            &[4, 4],
        ),
        ("a/0+b/0", "Resource_List.vmem=8gb", &[4, 4]),
        ("a/0-1", "Resource_List.pvmem=2gb", &[4]),
        ("a/0", "Resource_List.mem=1gb Resource_List.vmem=8gb", &[1]),
        (
            "a/0-3+b/0-1",
            "req_information.task_count.0=3 req_information.lprocs.0=2 req_information.memory.0=1048576kb",
            &[2, 1],
        ),
        (
            "a/0-1",
            "req_information.task_count.0=2 req_information.swap.0=3gb",
            &[6],
        ),
        (
            "a/0-3",
            "submit_args=-Ltasks=2:lprocs=2:memory=2gb:swap=9gb",
            &[4],
        ),
        ("a/0", "Resource_List.walltime=1", &[0]),
    ] {
        let job = job(exec_host, request);
        let found: Vec<_> = job
            .exec_host
            .0
            .iter()
            .map(|host| job.memory_on(host) >> 30)
            .collect();
        assert_eq!(found, gigabytes, "{request}");
    }
}

#[test]
fn a_hosts_share_goes_by_its_tasks() {
    for (exec_host, request, expected) in [
        (
            "a/0+b/0-2",
            "nodes=1:ppn=1+1:ppn=3 mem=8gb",
            &[(4, 0), (4, 0)][..],
        ),
        (
            "a/0+b/0-2",
            "nodes=1:ppn=1+1:ppn=3 mem=8gb pmem=2gb",
            &[(4, 0), (6, 0)],
        ),
        (
            "a/0+b/0+b/1+b/2",
            "nodes=1:ppn=1+1:ppn=3 mem=8gb",
            &[(4, 0), (4, 0)],
        ),
        (
            "a/0-3+b/0-1",
            "nodes=3:ppn=2 mem=6gb vmem=9gb",
            &[(4, 6), (2, 3)],
        ),
        ("a/0-2+b/0", "procs=4 vmem=8gb", &[(0, 6), (0, 2)]),
        ("a/0", "ncpus=4 mem=8gb", &[(8, 0)]),
        ("a/0-1", "nodes=1:ppn=2 pmem=1gb pvmem=3gb", &[(2, 6)]),
        (
            "a/0-3+b/0-1",
            "submit_args=-Ltasks=3:lprocs=2:memory=2gb:swap=3gb",
            &[(4, 6), (2, 3)],
        ),
        (
            "a/0-1",
            "submit_args=-Ltasks=1:memory=2gb-Ltasks=1:swap=3gb",
            &[(5, 5)],
        ),
        ("a/0", "walltime=1", &[(0, 0)]),
    ] {
        assert_eq!(
            shares(&job(exec_host, request)).unwrap(),
            expected,
            "{request}"
        );
    }
}

#[test]
fn a_share_that_cannot_be_known_is_not_guessed() {
    let bad = UnknownShare::BadSize("Resource_List.vmem=lots".to_owned());
    assert_eq!(shares(&job("a/0", "mem=1gb vmem=lots")), Err(bad));
    for (own_part, request, total, expected) in [
        ("a/0-2", "nodes=1:ppn=1+1:ppn=3 mem=8gb", Some(4), Some(4)),
        ("a/0-1", "nodes=2:ppn=1+1:ppn=2 mem=9gb", Some(4), None),
        ("a/0-1", "nodes=2:ppn=1+1:ppn=2 pmem=1gb", Some(4), Some(2)),
        ("a/0-1", "nodes=4:ppn=2 mem=8gb", Some(8), Some(2)),
        ("a/0-1", "mem=8gb", None, None),
        ("a/0-1", "walltime=1", None, None),
        ("a/0", "walltime=1", None, Some(0)),
        ("a/0", "mem=8gb", None, Some(8)),
    ] {
        let mut job = job(own_part, request);
        job.memory.know_only_one_host(total);
        let expected = expected
            .map(|mem| vec![(mem, 0)])
            .ok_or(UnknownShare::Hidden);
        assert_eq!(shares(&job), expected, "{request}");
    }
}
