use super::{
    Run, VERSION, file,
    read::{Filter, History},
    summary, totals,
};

const VERSION_1: &str = include_str!("../../tests/formats/history-1.jsonl");
const MB: u64 = 1 << 20;

/// 4 CPUs for 100 s, of which it used a quarter, and a quarter of its memory.
fn run(id: &str, host: &str, started: u64) -> Run {
    Run {
        version: VERSION,
        id: id.into(),
        user: Some("ann".into()),
        host: host.into(),
        started: Some(started),
        ended: started + 100,
        cpus: "0-3".parse().ok(),
        mems: "0".parse().ok(),
        cpu_seconds: Some(100.0),
        memory_request: Some(4000 * MB),
        memory_peak: Some(1200 * MB),
        memory_peak_without_cache: Some(1000 * MB),
        oom_kills: Some(0),
        ..Run::default()
    }
}

fn read(input: &[u8]) -> History {
    let mut history = History::default();
    history.read("file", input, &Filter::default());
    history
}

fn hosts_of_each_run(mut lines: Vec<Run>) -> Vec<String> {
    let hosts = |run: Vec<&Run>| totals::total(&run).hosts.join(" ");
    totals::group(&mut lines).into_iter().map(hosts).collect()
}

#[test]
fn a_line_of_version_1_opens_whole() {
    let kept = serde_json::to_value(&read(VERSION_1.as_bytes()).runs[0]).unwrap();
    let stored: serde_json::Value = VERSION_1.parse().unwrap();
    for (field, value) in stored.as_object().unwrap() {
        assert_eq!(&kept[field], value, "{field}");
    }
}

#[test]
fn a_line_that_a_crash_has_cut_spoils_no_other_and_a_name_stays_on_its_line() {
    let directory = temp_dir::TempDir::new().unwrap();
    let path = directory.child("history.jsonl");
    let named = Run {
        name: Some("a\n\"\x1b\u{9b}".into()),
        ..run("1.s", "n1", 0)
    };
    std::fs::write(&path, &VERSION_1[..50]).unwrap();
    file::append(directory.path(), &named, 0o600).unwrap();

    let text = std::fs::read_to_string(path).unwrap();
    assert!(!text.contains(['\x1b', '\u{9b}']));
    let history = read(text.as_bytes());
    assert_eq!(history.runs, [named]);
    assert_eq!(history.damage, ["file, line 1: it is cut short"]);
}

#[test]
fn hosts_join_and_reruns_part_and_a_doubled_line_counts_once() {
    let lines = vec![
        run("1.s", "n1", 1000),
        run("1.s", "n2", 998),
        run("1.s", "n2", 998),
        run("1.s", "n1", 1101),
        run("1.s", "n3", 5000),
        run("2.s", "n3", 1000),
    ];
    assert_eq!(hosts_of_each_run(lines), ["n2 n1", "n3", "n1", "n3"]);
}

#[test]
fn the_servers_record_stands_in_until_every_nodes_line_is_there() {
    let servers = Run {
        from_server: true,
        ..run("1.s", "n1.example.org+n2", 1000)
    };
    let mut lines = vec![servers, run("1.s", "n1", 1001)];
    assert_eq!(hosts_of_each_run(lines.clone()), ["n1.example.org n2"]);
    lines.push(run("1.s", "n2", 1000));
    assert_eq!(hosts_of_each_run(lines), ["n2 n1"]);
}

#[test]
fn a_figure_that_one_host_lacks_is_unknown_and_left_out_of_the_users_efficiency() {
    let (one, other) = (run("1.s", "n1", 0), run("1.s", "n2", 0));
    let blind = Run {
        cpu_seconds: None,
        memory_peak: None,
        memory_peak_without_cache: None,
        ..other.clone()
    };
    let runs = [
        totals::total(&[&one, &other]),
        totals::total(&[&one, &blind]),
    ];
    let figures =
        |run: &totals::Total| (run.cpu_seconds, run.cpu_efficiency, run.memory_efficiency);
    assert_eq!(figures(&runs[0]), (Some(200.0), Some(0.25), Some(0.25)));
    assert_eq!(figures(&runs[1]), (None, None, None));

    let ann = &totals::by_user(&runs)[0];
    assert_eq!(
        (ann.held_cpu_seconds, ann.cpu_seconds),
        (Some(1600.0), Some(200.0))
    );
    assert_eq!(
        (ann.runs_without_cpu_time, ann.cpu_efficiency),
        (1, Some(0.25))
    );
}

#[test]
fn a_summary_has_one_piece_of_advice_where_that_is_plain() {
    for (cpu_seconds, peak, kills, advice) in [
        (
            Some(100.0),
            1200,
            0,
            Some("it used 1.0 of 4 CPUs, so ask for 1 here"),
        ),
        (
            Some(390.0),
            1200,
            0,
            Some("at most 1200mb of 4000mb, so 1536mb would do"),
        ),
        (Some(390.0), 3000, 0, None),
        (None, 3000, 0, None),
        (Some(100.0), 4000, 1, None),
    ] {
        let lines = summary::lines(&Run {
            cpu_seconds,
            memory_peak: Some(peak * MB),
            oom_kills: Some(kills),
            request: Some("nodes=1\x1b".into()),
            ..run("1.s", "n1", 0)
        });
        assert_eq!(lines.len(), 4 + usize::from(advice.is_some()), "{lines:?}");
        assert!(
            advice.is_none_or(|advice| lines[4].contains(advice)),
            "{lines:?}"
        );
        assert_eq!(lines[3].contains("CPU time unknown"), cpu_seconds.is_none());
        assert!(!lines[1].contains('\x1b'));
    }
}

#[test]
fn a_log_whose_lines_end_in_cr_alone_is_not_taken_for_its_first_line() {
    let history = read(b"03/02/2024 08:00:00;Q;1.s;queue=a\r03/02/2024 08:00:01;E;1.s;end=1\r");
    assert!(history.damage[0].contains("CR alone"));
}

#[test]
fn a_run_that_was_requeued_counts_if_the_log_has_its_figures() {
    let log = "03/01/2024 11:00:00;R;2.s;user=bob start=100 exec_host=c/0*2 end=200\n\
               03/01/2024 11:00:00;R;3.s;\n\
               03/01/2024 13:00:00;E;2.s;user=bob start=300 exec_host=c/0*2 end=400\n";
    let history = read(log.as_bytes());
    assert_eq!(history.damaged, 0);
    assert_eq!(hosts_of_each_run(history.runs), ["c", "c"]);
}
