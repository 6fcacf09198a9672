//! `usage` on saved output.

mod common;

use common::{Ran, capture, qstat_f, run_with};

fn usage(settings: &str, arguments: &[&str], input: &str) -> Ran {
    run_with(
        settings,
        &[&["usage", "--json", "-"], arguments].concat(),
        input.as_bytes(),
    )
}

fn counts(ran: &Ran) -> Vec<String> {
    ran.rows("rows", &["name", "jobs", "requested", "granted", "held"])
}

fn job(id: &str, exec_host: &str, resources: &str) -> String {
    let resources: Vec<_> = resources
        .split(',')
        .map(|resource| format!("Resource_List.{resource}"))
        .collect();
    qstat_f(
        id,
        &format!(
            "Job_Owner=ann@head job_state=R queue=work exec_host={exec_host} {}",
            resources.join(" ")
        ),
    )
}

fn one_slot_on_each(nodes: usize) -> String {
    (0..nodes)
        .map(|node| format!("n{node}/0"))
        .collect::<Vec<_>>()
        .join("+")
}

fn four_cpu_nodes() -> String {
    (0..32)
        .map(|node| format!("n{node}\n     state = free\n     np = 4\n\n"))
        .collect()
}

#[test]
fn requested_comes_from_the_request_and_granted_from_the_allocation() {
    for (input, expected, reason) in [
        (job("1.s", &one_slot_on_each(8), "nodes=8"), "1 8 8 8", ""),
        (
            job("1.s", "n/0-2", "ncpus=1,nodes=1:ppn=3")
                + &job("2.s", "n/3-4", "ncpus=1,nodes=1:ppn=2"),
            "2 5 5 5",
            "",
        ),
        (job("1.s", "n/0", "ncpus=4"), "1 4 1 1", "ncpus"),
        (job("1.s", "n/0", "procs=3"), "1 3 1 1", "procs"),
        (job("1.s", "n/0", "nodes=1,procs=2"), "1 3 1 1", "procs"),
        (job("1.s", "n/0+n/1-2", "nodes=1,procs=2"), "1 3 3 3", ""),
        (job("1.s", "a/0+b/0", "nodes=2,procs=3"), "1 5 2 2", "procs"),
        (
            job("1.s", "a/0+b/0+a/1-2", "nodes=2,procs=3"),
            "1 5 4 4",
            "procs",
        ),
    ] {
        let ran = usage("", &["--by", "queue"], &input);
        assert_eq!(
            (counts(&ran), ran.status),
            (vec![format!("work {expected}")], 0),
            "{input}"
        );
        let reasons = &ran.rows("rows", &["reasons"])[0];
        assert!(
            reasons.contains(reason) && reason.is_empty() == (reasons == "[]"),
            "{reasons}"
        );
    }
}

#[test]
fn an_exclusive_job_holds_whole_nodes_and_so_passes_a_limit() {
    let shared = job("1.s", &one_slot_on_each(32), "nodes=32:ppn=1");
    let exclusive = shared.replace("    queue", "    node_exclusive = True\n    queue");
    for (settings, job, held, status) in [
        ("", &exclusive, 128, 1),
        ("node_access = 'single-job'", &shared, 128, 1),
        ("", &shared, 32, 0),
    ] {
        let ran = usage(
            settings,
            &["--limit", "32"],
            &(job.clone() + &four_cpu_nodes()),
        );
        assert_eq!(
            (counts(&ran), ran.status),
            (vec![format!("ann 1 32 32 {held}")], status)
        );
    }
    let text = run_with(
        "",
        &["usage", "--limit", "32", "-"],
        (exclusive.clone() + &four_cpu_nodes()).as_bytes(),
    )
    .stdout;
    assert!(
        text.contains("128   ! over the limit of 32; an exclusive job holds whole nodes"),
        "{text}"
    );
    usage("", &["--limit", "32"], &exclusive).assert_refused(2, &["unknown size", "pbsnodes"]);
}

#[test]
fn only_jobs_that_hold_cpus_count() {
    let running = job("1.s", "n/0-1", "nodes=1:ppn=2");
    let others = ["C", "Q", "S"].into_iter().zip(2..).map(|(state, id)| {
        job(&format!("{id}.s"), "n/0", "nodes=1").replace("= R", &format!("= {state}"))
    });
    let parent =
        qstat_f("9[].s", "job_state=R Resource_List.nodes=4") + &qstat_f("9[1].s", "job_state=Q");
    assert_eq!(
        counts(&usage(
            "",
            &["--by", "job"],
            &(running + &others.collect::<String>() + &parent)
        )),
        ["1.s 1 2 2 2"]
    );
}

#[test]
fn every_format_gives_the_same_counts_and_a_job_in_two_counts_once() {
    let torque = ["qstat-f.txt", "qstat-x.xml", "qstat-an.txt"]
        .map(|name| capture(&format!("torque/mismatch/{name}")));
    for input in torque.iter().chain([&torque.concat()]) {
        assert_eq!(counts(&usage("", &[], input)), ["user1 3 16 16 16"]);
    }
    assert_eq!(
        counts(&usage(
            "",
            &["--by", "queue"],
            &capture("torque/pasted-report.txt")
        )),
        ["work 3 16 16 16"]
    );
    for name in ["qstat-f.txt", "qstat-f.json", "qstat-n1.txt"] {
        assert_eq!(
            counts(&usage("", &[], &capture(&format!("openpbs/{name}")))),
            ["user1 2 4 4 4"],
            "{name}"
        );
    }
}

#[test]
fn an_exclusive_openpbs_job_holds_its_hosts() {
    let job = qstat_f(
        "1.s",
        "euser=ann job_state=R exec_host=tg037/0*2 exec_vnode=(tg037:ncpus=2) Resource_List.place=scatter:excl Resource_List.select=1:ncpus=2",
    );
    let nodes = capture("openpbs/pbsnodes-av.txt")
        .lines()
        .filter(|line| !line.contains("jobs"))
        .collect::<Vec<_>>()
        .join("\n");
    assert_eq!(counts(&usage("", &[], &(job + &nodes))), ["ann 1 2 2 4"]);
}

#[test]
fn input_without_jobs_or_nodes_is_no_success() {
    usage("", &[], "hello\n").assert_refused(2, &["no jobs", "qstat -f"]);
}

#[test]
fn jobs_of_unknown_users_are_not_held_against_one_limit() {
    usage(
        "",
        &["--limit", "8"],
        &capture("torque/mismatch/pbsnodes.txt"),
    )
    .assert_refused(2, &["whose", "qstat -f"]);
}
