//! `cpusetctl nodes`, from saved output.

mod common;

use common::{Ran, capture, pbsnodes, qstat_f, run_with};

const FIELDS: [&str; 5] = ["name", "cpus", "free_cpus", "gpus", "free_gpus"];

fn nodes(flags: &[&str], input: &str) -> Ran {
    run_with("", &[&["nodes", "-"], flags].concat(), input.as_bytes())
}

fn rows(input: &str) -> Vec<String> {
    nodes(&["--json"], input).rows("nodes", &FIELDS)
}

#[test]
fn only_a_node_that_takes_jobs_has_free_cpus() {
    let input = [
        pbsnodes("a", "state=free np=8 jobs=0-2/1.s"),
        pbsnodes("b", "state=offline np=8 jobs=0/2.s"),
        pbsnodes("c", "state=down np=8"),
        pbsnodes("d", "state=job-exclusive np=8 jobs=0/3.s"),
        pbsnodes("e", "state=busy np=8"),
        pbsnodes("f", "state=free np=8 power_state=Sleep"),
        pbsnodes("g", "state=free np=4"),
    ]
    .concat();
    let free = nodes(&["--json"], &input).rows("nodes", &["free_cpus"]);
    assert_eq!(free, ["5", "0", "0", "0", "0", "0", "4"]);

    let picture = nodes(&[], &input).stdout;
    for part in [
        "a     ###.....  free",
        "b     #-------  offline",
        "free (.): 9",
        "5 CPUs on one node, or 4 on each of 2",
    ] {
        assert!(picture.contains(part), "{part}: {picture}");
    }
    assert!(!picture.contains('\x1b'));
    assert_eq!(
        nodes(&["--free", "--json"], &input).rows("nodes", &["name"]),
        ["a", "g"]
    );
}

#[test]
fn torques_free_gpus_are_unknown_until_the_jobs_are_given_too() {
    let node = pbsnodes("a", "state=free np=8 gpus=4 jobs=0/1.s");
    assert_eq!(rows(&node), ["a 8 7 4 null"]);
    let job = qstat_f("1.s", "job_state=R exec_host=a/0 exec_gpus=a-gpu/1+a-gpu/2");
    assert_eq!(rows(&(node + &job)), ["a 8 7 4 2"]);
}

#[test]
fn vnodes_fold_into_their_host_however_often_they_are_pasted() {
    let vnodes = [
        pbsnodes("h", "Mom=h state=free +host=h +ncpus=0 -ncpus=0"),
        pbsnodes(
            "h[0]",
            "Mom=h state=job-exclusive +host=h +ncpus=8 +ngpus=1 -ncpus=2",
        ),
        pbsnodes(
            "other",
            "Mom=h state=free +host=h +ncpus=8 +ngpus=2 -ncpus=3 -ngpus=1",
        ),
    ]
    .concat();
    let host = pbsnodes(
        "h",
        "Mom=h state=<various> +host=h +ncpus=16 +ngpus=3 -ncpus=5 -ngpus=1",
    );
    for input in [
        vnodes.clone(),
        vnodes.repeat(2),
        host.clone() + &vnodes,
        vnodes + &host,
    ] {
        assert_eq!(rows(&input), ["h 16 5 3 1"], "{input}");
    }
}

#[test]
fn every_form_of_one_moment_gives_the_same_picture() {
    for (text, other) in [
        (
            "torque/mismatch/pbsnodes.txt",
            "torque/mismatch/pbsnodes-x.xml",
        ),
        ("openpbs/pbsnodes-av.txt", "openpbs/pbsnodes-av.json"),
    ] {
        let expected = rows(&capture(text));
        assert!(expected.iter().all(|row| !row.contains("null")) && !expected.is_empty());
        assert_eq!(rows(&capture(other)), expected);
    }
    nodes(&[], &capture("openpbs/qstat-f.txt")).assert_refused(2, &["no nodes", "pbsnodes -a"]);
}
