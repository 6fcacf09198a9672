//! `cpusetctl history` on accounting logs, alone and beside the nodes' lines of the same runs.

mod common;

use common::{Ran, capture, run_with};

fn history(flags: &str, input: &str) -> Ran {
    let words: Vec<_> = ["history", "-"]
        .into_iter()
        .chain(flags.split_whitespace())
        .collect();
    run_with("", &words, input.as_bytes())
}

/// The table's rows, with one blank between cells.
#[track_caller]
fn rows(flags: &str, input: &str) -> Vec<String> {
    let ran = history(flags, input);
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    let rows = ran
        .stdout
        .lines()
        .skip(1)
        .take_while(|line| !line.is_empty())
        .filter(|line| !line.starts_with("note:"));
    rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" "))
        .collect()
}

#[track_caller]
fn assert_rows(flags: &str, input: &str, parts: &[&str]) {
    let rows = rows(flags, input);
    let has_all = rows.iter().zip(parts).all(|(row, part)| row.contains(part));
    assert!(has_all && rows.len() == parts.len(), "{rows:#?}");
}

/// The lines of a capture that contain `part`.
fn grep(part: &str, name: &str) -> String {
    let text = capture(name);
    let lines = text.split_inclusive('\n');
    lines.filter(|line| line.contains(part)).collect()
}

/// Job 4 was killed for memory on its sister, job 7 released its sister, and job 11 was exclusive.
fn openpbs_log(part: &str) -> String {
    grep(part, "openpbs/accounting-three-jobs.log")
}

