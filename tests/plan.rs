//! `plan` on synthetic machines that have the oddities of real ones.

mod common;

use common::{Ran, TWO_BY_EIGHT, run, run_with};

const ROUND_ROBIN: &str = "pack:4 numa:1 core:10 pu:1(indexes=10*4:1*10)";
const SMT: &str = "pack:2 numa:1 core:8 pu:2(indexes=2*16:1*2)";
const SPARSE_NUMA: &str = "pack:4 numa:2(indexes=0,1,2,33,34,45,72,73) core:6 pu:1";
const THREE_JOBS: [&str; 3] = ["tg036/0-3", "tg036/4-11", "tg036/12-15"];

/// With the fence, which shows the memory nodes that are local to a job.
fn plan(topology: &str, arguments: &[&str]) -> Ran {
    let arguments = [&["plan", "--json", "--topology", topology], arguments].concat();
    run_with("mems = 'local'", &arguments, b"")
}

fn layouts(topology: &str, arguments: &[&str]) -> Vec<String> {
    plan(topology, arguments).rows("jobs", &["cpus", "mems"])
}

/// hwloc's own XML for a synthetic machine, with an edit that no description can express.
fn edited(description: &str, edit: impl Fn(String) -> String) -> temp_file::TempFile {
    let lstopo = std::process::Command::new("lstopo-no-graphics")
        .args(["-i", description, "--of", "xml"])
        .output();
    let file = temp_file::TempFile::new().unwrap();
    let xml = String::from_utf8(lstopo.expect("install hwloc's tools").stdout).unwrap();
    assert_ne!(edit(xml.clone()), xml);
    std::fs::write(file.path(), edit(xml)).unwrap();
    file
}

#[test]
fn a_job_gets_all_memory_nodes_unless_the_settings_ask_for_the_fence() {
    let arguments = [
        "plan",
        "--json",
        "--topology",
        TWO_BY_EIGHT,
        "--mem",
        "1mb",
        "n/0",
    ];
    for (settings, mems) in [
        ("", "0-1"),
        ("mems = 'Auto'", "0-1"),
        ("mems = 'local'", "0"),
    ] {
        assert_eq!(
            run_with(settings, &arguments, b"").rows("jobs", &["mems"]),
            [mems]
        );
    }
}

#[test]
fn a_pool_of_huge_pages_is_no_room_for_a_request() {
    let with_pool = edited("pack:2 [numa(memory=4GiB)] core:2 pu:1", |xml| {
        let pool = r#"<page_type size="1073741824" count="3"/><page_type"#;
        xml.replacen("<page_type", pool, 1)
    });
    let path = with_pool.path().to_str().unwrap();
    assert_eq!(layouts(path, &["--mem", "2gb", "n/0"]), ["0 0-1"]);
    assert_eq!(layouts(path, &["--mem", "2gb", "n/2"]), ["2 1"]);
}

#[test]
fn exact_gives_each_job_the_cpus_of_its_slots() {
    let ran = plan(TWO_BY_EIGHT, &THREE_JOBS);
    assert_eq!(ran.json()["version"], 1);
    assert_eq!(
        ran.rows("jobs", &["host", "slots", "cpus", "mems"]),
        [
            "tg036 0-3 0-3 0",
            "tg036 4-11 4-11 0-1",
            "tg036 12-15 12-15 1"
        ]
    );
}

#[test]
fn align_keeps_each_job_on_one_numa_node() {
    assert_eq!(
        layouts(
            TWO_BY_EIGHT,
            &[&["--mode", "align"], &THREE_JOBS[..]].concat()
        ),
        ["0-3 0", "8-15 1", "4-7 0"]
    );
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--mode", "align", "--busy", "0-5", "n/0-3"]),
        ["8-11 1"]
    );
    assert_eq!(
        layouts(
            TWO_BY_EIGHT,
            &["--mode", "align", "--gpu-nodes", "1", "n/0-3"]
        ),
        ["8-11 1"]
    );
    plan(TWO_BY_EIGHT, &["--gpu-nodes", "1-2", "n/0-3"]).assert_refused(2, &["has 2", "are 0-1"]);
}

