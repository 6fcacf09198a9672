//! `audit` on saved output, and `audit --cluster` on clients that print it.

mod common;

use std::{fs, os::unix::fs::PermissionsExt, time::SystemTime};

use common::{Ran, capture, corpus, qstat_f, run, run_with};

fn audit(input: impl AsRef<[u8]>) -> Ran {
    run_with("", &["audit", "--json", "-"], input.as_ref())
}

fn findings(ran: &Ran) -> Vec<String> {
    ran.rows("findings", &["kind", "job", "host", "server", "kernel"])
}

#[track_caller]
fn assert_audit(input: &str, checked: usize, expected: &[&str]) {
    let ran = audit(input);
    assert_eq!(findings(&ran), expected, "{input}");
    assert_eq!(ran.json()["checked"], checked, "{}", ran.stdout);
    assert_eq!(
        ran.status,
        if !expected.is_empty() {
            1
        } else if checked == 0 {
            2
        } else {
            0
        },
        "{}",
        ran.stderr
    );
}

fn cpuset(id: &str, cpus: &str) -> String {
    format!("/sys/fs/cgroup/cpuset/torque/{id}/cpuset.cpus:{cpus}\n")
}

fn node(name: &str, jobs: &str, status: &str) -> String {
    format!(
        "{name}\n     state = free\n     np = 16\n     jobs = {jobs}\n     status = {status}\n\n"
    )
}

#[test]
fn the_pasted_report_has_two_mismatches_however_it_was_mailed() {
    let report = capture("torque/pasted-report.txt");
    let each_line = |prefix: &str, end: &str| {
        report
            .lines()
            .map(|line| format!("{prefix}{line}{end}"))
            .collect::<String>()
            .into_bytes()
    };
    let utf16 = format!("\u{feff}{report}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let in_prose = format!(
        "Hi all,\n\nOn Tue, Ann wrote:\n{}\nAny idea? 2 of 3 = bad\n-- \nAnn\n",
        report.replace("pbsnodes", "\nand then\n$ pbsnodes")
    );
    for input in [
        each_line("", "\n"),
        each_line("> ", "\n"),
        each_line(">> > ", "\r\n>\r\n"),
        each_line("    ", "\n"),
        each_line("\t", " \n\n"),
        each_line("", "\r"),
        format!("\u{feff}{}", report.replace(' ', "\u{a0}")).into_bytes(),
        in_prose.into_bytes(),
        report
            .replace("cpus:", "cpus\x1b[m\x1b[K\x1b[36m:\x1b[m")
            .into_bytes(),
        utf16,
    ] {
        let ran = audit(&input);
        let expected = [
            "mismatch 113051.tgadm1 tg036 4-11 8-15",
            "mismatch 113072.tgadm1 tg036 12-15 4-7",
        ];
        assert_eq!(
            findings(&ran),
            expected,
            "{}",
            String::from_utf8_lossy(&input)
        );
        assert_eq!(
            (ran.status, &ran.json()["checked"], &ran.json()["version"]),
            (1, &3.into(), &1.into())
        );
    }
}

