//! `cpusetctl history`, from files.

mod common;

use std::io::Write;

use common::{Ran, run_with};
use flate2::{Compression, write::GzEncoder};

const LINE: &str = include_str!("formats/history-1.jsonl");
const TORQUE: &str = "03/02/2024 08:00:05;S;20.head;user=bob start=1709366405 exec_host=n3/0-3\n\
    03/02/2024 08:30:05;E;20.head;user=bob jobname=x end=1 queue=batch start=1709366405 exec_host=n3/0-3+n4/0-3 \
    Resource_List.mem=2gb Resource_List.nodes=2:ppn=4 end=1709368205 resources_used.cput=7200 \
    resources_used.mem=524288kb resources_used.walltime=00:30:00\n";
const OPENPBS: &str = "03/03/2024 08:30:05;E;21[1].head;user=bob account=\"a exec_vnode=b\" jobname=y start=1709452805 \
    exec_host=n1/0*2+n2/0*2 exec_vnode=(n1:ncpus=2:mem=1gb)+(n2:ncpus=2:mem=1gb) Resource_List.ncpus=4 \
    end=1709454605 resources_used.cput=02:00:00 resources_used.mem=0kb resources_used.walltime=00:30:00\n\
    03/03/2024 08:30:05;E;21[].head;user=bob jobname=y start=0 end=1709454605\n";

fn history(flags: &str, input: impl AsRef<[u8]>) -> Ran {
    let flags: Vec<_> = flags.split_whitespace().collect();
    run_with(
        "",
        &[&["history", "-"], &flags[..]].concat(),
        input.as_ref(),
    )
}

fn all() -> String {
    [LINE, &LINE.replace("n1", "n2"), TORQUE, OPENPBS].concat()
}

#[test]
fn histories_and_both_servers_logs_give_a_row_for_each_run_and_a_sum_for_each_user() {
    let ran = history("--json", all());
    let fields = [
        "id",
        "hosts",
        "cpu_count",
        "cpu_efficiency",
        "memory_needed",
        "memory_efficiency",
    ];
    assert_eq!(
        ran.rows("totals", &fields),
        [
            r#"12.head ["n1","n2"] 8 0.25 1610612736 0.75"#,
            r#"20.head ["n3","n4"] 8 0.5 536870912 0.25"#,
            r#"21[1].head ["n1","n2"] 4 1.0 null null"#,
        ]
    );
    let users = ran.rows("users", &["user", "runs", "cpu_seconds", "cpu_efficiency"]);
    assert_eq!(users, ["ann 1 3600.5 0.25", "bob 2 14400.0 0.667"]);
    let table = history("", all()).stdout;
    assert!(
        table.contains("n1+n2") && table.contains("25%") && table.contains("unknown"),
        "{table}"
    );
    assert!(history("--by host", all()).stdout.contains("4-7"));
    assert!(history("--by user", all()).stdout.contains("67%"));
}