#[test]
fn the_picture_is_plain_in_a_pipe_and_each_job_has_its_reason() {
    let text = run(&[
        "plan",
        "--topology",
        TWO_BY_EIGHT,
        "--mode",
        "align",
        "--busy",
        "7",
        "n/0-3",
        "n/4-11",
    ])
    .stdout;
    assert!(
        text.starts_with("NUMA 0  AAAA...-  CPUs 0-7\nNUMA 1  BBBBBBBB  CPUs 8-15\n"),
        "{text}"
    );
    assert!(
        text.contains("fits NUMA node 0: the tightest fit") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn slots_can_be_kernel_numbers_threads_in_order_or_cores() {
    assert_eq!(layouts(ROUND_ROBIN, &["n/0-3"]), ["0-3 0-3"]);
    assert_eq!(
        layouts(ROUND_ROBIN, &["--slots", "logical", "n/0-3"]),
        ["0,4,8,12 0"]
    );
    assert_eq!(layouts(SMT, &["--slots", "core", "n/0-3"]), ["0-3,16-19 0"]);
    assert_eq!(layouts(SMT, &["--mode", "align", "n/0-3"]), ["0-1,16-17 0"]);
}

#[test]
fn reserved_cpus_are_left_out_of_the_numbering() {
    let reserving = |settings, topology, job| {
        run_with(
            settings,
            &["plan", "--json", "--topology", topology, job],
            b"",
        )
    };
    assert_eq!(
        reserving("reserved = '0,8'", TWO_BY_EIGHT, "n/0-7").rows("jobs", &["cpus"]),
        ["1-7,9"]
    );
    assert_eq!(
        reserving("reserved = '0,16'\nslots = 'core'", SMT, "n/0").rows("jobs", &["cpus"]),
        ["1,17"]
    );
    assert_eq!(
        reserving(
            "reserved = '0'\nnode_access = 'single-job'",
            TWO_BY_EIGHT,
            "n/0"
        )
        .rows("jobs", &["cpus"]),
        ["1-15"]
    );
    reserving("reserved = '0,8'", TWO_BY_EIGHT, "n/14").assert_refused(2, &["np=14"]);
}

#[test]
fn memory_nodes_go_by_the_kernels_numbers_and_are_more_for_a_large_request() {
    assert_eq!(layouts(SPARSE_NUMA, &["n/18-23"]), ["18-23 33"]);
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--mem", "40gb", "n/0-3"]),
        ["0-3 0-1"]
    );
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--mem", "20gb", "n/0-3", "n/4-7"]),
        ["0-3 0", "4-7 0-1"]
    );
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--mem", "10gb", "n/0-3", "n/4-7"]),
        ["0-3 0", "4-7 0"]
    );
}

#[test]
fn high_bandwidth_memory_comes_along_and_a_node_without_cpus_only_when_needed() {
    assert_eq!(
        layouts("pack:2 [numa] [numa] core:4 pu:1", &["n/4"]),
        ["4 2-3"]
    );
    let expander = "[numa(memory=8GB)] pack:2 [numa(memory=1GB)] core:4 pu:1";
    assert_eq!(layouts(expander, &["--mode", "align", "n/2-5"]), ["0-3 0"]);
    assert_eq!(layouts(expander, &["--mem", "4gb", "n/0"]), ["0 0-2"]);
}

#[test]
fn cpus_on_a_node_without_memory_get_anothers() {
    let file = edited("pack:2 [numa(memory=1000000)] core:2 pu:1", |xml| {
        xml.replacen(" local_memory=\"1000000\"", "", 1)
    });
    assert_eq!(
        layouts(file.path().to_str().unwrap(), &["n/0-1"]),
        ["0-1 1"]
    );
}