#[test]
fn the_text_names_the_cure_and_says_that_it_read_the_slots_as_literal() {
    let text = run_with(
        "",
        &["audit", "-"],
        capture("torque/pasted-report.txt").as_bytes(),
    )
    .stdout;
    for part in [
        "mismatch  113051.tgadm1  tg036  4-11    8-15",
        "mend it with:",
        "literal",
        "jobs checked: 3, unchecked: 0; findings: 2",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn every_format_of_one_moment_gives_the_same_findings_alone_and_mixed() {
    let part = |name: &str| capture(&format!("torque/mismatch/{name}"));
    let expected = [
        "mismatch 1.tg036 tg036 4-11 8-15",
        "mismatch 2.tg036 tg036 12-15 4-7",
    ];
    let formats = [
        "qstat-f.txt",
        "qstat-x.xml",
        "qstat-an.txt",
        "pbsnodes.txt",
        "pbsnodes-x.xml",
    ];
    for first in formats {
        assert_audit(&(part(first) + &part("cpusets.txt")), 3, &expected);
        for second in formats {
            assert_audit(
                &(part("cpusets.txt") + &part(first) + &part(second)),
                3,
                &expected,
            );
        }
    }
    // These have Torque's own cpuset_string.
    assert_audit(&part("qstat-f.txt"), 3, &expected);
    assert_audit(&part("qstat-x.xml"), 3, &expected);
    let unindented: Vec<_> = part("qstat-f.txt")
        .lines()
        .map(|line| format!("> {}", line.trim()))
        .collect();
    assert_audit(&unindented.join("\n\n"), 3, &expected);
}

#[test]
fn slot_lists_with_gaps_and_array_members_are_compared() {
    let kernel = cpuset("5.tg036", "1-2,4,6-7") + "\n$\n" + &cpuset("6[2].tg036", "2");
    for name in ["pbsnodes.txt", "pbsnodes-x.xml"] {
        assert_audit(
            &(capture(&format!("torque/fragmented/{name}")) + &kernel),
            2,
            &["mismatch 6[2].tg036 tg037 2-3 2"],
        );
    }
}

#[test]
fn openpbs_is_compared_by_what_is_published_and_never_by_exec_host() {
    let kernel = capture("openpbs/kernel.txt");
    for name in ["qstat-f.txt", "qstat-f.json"] {
        let server = capture(&format!("openpbs/{name}"));
        assert_audit(&(server.clone() + &kernel), 2, &[]);
        assert_audit(
            &(server + &kernel.replace("2-3", "2")),
            2,
            &["mismatch 1.tg036 tg037 2-3 2"],
        );
    }
    for name in ["qstat-n1.txt", "pbsnodes-av.txt", "pbsnodes-av.json"] {
        assert_audit(&(capture(&format!("openpbs/{name}")) + &kernel), 0, &[]);
    }
}

#[test]
fn a_published_layout_outranks_the_slots_and_torques_own_string() {
    let job = qstat_f(
        "1.s",
        "job_state=R exec_host=n/4-11 comment=cpuset_n:8-15_memset_n:1_|_ok cpuset_string=n:0-7",
    );
    assert_audit(&(job.clone() + &cpuset("1.s", "8-15")), 1, &[]);
    assert_audit(
        &(job.clone() + &cpuset("1.s", "4-11")),
        1,
        &["mismatch 1.s n 8-15 4-11"],
    );
    assert_audit(&job, 0, &[]);
    let moved = audit(job + &node("n", "4-11/1.s", "gres=cpusets:v1;5;0-15;@s;1:8-15/0/p;end"));
    assert_eq!(
        moved.rows("findings", &["kind", "mems"]),
        ["mismatch [\"1\",\"0\"]"]
    );
}

#[test]
fn a_report_gives_the_kinds_that_only_a_node_knows() {
    let jobs = [("1.s", "0"), ("2.s", "1"), ("3.s", "2"), ("4.s", "3")]
        .map(|(id, slot)| qstat_f(id, &format!("job_state=R exec_host=n/{slot}")));
    let status = "rectime=9,jobs=1.s 2.s 3.s 4.s 7.s,gres=cpusets:v1;5;0-15;@s;1:0/0/;2:9/1/p;4:3/0/n;5:4/0/s;6:5/0/;7:6/0/;end";
    let node = node("n", "0/1.s,1/2.s,2/3.s,3/4.s", status);
    assert_audit(
        &(jobs.concat() + &node),
        3,
        &[
            "unpublished 2.s n 1 9",
            "unconfined 3.s n 2 ",
            "stuck 5.s n  4",
            "orphan 6.s n  5",
        ],
    );
    // Without qstat, 2 may well be published, and 6 suspended.
    assert_audit(&node, 2, &["unconfined 3.s n 2 ", "stuck 5.s n  4"]);
}

#[test]
fn only_running_jobs_overlap() {
    let two = |state: &str| {
        qstat_f("1.s", &format!("job_state={state} exec_host=n/0-1"))
            + &qstat_f("2.s", "job_state=R exec_host=n.example.org/1-2")
            + &cpuset("2.s", "1-2")
    };
    assert_audit(&two("C"), 1, &[]);
    assert_audit(&(two("S") + &cpuset("1.s", "0-1")), 2, &[]);
    let ran = audit(two("R") + &cpuset("1.s", "0-1"));
    assert_eq!(
        ran.rows("findings", &["kind", "job", "other", "shared"]),
        ["overlap 2.s 1.s 1"]
    );
    assert_audit(
        &(two("C") + &cpuset("1.s", "0-1")),
        1,
        &["orphan 1.s n  0-1"],
    );
}

#[test]
fn an_exclusive_job_is_held_against_the_whole_node() {
    let job = qstat_f("1.s", "job_state=R exec_host=n/0 node_exclusive=True");
    assert_audit(
        &(job.clone() + &node("n", "0/1.s", "") + &cpuset("1.s", "0-15")),
        1,
        &[],
    );
    assert_audit(
        &(job.clone() + &node("n", "0/1.s", "") + &cpuset("1.s", "0")),
        1,
        &["mismatch 1.s n 0-15 0"],
    );
    assert_audit(&(job + &cpuset("1.s", "0-15")), 0, &[]);
}

#[test]
fn ids_that_qstat_has_cut_short_and_array_parents_are_understood() {
    let row = |id: &str, hosts: &str| format!("{id} u q name 1 1 1 -- -- R 00:00:01\n   {hosts}\n");
    let table = row("12[3].server.exam", "n/0")
        + &row("12[30].serv*", "n/1")
        + &row("12[].server.exam", "--");
    let kernel =
        cpuset("12[3].server.example.org", "0") + &cpuset("12[30].server.example.org", "2");
    assert_audit(&(table + &kernel), 2, &["mismatch 12[30].serv n 1 2"]);
}

#[test]
fn the_lines_of_a_job_on_several_hosts_go_to_the_right_ones() {
    let job = qstat_f("1.s", "job_state=R exec_host=a/0-3+b/8-11");
    assert_audit(
        &format!(
            "{job}a: {}b: {}",
            cpuset("1.s", "0-3"),
            cpuset("1.s", "0-3")
        ),
        1,
        &["mismatch 1.s b 8-11 0-3"],
    );
    assert_audit(
        &(job.clone() + &cpuset("1.s", "8-11") + &cpuset("1.s", "0-3")),
        1,
        &[],
    );
    let neighbour = qstat_f("2.s", "job_state=R exec_host=a/4");
    assert_audit(
        &(job + &neighbour + &cpuset("1.s", "8-11") + &cpuset("2.s", "4")),
        2,
        &["mismatch 1.s a 0-3 8-11"],
    );
}

#[test]
fn a_forged_record_does_not_hide_another_users_mismatch() {
    let victim = qstat_f("2.s", "job_state=R exec_host=n/4-11");
    let forged = ["job_state=C", "job_state=R exec_host=n/8-15"]
        .map(|attributes| qstat_f("2.s", attributes))
        .concat();
    let flood: String = (20..60)
        .map(|slot| qstat_f("2.s", &format!("job_state=C exec_host=n/{slot}")))
        .collect();
    let forger = format!(
        "Job Id: 1.s\n    job_state = Q\n    Variable_List = A=\n{forged}{flood}{}",
        cpuset("2.s", "4-11")
    );
    let found = findings(&audit(forger + &victim + &cpuset("2.s", "8-15")));
    assert!(
        found.contains(&"mismatch 2.s n 4-11 8-15".to_owned()),
        "{found:?}"
    );
}

#[test]
fn a_damaged_record_is_reported_and_the_rest_are_checked() {
    let good = qstat_f("2.s", "job_state=R exec_host=n/1") + &cpuset("2.s", "1");
    for (damaged, cause) in [
        (
            qstat_f("1.s", "job_state=R exec_host=n/0-4000000000"),
            "limit of 65535",
        ),
        (
            format!("<Job><Job_Id>1.s</Job_Id>{}</Job>\n", "<a>".repeat(50)),
            "deeper than 32",
        ),
        (
            "<Data><Job><Job_Id>1.s</Job_Id><exec_h\n".to_owned(),
            "1.s is cut short",
        ),
        (
            format!("{{\"Jobs\":{}\n", "[".repeat(100_000)),
            "limit of 32",
        ),
        (cpuset("1.s", "0-x"), "no number"),
    ] {
        let ran = audit(damaged + &good);
        ran.assert_refused(2, &["1 damaged record", cause]);
        assert_eq!(ran.json()["checked"], 1);
    }
}

#[test]
fn input_with_nothing_to_check_says_what_is_missing() {
    for empty in ["", "qstat: Unknown Job Id Error 9.s\n"] {
        audit(empty).assert_refused(2, &["nothing could be checked", "no jobs"]);
    }
    audit(cpuset("1.s", "0")).assert_refused(2, &["server's side is missing", "qstat -f"]);
    audit(capture("torque/mismatch/qstat-an.txt"))
        .assert_refused(2, &["kernel's side is missing", "cpuset.cpus"]);
    run(&["audit", "/no/such/file"]).assert_refused(2, &["/no/such/file"]);
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let input = qstat_f("1.s", "job_state=R euser=\x1b[2J\u{9b} exec_host=n/0")
        + &qstat_f("2.\x1b]0;x\x07", "job_state=R");
    for command in [
        &["audit", "-"][..],
        &["audit", "--json", "-"],
        &["usage", "-"],
        &["usage", "--json", "-"],
    ] {
        let ran = run_with("", command, input.as_bytes());
        assert!(
            ran.stdout.contains("\\u")
                && !(ran.stdout + &ran.stderr)
                    .contains(|character: char| character.is_control() && character != '\n')
        );
    }
}

#[test]
fn a_cluster_takes_two_calls_and_a_node_without_a_good_report_is_unchecked() {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let report = |id: usize, time: u64| format!("cpusets:v1;{time};0-3;@s;{id}:0/0/;end");
    let gres = [
        report(0, now),
        String::new(),
        report(2, now).replace(";end", ""),
        report(3, now - 3600),
        report(4, now),
    ];
    let (mut nodes, mut jobs) = (String::new(), String::new());
    for (id, gres) in gres.iter().enumerate() {
        nodes += &format!(
            "<Node><name>n{id}</name><state>free</state><jobs>0/{id}.s</jobs><status>gres={gres},x=y</status></Node>"
        );
        let start = if id == 4 { now + 1 } else { now - 7200 };
        jobs += &format!(
            "<Job><Job_Id>{id}.s</Job_Id><job_state>R</job_state><exec_host>n{id}/0</exec_host><start_time>{start}</start_time></Job>"
        );
    }
    let bin = temp_dir::TempDir::new().unwrap();
    for (client, records) in [("pbsnodes", nodes), ("qstat", jobs)] {
        let script = format!(
            "#!/bin/sh\necho {client} >>{}/calls\necho '<Data>{records}</Data>'\n",
            bin.path().display()
        );
        // Written by a child, since another test's fork could hold our own descriptor open while it
        // runs.
        fs::write(bin.path().join("script"), script).unwrap();
        assert!(
            std::process::Command::new("cp")
                .arg(bin.path().join("script"))
                .arg(bin.path().join(client))
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(bin.path().join(client), fs::Permissions::from_mode(0o755)).unwrap();
    }

    let ran = run_with(
        &format!("pbs_bin = {:?}", bin.path()),
        &["audit", "--cluster", "--json"],
        b"",
    );
    ran.assert_refused(3, &["unknown on 3 of the nodes"]);
    assert_eq!(
        (
            &ran.json()["checked"],
            &ran.json()["unchecked"],
            findings(&ran).len()
        ),
        (&1.into(), &4.into(), 0)
    );
    assert_eq!(
        ran.rows("unchecked_nodes", &["host", "reason"]),
        [
            "n1 it sends no report",
            "n2 the report is cut short",
            "n3 the report is stale"
        ]
    );
    let note = ran.json()["notes"][0].to_string();
    assert!(note.contains("cpusetctl setup on that node"), "{note}");
    assert_eq!(
        fs::read_to_string(bin.path().join("calls")).unwrap(),
        "pbsnodes\nqstat\n"
    );
}

#[test]
#[ignore = "needs CPUSETCTL_CORPUS"]
fn other_sites_output_is_read_without_damage() {
    let read = |name: &str| fs::read_to_string(corpus("pbs").join(name)).unwrap();
    assert_audit(
        &(read("torque-2012-pbsnodes.txt") + &cpuset("7766969.lcgbatch02.example.org", "0-7")),
        1,
        &[],
    );
    assert_audit(
        &(read("torque-pbsnodes-x-05.xml") + &cpuset("3069.generic.edu", "0-7")),
        1,
        &["mismatch 3069.generic.edu node100 16-23 0-7"],
    );
    assert_audit(
        &(read("torque6-qstat-x.xml") + &cpuset("149.ip-10-0-0-196", "0-1")),
        1,
        &[],
    );
    for name in [
        "torque6-pbsnodes-x.xml",
        "torque6-pbsnodes-x-error.txt",
        "openpbs23-pbsnodes.json",
        "openpbs23-qstat-f.json",
    ] {
        audit(read(name)).assert_refused(2, &["nothing could be checked"]);
    }
}

#[test]
fn a_running_job_is_no_orphan_because_pdsh_has_another_name_for_its_host() {
    assert_audit(
        &format!(
            "{}n-ib: {}",
            qstat_f("1.s", "job_state=R exec_host=n/0"),
            cpuset("1.s", "0")
        ),
        0,
        &[],
    );
}

#[test]
fn gpus_that_a_job_can_open_are_held_against_those_that_either_server_shows() {
    let torque = "exec_host=n1/0 exec_gpus=n1-gpu/1+n10-gpu/3";
    let openpbs =
        "exec_host=n1/0 exec_vnode=(n1:ncpus=1:ngpus=1) resources_used.cpuset='{\"n1\":\"0\"}'";
    let published = format!("{openpbs} resources_used.gpuset='{{\"n1\":\"1\"}}'");
    for (attributes, in_kernel, expected) in [
        (torque, "/1", &[][..]),
        (torque, "", &[]),
        (torque, "/0_1", &[r#"gpus ["1","0-1"]"#]),
        ("exec_host=n1/0", "/2", &[r#"gpus ["","2"]"#]),
        (&published, "/1", &[]),
        (&published, "/", &[r#"gpus ["1",""]"#]),
        (openpbs, "/1", &[]),
    ] {
        let job = qstat_f("1.s", &format!("job_state=R {attributes}"));
        let node = format!(
            "n1\n     state = free\n     np = 2\n     status = jobs=1.s,gres=cpusets:v1;9;0-1;@s;1:0/0/{in_kernel};end\n"
        );
        let ran = run_with("", &["audit", "--json", "-"], (job + &node).as_bytes());
        assert_eq!(ran.json()["checked"], 1);
        assert_eq!(
            ran.rows("findings", &["kind", "gpus"]),
            expected,
            "{attributes} {in_kernel}"
        );
    }
}