#[test]
fn a_table_shows_what_is_only_a_bound_as_one() {
    let cells = |flags, line: &str| {
        let table = history(flags, line).stdout;
        let row = table.lines().nth(1).unwrap();
        row.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let part = LINE.replace(
        r#""host":"n1""#,
        r#""host":"n1","host_count":2,"other_hosts":["n2"]"#,
    );
    let reaped = LINE.replace(r#""reaped":false"#, r#""reaped":true"#);
    for (flags, line, expected) in [
        ("", LINE, "00:30:00 4 00:30:00 25% 512mb-768mb 1gb 50%-75%"),
        (
            "",
            &part,
            "4+ 00:30:00+ unknown 512mb+ 1gb+ unknown missing: n2",
        ),
        (
            "--by host",
            &part,
            "25% 512mb-768mb 1gb 50%-75% missing: n2",
        ),
        (
            "--by user",
            &part,
            "ann 1 2.00+ 0.50+ unknown unknown unknown unknown 0+",
        ),
        (
            "",
            &reaped,
            "<=00:30:00 4 00:30:00 unknown 512mb-768mb 1gb 50%-75% reaped",
        ),
    ] {
        let row = cells(flags, line);
        assert!(row.ends_with(expected), "{row}");
    }
}

#[test]
fn filters_pick_by_job_user_and_time() {
    for (flags, expected) in [
        ("--job 12", &["12.head"][..]),
        ("--job 12.head.example.org", &["12.head"]),
        ("--job 12.other", &[]),
        ("--job 2", &[]),
        ("--job 21", &["21[1].head"]),
        ("--job 21[]", &["21[1].head"]),
        ("--job 21[2]", &[]),
        ("--user bob", &["20.head", "21[1].head"]),
        ("--since 1709368206", &["21[1].head"]),
        ("--until 1709368206 --user bob", &["20.head"]),
    ] {
        let ran = history(&format!("--json {flags}"), all());
        assert_eq!(ran.rows("totals", &["id"]), expected, "{flags}");
    }
    history("--since soon", "").assert_refused(2, &["not a time", "yesterday"]);
}

#[test]
fn gzip_crlf_blank_lines_and_a_hosts_name_in_front_read_as_the_clean_file() {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(all().as_bytes()).unwrap();
    let prefixed: String = all().lines().map(|line| format!("n1: {line}\n")).collect();
    let clean = history("--json", all()).stdout;
    for input in [
        packed.finish().unwrap(),
        all().replace('\n', "\r\n\r\n").into(),
        prefixed.into(),
    ] {
        assert_eq!(history("--json", input).stdout, clean);
    }
}

#[test]
fn a_damaged_line_is_named_and_the_rest_is_read() {
    let input = [
        &LINE[..90],
        "\nwhat\n",
        &TORQUE.replace("=7200", "=x"),
        LINE,
    ]
    .concat();
    let ran = history("--json", input);
    ran.assert_refused(2, &["damaged lines left out: 3", "line 1: it is cut short"]);
    assert_eq!(ran.rows("jobs", &["id"]), ["12.head"]);
    assert!(ran.stdout.contains("line 4: bad resources_used.cput"));
    history("", vec![b'x'; 17 << 20]).assert_refused(2, &["limit of 16 MiB"]);
}

#[test]
fn a_jobs_name_is_text_on_a_terminal() {
    let table = history("", LINE.replace("solve", r"\u001b[2J\n\tx")).stdout;
    assert!(
        !table.contains(['\x1b', '\t']) && table.lines().count() == 3,
        "{table}"
    );
}

/// An end record of Torque's, for a job that held 2 CPUs for an hour.
fn end_record(id: &str, fields: &str) -> String {
    format!(
        "03/02/2024 09:00:05;E;{id}.head;user=bob start=1709366405 end=1709370005 exec_host=n3/0-1 \
         resources_used.walltime=01:00:00 {fields}\n"
    )
}

#[test]
fn an_accounting_log_tells_how_each_job_ended() {
    let log = [
        end_record("1", "Exit_status=0"),
        end_record("2", "Exit_status=7"),
        end_record("3", "Exit_status=267"),
        "03/02/2024 09:00:01;D;4.head;requestor=bob@head\n".to_owned(),
        end_record("4", "Exit_status=271"),
        end_record("5", "Exit_status=-11"),
        end_record(
            "6",
            r#"resources_used.diag_messages='{"n4": "killed for memory"}' Exit_status=0"#,
        ),
    ];
    assert_eq!(
        history("--json", log.concat()).rows("totals", &["exit_status", "ending"]),
        [
            "0 finished",
            "7 failed",
            "267 crashed",
            "271 deleted",
            "-11 out_of_time",
            "0 out_of_memory"
        ]
    );
}

#[test]
fn queues_groups_and_arrays_are_sorted_by_what_they_held_and_did_not_use() {
    let log = [
        end_record("1", "queue=a group=x resources_used.cput=7200"),
        end_record("2[1]", "queue=b group=x resources_used.cput=3600"),
        end_record("2[2]", "queue=b group=y resources_used.cput=0"),
    ];
    let ran = history("--json", log.concat());
    for (sums, key, expected) in [
        ("queues", "queue", &["b 2 10800.0", "a 1 0.0"][..]),
        ("groups", "group", &["y 1 7200.0", "x 2 3600.0"]),
        ("arrays", "array", &["2[].head 2 10800.0"]),
    ] {
        assert_eq!(
            ran.rows(sums, &[key, "runs", "unused_cpu_seconds"]),
            expected
        );
    }
}

#[test]
fn a_jobs_gpu_figures_are_over_all_its_gpus_or_unknown() {
    let line = |id, host, fields| {
        format!(
            r#"{{"id":"{id}.s","host":"{host}","host_count":2,"started":1,"ended":9,"walltime":8,{fields}}}"#
        ) + "\n"
    };
    let three =
        r#""gpus":"0-2","gpu_samples":2,"gpu_utilization":1,"gpu_memory_peak":30,"gpu_joules":5"#;
    let lines = [
        line(1, "a", three),
        line(
            1,
            "b",
            r#""gpus":"0","gpu_utilization":0,"gpu_memory_peak":1,"gpu_joules":2"#,
        ),
        line(2, "a", three),
        line(2, "b", r#""gpus":"""#),
        line(3, "a", three),
        line(3, "b", r#""gpus":"0""#),
        line(4, "a", three),
    ];
    assert_eq!(
        history("--json", lines.concat()).rows(
            "totals",
            &["gpu_utilization", "gpu_memory_peak", "gpu_joules"]
        ),
        [
            "0.75 31 7.0",
            "1.0 30 5.0",
            "null null null",
            "null null null"
        ]
    );
    for (job, remark) in [
        (1, "1.s: its 4 GPUs were busy 75 %"),
        (3, "3.s: on a its 3 GPUs were busy 100 %"),
    ] {
        let told = history(&format!("--job {job}"), lines.concat()).stdout;
        assert!(told.contains(remark), "{told}");
    }
}

#[test]
fn one_job_is_told_of_refused_processes_and_leftovers_and_has_no_efficiency_without_time() {
    let line = r#"{"id":"1.s","host":"n","host_count":1,"ended":9,"walltime":0,"cpus":"0","cpu_seconds":0.1,
        "memory_peak":0,"max_processes":64,"refused_processes":9,"memory_left":104857600}"#;
    let told = history("--job 1", line.replace('\n', "") + "\n").stdout;
    for words in [
        "limit of 64 processes and threads on n, and 9 attempts",
        "it left 100mb in /dev/shm",
    ] {
        assert!(told.contains(words), "{told}");
    }
    assert!(!told.contains("100%") && !told.contains("<=0"), "{told}");
}

#[test]
fn one_jobs_table_says_why_its_waits_are_unknown() {
    let measured = LINE.replacen('{', r#"{"cpu_stall_seconds":1,"#, 1);
    for (input, is_explained) in [(LINE, true), (&measured, false)] {
        let table = history("--job 12.head", input).stdout;
        assert!(table.contains("CPU WAIT"), "{table}");
        assert_eq!(table.contains("psi=1"), is_explained, "{table}");
    }
}
