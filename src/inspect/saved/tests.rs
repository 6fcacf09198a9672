use cpusetctl_pbs::parse_state;

use super::*;
use crate::audit::JobRecord;

fn read(text: &str) -> Saved {
    let mut saved = Saved::default();
    saved.read("input", text.as_bytes()).unwrap();
    saved
}

fn letter(job: &JobRecord) -> &'static str {
    let mut letters = ["R", "Q", "C", ""].into_iter();
    letters.find(|it| parse_state(it) == job.state).unwrap()
}

fn published(job: &JobRecord) -> String {
    job.shown_on(&job.hosts[0]).cpus().unwrap().to_string()
}

fn hosts(job: &JobRecord) -> String {
    job.hosts
        .iter()
        .map(|host| format!("{}/{}", host.name, host.part.slots))
        .collect::<Vec<_>>()
        .join("+")
}

fn jobs(text: &str) -> Vec<String> {
    let saved = read(text);
    assert_eq!(saved.damage, [""; 0]);
    saved
        .jobs
        .iter()
        .map(|job| format!("{} {} {}", job.id, letter(job), hosts(job)))
        .collect()
}

#[test]
fn a_value_that_is_folded_anywhere_is_joined_however_the_fold_was_pasted() {
    let value = "node-0001.example.org/0-15+node-0002.example.org/0-15+node-0003.example.org/10-15";
    for at in 50..value.len() {
        for (indent, fold) in [
            ("    ", "\t"),
            ("    ", "        "),
            ("    ", "    "),
            ("    ", " "),
            ("", ""),
        ] {
            for rest in ["", "Hold_Types = n\n", "\nThanks, and see node 3\n"] {
                let text = format!(
                    "Job Id: 1.s\n{indent}job_state = R\n{indent}exec_host = {}\n{fold}{}\n{indent}{rest}",
                    &value[..at],
                    &value[at..]
                );
                assert_eq!(jobs(&text), [format!("1.s R {value}")], "{text}");
            }
        }
    }
}

#[test]
fn a_remark_or_a_node_after_a_record_is_no_part_of_it() {
    let saved = read(
        "Job Id: 1.s\njob_state = R\nexec_host = n/0\n[...]\nqueue = q\ncpuset_string = n:1\nn2\nstate = free\nnp = 4\nCheers\n",
    );
    assert_eq!(
        (
            hosts(&saved.jobs[0]),
            saved.jobs[0].hosts[0].part.torque_cpuset.clone()
        ),
        ("n/0".into(), "1".parse().ok())
    );
    assert_eq!(
        (saved.nodes[0].name.as_str(), saved.nodes[0].np),
        ("n2", Some(4))
    );
}

#[test]
fn a_line_in_a_variable_does_not_replace_the_servers() {
    let text = "Job Id: 1.s\n    job_state = R\n    exec_host = n/0\n    Variable_List = A=x\n\n    exec_host = n/5\n    job_state = C\n";
    assert_eq!(jobs(text), ["1.s R n/0"]);
    assert!(read(text).notes[0].contains("twice"));
}

#[test]
fn two_comments_leave_no_telling_which_is_the_servers() {
    let saved = read(
        "Job Id: 1.s\n    Variable_List = A=x\n    comment = cpuset n:5\n    comment = cpuset n:6\nJob Id: 2.s\n",
    );
    assert_eq!((saved.damaged, saved.jobs.len()), (1, 1));
}

#[test]
fn no_text_in_one_jobs_variable_hides_the_next_job() {
    for bait in [
        "<Data><Job>",
        "<Job><a>",
        "{",
        "{\"Jobs\":{\"9.s\":{",
        "\"",
        "n\nstate = free",
        "==> /t/2.s/cpuset.cpus <==",
        "Job Id:",
        &"[".repeat(99),
    ] {
        let saved = read(&format!(
            "Job Id: 1.s\n    Variable_List = A=\n{bait}\nJob Id: 2.s\n    job_state = R\n    exec_host = n/1\n"
        ));
        assert!(
            saved
                .jobs
                .iter()
                .any(|job| job.id.as_str() == "2.s" && hosts(job) == "n/1"),
            "{bait}"
        );
        let job = |id, variables| {
            format!(
                "<Job><Job_Id>{id}</Job_Id><exec_host>n/1</exec_host><Variable_List>{variables}</Variable_List></Job>"
            )
        };
        let saved = read(&format!(
            "<Data>{}{}</Data>",
            job("1.s", format!("\n{}\n", bait.replace('<', "&lt;"))),
            job("2.s", String::new())
        ));
        assert!(
            saved.jobs.iter().any(|job| job.id.as_str() == "2.s"),
            "in XML: {bait}"
        );
    }
}

#[test]
fn table_rows_have_their_hosts_below_them_or_at_their_end() {
    let row = |id: &str, state: &str| {
        format!("{id} user batch a name 12 1 4 -- 01:00:00 {state} 00:00:01")
    };
    let text = [
        row("1.s", "R") + " a/0-3+b/1",
        row("2.server.exam*", "R") + "\n   a/4+b/2\n   +c/0\n   Job started on Wed",
        row("3[].s", "Q") + "\n    --\n    --",
        row("4.s", "R") + "\n   a+b",
        row("5.s", "Q") + "   --",
    ];
    assert_eq!(
        jobs(&text.join("\n")),
        [
            "1.s R a/0-3+b/1",
            "2.server.exam R a/4+b/2+c/0",
            "3[].s Q ",
            "4.s R a/+b/",
            "5.s Q "
        ]
    );
}