#[test]
fn an_offline_cpu_is_refused_and_those_past_it_keep_their_numbers() {
    let file = edited("pack:1 core:3 pu:1(indexes=0,1,3)", |xml| {
        xml.replacen(
            "complete_cpuset=\"0x0000000b\"",
            "complete_cpuset=\"0x0000000f\"",
            1,
        )
    });
    let topology = file.path().to_str().unwrap();
    plan(topology, &["n/2"]).assert_refused(2, &["offline", "chcpu --enable 2"]);
    assert_eq!(layouts(topology, &["n/3"]), ["3 0"]);
    assert_eq!(
        layouts(topology, &["--mode", "align", "n/1-3"]),
        ["0-1,3 0"]
    );
}

#[test]
fn a_job_is_placed_by_this_hosts_entries_only() {
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--host", "n2", "n1/0-3+n2/8-11"]),
        ["8-11 1"]
    );
    assert_eq!(
        layouts(TWO_BY_EIGHT, &["--host", "n1", "n1.example.org/0-3"]),
        ["0-3 0"]
    );
    plan(TWO_BY_EIGHT, &["--host", "n10", "n1.example.org/0-3"])
        .assert_refused(2, &["n10", "n1.example.org", "node_name"]);
}

#[test]
fn bad_input_gets_status_2_a_cause_and_a_cure() {
    for mode in ["exact", "align"] {
        plan(TWO_BY_EIGHT, &["--mode", mode, "tg036/16-19"])
            .assert_refused(2, &["16-19", "16 CPUs", "0-15", "set node tg036 np=16"]);
    }
    plan(TWO_BY_EIGHT, &["n"]).assert_refused(2, &["no slot", "n1/0-3"]);
    plan(TWO_BY_EIGHT, &["n/0-4000000000"]).assert_refused(2, &["limit"]);
    plan(TWO_BY_EIGHT, &["--mem", "lots", "n/0"]).assert_refused(2, &["lots", "4gb"]);
    plan(
        TWO_BY_EIGHT,
        &["--mode", "align", "--busy", "0-14", "n/0-1"],
    )
    .assert_refused(2, &["only 1"]);
    plan("/no/such.xml", &["n/0"]).assert_refused(2, &["/no/such.xml", "lstopo"]);
    plan("pack:60000 core:60000 pu:1", &["n/0"]).assert_refused(2, &["8192"]);
    run_with("mood = 'exact'", &["plan", "n/0"], b"")
        .assert_refused(2, &["settings.toml", "mood", "mode"]);
}

#[test]
fn without_a_topology_it_plans_for_this_machine() {
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    assert_eq!(
        run(&["plan", "--json", &format!("n/{}", online.trim())]).rows("jobs", &["cpus"]),
        [online.trim()]
    );
}

#[test]
fn an_id_that_is_a_path_is_refused_before_anything_is_touched() {
    for command in [
        &["show"][..],
        &["destroy"],
        &["create", "--exec-host", "n/0", "--user", "root"],
    ] {
        run(&[command, &["../../x"]].concat()).assert_refused(2, &["../../x", "not a job id"]);
    }
    run(&["create", "12[].srv", "--exec-host", "n/0", "--user", "root"])
        .assert_refused(2, &["whole array"]);
}

#[test]
fn more_memory_than_the_machine_has_is_refused_as_a_start_would_or_else_pointed_out() {
    let plan = |settings, more: &str| {
        let topology = "pack:2 [numa(memory=32GiB)] core:8 pu:1";
        let mut arguments = vec!["plan", "--json", "--topology", topology];
        arguments.extend(more.split(' '));
        run_with(settings, &arguments, b"")
    };
    let limited = "limit_memory = true\nreserved_memory = '4gb'";
    plan(limited, "--mem 61gb n/0").assert_refused(2, &["61gb", "has 61440mb for jobs"]);
    for (settings, more, remarks) in [
        (limited, "--mem 60gb n/0", 0),
        (limited, "--mem 31gb n/0 n/1", 1),
        ("", "--mem 64gb n/0", 0),
        ("", "--mem 65gb n/0", 1),
        ("mode = 'observe'", "n/0", 1),
    ] {
        let found = plan(settings, more).rows("remarks", &["detail"]);
        assert_eq!(found.len(), remarks, "{more}: {found:?}");
    }
    plan("", "--busy 15-17 n/0").assert_refused(2, &["--busy has 16-17"]);
}