fn openpbs_lines(host: &str) -> String {
    grep(
        &format!(r#""host":"{host}""#),
        "openpbs/history-three-jobs.jsonl",
    )
}

/// Job 1 was killed at its limit of 100 MB, and job 25 was requeued once.
fn torque_log(part: &str) -> String {
    grep(part, "torque/accounting-rerun.log")
}

fn reversed(text: &str) -> String {
    text.split_inclusive('\n').rev().collect()
}

#[test]
fn a_kill_and_a_peak_on_one_node_show_through_the_servers_record() {
    let input = openpbs_log("") + &openpbs_lines("tg037");
    for by in ["job", "host"] {
        let expected = "80mb+ 144mb 56%+";
        assert_rows(&format!("--job 4 --by {by}"), &input, &[expected]);
    }
    assert!(rows("--job 4 --by user", &input)[0].ends_with(" 1+"));
    let fields = [
        "memory_needed",
        "memory_needed_at_least",
        "oom_kills",
        "oom_kills_is_at_least",
    ];
    let totals = history("--job 4 --json", &input).rows("totals", &fields);
    assert_eq!(totals, ["null 83886080 1 true"]);
}

#[test]
fn the_moms_sample_of_memory_is_a_lower_bound() {
    let log = torque_log(";1.tg036;");
    assert_rows("", &log, &["4mb+ 100mb 4%+"]);
    assert_rows("--by user", &log, &[" 4%+ "]);
    let fields = ["memory_needed", "memory_efficiency", "memory_is_sampled"];
    let ran = history("--json", &log);
    assert_eq!(ran.rows("totals", &fields), ["4149248 0.04 true"]);
    assert!(
        ran.json()["notes"]
            .to_string()
            .contains("the mom saw at its polls")
    );

    let ran = history(
        "--json --job 1",
        &(log + &capture("torque/history-rerun.jsonl")),
    );
    assert_eq!(ran.rows("totals", &fields), ["104857600 1.0 false"]);
    assert_eq!(ran.json()["notes"].to_string(), "[]");
}

#[test]
fn after_a_release_the_log_has_bounds_on_the_walltime_and_the_first_node_has_the_figure() {
    let log = openpbs_log(";7.tg036;");
    assert_rows("", &log, &["00:00:46-00:00:56 4 00:00:07 unknown"]);
    // That is 4 CPUs for 21 s, and 1 for 25 s.
    let fields = ["held_cpu_seconds", "runs_without_held_time"];
    assert_eq!(history("--json", &log).rows("users", &fields), ["109.0 1"]);
    let with_first = log + &openpbs_lines("tg036");
    assert_rows("--job 7", &with_first, &[" 00:00:46 4 "]);
    let all = with_first + &openpbs_lines("tg037");
    assert_rows("--job 7", &all, &[" 00:00:46 4 00:00:07 5% "]);

    let alone = openpbs_log(";E;7.tg036;");
    assert_rows("", &alone, &["00:00:25-00:00:56 4 00:00:07 unknown"]);
    assert_eq!(history("--json", &alone).rows("users", &fields), ["null 1"]);
}

#[test]
fn an_exclusive_job_counts_the_cpus_that_it_held_or_is_a_bound() {
    let log = openpbs_log(";11.tg036;");
    for input in [&log, &reversed(&log)] {
        assert_rows("", input, &["00:00:15 4 00:00:06 10%"]);
    }
    let alone = openpbs_log(";E;11.tg036;");
    assert_rows("", &alone, &["00:00:15 1+ 00:00:06 unknown"]);
    assert_rows("--by user", &alone, &["user1 1 0.00+ "]);

    let of_torque = [("history", ";1.tg036;"), ("usage", ";S;1.tg036;")];
    for (command, part) in of_torque {
        let ran = run_with("", &[command, "-"], torque_log(part).as_bytes());
        assert!(ran.stdout.contains("(qsub -n)"), "{}", ran.stdout);
    }
}

#[test]
fn a_record_that_is_cut_anywhere_is_refused_or_has_no_wrong_figure() {
    let fields = ["cpu_seconds", "memory_needed", "walltime", "ended"];
    for record in [
        torque_log(";E;1."),
        torque_log(";E;25."),
        openpbs_log(";E;11."),
    ] {
        let whole = history("--json", &record).json()["totals"][0].clone();
        assert_eq!(
            history("--json", record.trim_end()).json()["totals"][0],
            whole
        );
        // Each cut is in a value, or just after one.
        let tail = record.find(" end=").unwrap()..record.len() - 1;
        for length in tail.filter(|&length| record.as_bytes()[length - 1].is_ascii_digit()) {
            let ran = history("--json", &record[..length]);
            let total = &ran.json()["totals"][0];
            let is_right = |field| total[field].is_null() || total[field] == whole[field];
            assert!(fields.into_iter().all(is_right), "{}", &record[..length]);
            assert_eq!(ran.status == 2, total.is_null());
        }
    }
    // A paste can end with a newline too.
    let record = torque_log(";E;1.");
    for end in ["end=17989", "cput=1", "walltime=00", "used.mem=40"] {
        let cut = &record[..record.find(end).unwrap() + end.len()];
        history("", &format!("{cut}\n")).assert_refused(2, &["cut short"]);
    }
}

#[test]
fn a_run_of_torques_without_an_end_record_makes_the_users_sums_bounds() {
    let requeued = torque_log(";25.tg036;");
    let started_twice = requeued.replace(";R;", ";Q;");
    for log in [
        &requeued,
        &reversed(&requeued),
        &started_twice,
        &reversed(&started_twice),
    ] {
        assert_rows(
            "",
            log,
            &[
                "unknown 1 unknown unknown unknown 900mb unknown no end",
                "00:00:14",
            ],
        );
        assert_rows("--by user", log, &["user1 2 0.00+ 0.00+ "]);
    }
    let start = requeued.split_inclusive('\n').next().unwrap();
    assert_eq!(
        history("", start).stdout.lines().next(),
        Some("no such runs")
    );
    let aborted = format!("{start}01/02/2027 14:54:00;A;25.tg036;\n");
    assert_rows("--by user", &aborted, &["user1 1 unknown unknown "]);
    assert_eq!(
        history("--user bob", &aborted).stdout.lines().next(),
        Some("no such runs")
    );

    let with_nodes = requeued + &capture("torque/history-rerun.jsonl");
    assert_rows(
        "--job 25",
        &with_nodes,
        &["00:00:08 1 00:00:01", "00:00:14"],
    );
    assert!(!history("--job 25", &with_nodes).stdout.contains("left out"));
}

#[test]
fn the_runs_before_a_checkpoint_count_once() {
    let record = |time, kind, fields| format!("03/01/2024 {time}:00:00;{kind};9.s;{fields}\n");
    let log = [
        record(10, "S", "user=ann start=36000 exec_host=n1/0-3"),
        record(11, "C", "Checkpointed and held"),
        record(13, "T", ""),
        record(14, "E", "user=ann start=46800 exec_host=n1/0-3 end=50400 resources_used.cput=28800 resources_used.walltime=02:00:00"),
    ]
    .concat();
    let line = |started: u32| {
        let ended = started + 3600;
        format!(
            r#"{{"id":"9.s","user":"ann","host":"n1","started":{started},"ended":{ended},"walltime":3600,"cpu_count":4,"cpu_seconds":14400}}"#
        ) + "\n"
    };
    for nodes in [
        String::new(),
        line(36000),
        line(46800),
        line(36000) + &line(46800),
    ] {
        assert_rows(
            "--by user",
            &(log.clone() + &nodes),
            &["ann 1 8.00 8.00 0.00 100% "],
        );
    }
}
