//! What sites' own files hold: allocations that change, odd rows, packed files and too much input.

mod common;

use std::{fs, io::Write};

use common::{Ran, capture, run, run_with};
use flate2::{Compression, write::GzEncoder};

fn path(name: &str) -> String {
    format!("{}/tests/sites/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn sample(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

fn piped(command: &str, input: impl AsRef<[u8]>) -> Ran {
    let words: Vec<_> = command.split(' ').chain(["-"]).collect();
    run_with("", &words, input.as_ref())
}

/// Each of `texts` is a file, named by its position.
fn on_files(command: &str, texts: &[impl AsRef<[u8]>]) -> Ran {
    let directory = temp_dir::TempDir::new().unwrap();
    let paths: Vec<_> = (0..texts.len())
        .map(|number| format!("{}/file{number}", directory.path().display()))
        .collect();
    for (path, text) in paths.iter().zip(texts) {
        fs::write(path, text).unwrap();
    }
    let words = command.split(' ').chain(paths.iter().map(String::as_str));
    run(&Vec::from_iter(words))
}

fn lines(text: &str) -> Vec<&str> {
    text.split_inclusive('\n').collect()
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(text).unwrap();
    packed.finish().unwrap()
}

#[track_caller]
fn held(ran: Ran) -> String {
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    ran.rows("rows", &["name", "held"]).join(", ")
}

#[track_caller]
fn totals(ran: Ran) -> Vec<String> {
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    let runs = ran.rows("totals", &["cpu_count", "walltime"]);
    [runs, ran.rows("users", &["held_cpu_seconds"])].concat()
}

#[test]
fn usage_follows_a_checkpoint_and_a_restart_in_any_order_of_files() {
    let log = sample("checkpoints.log");
    let records = lines(&log);
    for (count, expected) in [(3, "tara 8, udo 4"), (4, "tara 8"), (5, "tara 8, udo 4")] {
        let mut files = records[..count].to_vec();
        assert_eq!(held(on_files("usage --json", &files)), expected);
        files.reverse();
        assert_eq!(held(on_files("usage --json", &files)), expected);
    }
    let on_openpbs = records[..4].concat().replace("Checkpointed and held", "");
    assert_eq!(held(piped("usage --json", on_openpbs)), "tara 8");
    let rows =
        piped("usage --json", records[4]).rows("rows", &["name", "held", "held_is_at_least"]);
    assert_eq!(rows, ["? 1 true"]);
}

#[test]
fn a_record_without_attributes_counts_by_its_time_and_not_by_its_file() {
    let start = lines(&sample("pruned-job.log"))[0].to_owned();
    let later = |day, kind| format!("03/{day}/2025 08:00:00;{kind};655.hub;\n");
    for (files, expected) in [
        (vec![later(13, "z"), start.clone()], ""),
        (
            vec![later(14, "r"), start.clone(), later(13, "z")],
            "rhea 160",
        ),
        (vec![later(13, "R"), start.clone()], ""),
        (vec![start.clone(), later(11, "R")], "rhea 160"),
    ] {
        assert_eq!(
            held(on_files("usage --json", &files)),
            expected,
            "{files:?}"
        );
    }
}

#[test]
fn usage_counts_what_a_job_has_kept() {
    let (pruned, released) = (sample("pruned-job.log"), sample("released-nodes.log"));
    for (mut files, expected) in [
        (lines(&pruned), "rhea 128"),
        (lines(&released)[..3].to_vec(), "nora 16"),
        (lines(&released), ""),
    ] {
        assert_eq!(held(on_files("usage --json --limit 128", &files)), expected);
        files.reverse();
        assert_eq!(held(on_files("usage --json --limit 128", &files)), expected);
    }
}

#[test]
fn history_sums_the_phases_of_a_run_in_any_order_of_files() {
    let log = sample("released-nodes.log");
    let table = piped("history --by user", &log).stdout;
    assert!(
        table.contains(" 192.00 ") && table.contains(" 94% "),
        "{table}"
    );
    let mut files = lines(&log);
    files.reverse();
    for ran in [
        on_files("history --json", &files),
        piped("history --json", log.repeat(2)),
    ] {
        assert_eq!(totals(ran), ["48 36000.0", "691200.0"]);
    }
}

#[test]
fn history_gives_bounds_where_the_server_has_logged_too_little_walltime() {
    // By the clock the first job ran for 93 s, and its E says 20 s. Its phases' records have 5, 3 and 3
    // CPUs for 19, 32 and 20 s. The second job had 5 and 3 for 26 and 33 s, which is about what its
    // records say. It was then requeued, and had 5 for 13 s.
    let log = capture("openpbs/accounting-released.log");
    let expected = ["5 93.0", "5 59.0", "5 13.0", "545.0"];
    assert_eq!(totals(piped("history --json", &log)), expected);
    let least = piped("history --json", &log).rows("totals", &["walltime_at_least"]);
    assert_eq!(least, ["71.0", "null", "null"]);

    let suspended = "01/02/2027 14:19:20;z;0.tg036;\n01/02/2027 14:19:30;r;0.tg036;\n";
    let ran = piped("history --json --job 0", log + suspended);
    assert_eq!(totals(ran), ["5 83.0", "251.0"]);
}

#[test]
fn a_run_whose_release_is_in_a_missing_log_has_held_an_unknown_time() {
    let log = sample("released-nodes.log");
    let ran = piped("history --json", lines(&log)[3..].concat());
    assert_eq!(ran.rows("totals", &["cpu_efficiency"]), ["null"]);
    assert!(
        ran.json()["notes"][0]
            .to_string()
            .contains("640.hub has released")
    );
    piped("history", lines(&log)[..4].concat()).assert_refused(2, &["640.hub", "no E record"]);
}

#[test]
fn a_pruned_run_has_the_nodes_that_it_kept() {
    let log = sample("pruned-job.log");
    let ending = |kind, record: &str| {
        let (_, fields) = record.trim().split_once("655.hub;").unwrap();
        format!(
            "03/12/2025 18:20:06;{kind};655.hub;{fields} end=1741803606 resources_used.walltime=01:00:00\n"
        )
    };
    let records = lines(&log);
    let input = log.clone() + &ending("e", records[1]) + &ending("E", records[0]);
    assert_eq!(
        totals(piped("history --json", input)),
        ["128 3600.0", "460800.0"]
    );
}

#[test]
fn the_memory_of_torques_numa_request_is_for_each_task_of_each_part() {
    let log = sample("numa-request.log");
    let fields = ["memory_request", "memory_efficiency"];
    let asked = |log: &str| piped("history --json", log).rows("totals", &fields);
    assert_eq!(asked(&log), [format!("{} 0.25", 32u64 << 30)]);
    let parts = log.replace(
        "2:lprocs=8:memory=16gb",
        "1:lprocs=8:memory=8gb -L tasks=4:lprocs=3:memory=2097152",
    );
    assert_eq!(asked(&parts), [format!("{} 0.5", 16u64 << 30)]);
    let running = piped("usage --json", lines(&parts)[0]);
    assert_eq!(running.rows("rows", &["requested", "granted"]), ["20 16"]);
}

#[test]
fn torques_log_has_slots_and_no_cpus_or_gpus() {
    let log = sample("gpu-job.log");
    let layout = |log: &str| piped("history --json", log).rows("jobs", &["slots", "cpus", "gpus"]);
    assert_eq!(layout(&log), ["0-3 null null"]);
    assert_eq!(layout(&log.replace(":gpus=2", "")), ["0-3 null "]);
    assert_eq!(
        layout(&sample("numa-request.log").replace("16gb", "16gb:gpus=1")),
        ["0-15 null null"]
    );
    let table = piped("history --by host", &log).stdout;
    assert!(table.contains("slots 0-3  unknown  unknown"), "{table}");
}

#[test]
fn a_host_whose_vnodes_differ_has_an_unknown_number_of_free_cpus() {
    let listing = sample("draining-host.txt");
    let ran = piped("nodes --json", &listing);
    assert_eq!(
        ran.rows("nodes", &["name", "free_cpus"]),
        ["r1 null", "r2 4"]
    );
    assert_eq!(ran.json()["largest_job"]["is_at_least"], true);
    assert!(
        piped("nodes", &listing)
            .stdout
            .contains("4 CPUs on one node; a larger one may fit")
    );
    let alone = listing.split("\n\n").next().unwrap();
    assert!(piped("nodes", alone).stdout.contains("fits now: unknown"));
    assert!(
        piped("nodes", alone.replace("ncpus = 16", "ncpus = 32"))
            .stdout
            .contains("fits now: none")
    );
}

#[test]
fn a_summary_is_read_with_blanks_in_its_sizes_and_with_garbled_ids() {
    for (name, expected) in [
        ("size-with-blank.txt", ["c1 16 16", "c2 16 10"]),
        ("summary-garbled.json", ["c1 16 4", "c2 16 14"]),
    ] {
        let ran = piped("nodes --json", sample(name));
        assert_eq!(ran.rows("nodes", &["name", "cpus", "free_cpus"]), expected);
        assert_eq!(ran.status, 0);
    }
    // The only id that is left doesn't get all of the node's CPUs.
    let one_left = sample("summary-garbled.json").replace("7188.", "71u8");
    let rows = piped("usage --json --by job", one_left)
        .rows("rows", &["name", "held", "held_is_at_least"]);
    assert_eq!(rows, ["7190.queuehead 2 false", "7120.queuehead 1 true"]);
}

#[test]
fn a_row_or_record_that_gives_nothing_is_named() {
    let (nodes, log) = (sample("size-with-blank.txt"), sample("gpu-job.log"));
    let jobs = "1.s name ann 00:00:01 R q\n";
    for (command, input) in [
        ("nodes", nodes.clone() + "c3 free 1 1 0 1gb/2gb 3/\n"),
        ("nodes", nodes + "c3 offline\n"),
        ("usage", format!("{jobs}2.s name bob 00:0\n")),
        ("usage", format!("{jobs}{}", &log[..26])),
        ("usage", format!("{jobs}{}", &log[..90])),
        ("usage", log[40..].to_owned()),
    ] {
        piped(command, input).assert_refused(2, &["cut short"]);
    }
    let traced = "03/15/2025 00:53:20  A    user=x start=1 exec_host=g1/0-3\n";
    assert_eq!(
        held(piped("usage --json", format!("{jobs}{traced}"))),
        "ann 1"
    );
    let end = lines(&log)[1];
    piped("history", &end[..90]).assert_refused(2, &["cut short"]);
    piped("history", &end[..end.len() - 4]).assert_refused(2, &["bad resources_used.walltime"]);
    assert_eq!(
        held(piped("usage --json", "1 name ann 00:00:01 R q\n")),
        "ann 1"
    );
    let requeued = piped("history", log + "03/15/2025 03:00:00;R;323.hub;\n");
    assert!(
        requeued
            .stdout
            .contains("note: runs that Torque requeued are left out")
    );
}

#[test]
fn a_file_that_gives_nothing_is_named_beside_one_that_gives_something() {
    let (log, ended) = (sample("20250317"), sample("gpu-job.log"));
    for command in ["usage", "audit"] {
        on_files(command, &[&log, "hello\n"]).assert_refused(2, &["file1 has no jobs"]);
    }
    on_files("nodes", &["Queue: q\n", &sample("draining-host.txt")])
        .assert_refused(2, &["file0", "-Q"]);
    for (ran, note) in [
        (on_files("usage", &[&log, ""]), "file1 is empty"),
        (on_files("history", &[&ended, &log]), "file1 has no run"),
    ] {
        assert!(
            ran.status == 0 && ran.stdout.contains(note),
            "{}",
            ran.stdout
        );
    }
}

#[test]
fn every_command_reads_gzip_bzip2_and_xz_and_names_other_packings() {
    for name in ["20250316.gz", "20250316.bz2", "20250316.xz"] {
        let ran = run(&[
            "usage",
            "--json",
            "--limit",
            "10",
            &path(name),
            &path("20250317"),
        ]);
        assert_eq!(
            (ran.rows("rows", &["held"]), ran.status),
            (vec!["16".to_owned()], 1)
        );
        let packed = fs::read(path(name)).unwrap();
        assert_eq!(held(piped("usage --json", packed.repeat(2))), "zoe 12");
        let joined = [sample("20250317").as_bytes(), &packed].concat();
        for command in ["usage", "history"] {
            assert_eq!(piped(command, &packed[..packed.len() - 9]).status, 2);
            assert_eq!(piped(command, &joined).status, 2);
        }
    }
    let listing = sample("draining-host.txt");
    assert_eq!(
        piped("nodes", gzip(listing.as_bytes())).stdout,
        piped("nodes", &listing).stdout
    );
    let tar = gzip(&[&[0; 257][..], b"ustar"].concat());
    for command in ["audit", "usage", "nodes", "history"] {
        piped(command, b"\x28\xb5\x2f\xfd").assert_refused(2, &["zstd", "zstdcat"]);
        piped(command, &tar).assert_refused(2, &["tar -xOf"]);
    }
}

#[test]
fn too_much_input_is_refused_with_its_limit() {
    piped("history", "y\n".repeat(100_001)).assert_refused(2, &["limit of 100,000"]);
    piped("usage", "Job Id: y\n".repeat(100_001)).assert_refused(2, &["limit of 100,000"]);
    let ids: Vec<_> = (0..1000).map(|id| id.to_string()).collect();
    let row = format!("n free 1 1 0 1gb/1gb 0/8 0/0 0/0 {}\n", ids.join(","));
    piped("nodes", row.repeat(1000)).assert_refused(2, &["limit of 1,000,000"]);
    let hosts: Vec<_> = ids.iter().map(|id| format!("n{id}")).collect();
    let wide = format!("Job Id: 1.s\nexec_host = {}\n", hosts.join("+"));
    piped("audit", wide.repeat(1001)).assert_refused(2, &["limit of 1,000,000"]);
    run(&["plan", "n/0", "--topology", "/dev/zero"]).assert_refused(2, &["16 MiB"]);
}