#[test]
fn a_row_that_mail_has_wrapped_is_joined_and_one_that_is_cut_is_reported() {
    let start = "1.s user batch name 12 1 4 -- 01:00:00";
    assert_eq!(
        jobs(&format!("{start}\nR 00:00:01\n   a/0-3")),
        ["1.s R a/0-3"]
    );
    assert_eq!(read(&format!("{start}\nThanks")).damaged, 1);
    assert_eq!(
        jobs("Job Id: 1.s\njob_state = R\nexec_host = a/12\n-15\n"),
        ["1.s R a/12-15"]
    );
}

#[test]
fn a_layout_that_the_table_cuts_short_is_not_misread() {
    let job = |comment: &str| {
        read(&format!(
            "1.s u q n 1 1 1 -- -- R --\n   a/0\n   {comment}\n"
        ))
        .jobs[0]
            .clone()
    };
    let whole = job("cpuset a:8-15 memset a:1");
    assert_eq!(
        (published(&whole), whole.layout_is_cut),
        ("8-15".into(), false)
    );
    let cut =
        job("cpuset a:8-15+node0002:8-15+node0003:8-15+node0004:8-15+node0005:8-15+node06:8-1");
    assert!(!cut.is_published && cut.layout_is_cut);
    assert_eq!(published(&job("cpuset #1:8-15 memset #1:1")), "8-15");
    for (exec_host, layout) in [
        ("", "#1:8 memset #1:1"),
        ("a/0", "#1-2:8"),
        ("a/0+b/0", "#1:8+#"),
    ] {
        let record = format!(
            "Job Id: 1.s\n    job_state = R\n    exec_host = {exec_host}\n    comment = cpuset {layout}\n"
        );
        assert!(read(&record).jobs[0].layout_is_cut, "{layout}");
    }
}

#[test]
fn cpusets_are_read_from_grep_head_cat_and_pdsh() {
    for (text, host) in [
        (
            "/sys/fs/cgroup/cpuset/torque/1[2].s/cpuset.cpus:0-3,8",
            None,
        ),
        ("1[2].s/cpuset.cpus.effective: 0-3,8", None),
        (
            "==> /dev/cpuset/torque/1[2].s/cpus <==\n0-3,8\n\n==> /dev/cpuset/torque/1[2].s/mems <==\n0",
            None,
        ),
        (
            "[root@n1 ~]# cat /t/1\\[2\\].s/cpuset.effective_cpus\n0-3,8",
            None,
        ),
        (
            "n1: /t/1[2].s/cpuset.cpus:0-3,8\nn1: /t/cpuset.cpus:0-15\nn1: /t/1[2].s/R0.t0/cpuset.cpus:0\nn1: /t/2.s/cpuset.cpus:",
            Some("n1"),
        ),
    ] {
        let found: Vec<_> = read(text)
            .cpusets
            .iter()
            .map(|line| (format!("{} {}", line.job, line.cpus), line.host.clone()))
            .collect();
        assert_eq!(
            found,
            [("1[2].s 0-3,8".to_owned(), host.map(str::to_owned))],
            "{text}"
        );
    }
}

#[test]
fn json_that_is_no_json_is_read_all_the_same() {
    let text = r#"{
        "Jobs":{
            "1.s":{
                "Job_Name":005,
                "job_state":"R",
                "Variable_List":{
                    "A":.123,
                    "B":"it\'s "quoted", "exec_host":"evil/0" }",
                    "C":"two
lines {
}",
                    "A":"again"
                },
                "exec_host":"n/0*2",
                "resources_used":{
                    "cpuset":"'{"n": "4-5"}'"
                },
                "job_state":"F"
            }
        }
    }"#;
    assert_eq!(jobs(text), ["1.s R n/0"]);
    assert_eq!(published(&read(text).jobs[0]), "4-5");
    assert_eq!(
        jobs(
            r#"{"Jobs":{"1.s":{"a":"\"}","job_state":"R","b":[1,{}],"exec_host":"n/1"},"2.s":{}}}"#
        ),
        ["1.s R n/1", "2.s  "]
    );
}

#[test]
fn records_on_one_very_long_line_are_all_read() {
    let padding = "x".repeat(134_000);
    let xml: String = (0..40)
        .map(|id| {
            format!(
                "<Job><Job_Id>{id}.s</Job_Id><v>{padding}</v><exec_host>n/{id}</exec_host></Job>"
            )
        })
        .collect();
    let json: Vec<_> = (0..40)
        .map(|id| format!("\"{id}.s\":{{\"v\":{{\"a\":\"{padding}\"}},\"exec_host\":\"n/{id}\"}}"))
        .collect();
    let expected: Vec<_> = (0..40).map(|id| format!("{id}.s  n/{id}")).collect();
    assert_eq!(jobs(&format!("<Data>{xml}</Data>")), expected);
    assert_eq!(
        jobs(&format!("{{\"Jobs\":{{{}}}}}", json.join(","))),
        expected
    );
}

#[test]
fn input_that_never_ends_a_record_is_refused() {
    let endless = std::io::BufReader::new(std::io::repeat(b'x'));
    assert!(
        Saved::default()
            .read("input", endless)
            .unwrap_err()
            .to_string()
            .contains("16 MiB")
    );
}
