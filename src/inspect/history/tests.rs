use super::{
    Line, VERSION, file,
    join::{InOrder, Joined, join},
    packed::Runs,
    read::{Filter, History},
    sums::{Key, Sums},
    totals,
};

const VERSION_1: &str = include_str!("../../../tests/formats/history-1.jsonl");
const MB: u64 = 1 << 20;

/// 4 CPUs for 100 s, of which it used a quarter, and a quarter of its memory.
fn run(id: &str, host: &str, started: u64) -> Line {
    Line {
        version: VERSION,
        id: id.into(),
        user: Some("ann".into()),
        host: host.into(),
        started: Some(started),
        ended: started + 100,
        walltime: Some(100.0),
        cpus: "0-3".parse().ok(),
        mems: "0".parse().ok(),
        cpu_seconds: Some(100.0),
        memory_request: Some(4000 * MB),
        memory_peak: Some(1200 * MB),
        memory_peak_without_cache: Some(1000 * MB),
        oom_kills: Some(0),
        ..Line::default()
    }
}

fn read(input: &[u8]) -> History {
    let mut history = History::default();
    history.read("file", input, &Filter::default()).unwrap();
    history.finish(&Filter::default());
    history
}

fn lines_of(history: History) -> Vec<Line> {
    history.runs.into_batches().flatten().collect()
}

fn hosts_of_each_run(lines: Vec<Line>) -> Vec<String> {
    let mut runs = Runs::default();
    lines.into_iter().for_each(|line| runs.push(line));
    let hosts = |run: Joined| totals::total(&run).hosts.join(" ");
    InOrder::of(runs).iter().map(hosts).collect()
}

fn one_run(lines: &[Line]) -> Joined {
    let mut runs = join(lines.to_vec());
    assert_eq!(runs.len(), 1);
    runs.remove(0)
}

/// Job 1.s on that host, of the three hosts n1, n2 and n3.
fn part(host: &str) -> Line {
    let others = ["n1", "n2", "n3"]
        .into_iter()
        .filter(|&other| other != host);
    Line {
        host_count: Some(3),
        other_hosts: others.map(Into::into).collect(),
        ..run("1.s", host, 0)
    }
}

#[test]
fn a_line_of_version_1_opens_whole() {
    let kept = serde_json::to_value(&lines_of(read(VERSION_1.as_bytes()))[0]).unwrap();
    let stored: serde_json::Value = VERSION_1.parse().unwrap();
    for (field, value) in stored.as_object().unwrap() {
        assert_eq!(&kept[field], value, "{field}");
    }
}

#[test]
fn a_line_that_a_crash_has_cut_spoils_no_other_and_a_name_stays_on_its_line() {
    let directory = temp_dir::TempDir::new().unwrap();
    let path = directory.child("history.jsonl");
    let named = Line {
        name: Some("a\n\"\x1b\u{9b}".into()),
        ..run("1.s", "n1", 0)
    };
    std::fs::write(&path, &VERSION_1[..50]).unwrap();
    file::append(directory.path(), &named, 0o600).unwrap();

    let text = std::fs::read_to_string(path).unwrap();
    assert!(!text.contains(['\x1b', '\u{9b}']));
    let history = read(text.as_bytes());
    assert_eq!(history.damage, ["file, line 1: it is cut short"]);
    assert_eq!(lines_of(history), [named]);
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
    let servers = Line {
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
    let blind = Line {
        cpu_seconds: None,
        memory_peak: None,
        memory_peak_without_cache: None,
        ..other.clone()
    };
    let joined = [one_run(&[one.clone(), other]), one_run(&[one, blind])];
    let runs = joined.each_ref().map(totals::total);
    let figures =
        |run: &totals::Total| (run.cpu_seconds, run.cpu_efficiency, run.memory_efficiency);
    assert_eq!(figures(&runs[0]), (Some(200.0), Some(0.25), Some(0.3)));
    assert_eq!(figures(&runs[1]), (None, None, None));

    let mut users = Sums::by(Key::user);
    runs.iter().for_each(|run| users.add(run));
    let ann = &users.finish()[0];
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
fn memory_has_both_ends_and_the_upper_one_includes_swap() {
    let swapped = Line {
        swap_peak: Some(800 * MB),
        ..run("1.s", "n1", 0)
    };
    let joined = one_run(&[swapped]);
    let total = totals::total(&joined);
    assert_eq!(
        (total.memory_needed_at_least, total.memory_needed),
        (Some(1000 * MB), Some(2000 * MB))
    );
    assert_eq!(
        (total.memory_efficiency_at_least, total.memory_efficiency),
        (Some(0.25), Some(0.5))
    );
}

#[test]
fn a_limit_from_default_memory_is_no_request() {
    let joined = one_run(&[Line {
        memory_request: None,
        memory_limit: Some(4000 * MB),
        ..run("1.s", "n1", 0)
    }]);
    let total = totals::total(&joined);
    assert_eq!(
        (total.memory_request, total.memory_efficiency),
        (None, None)
    );
}

#[test]
fn a_part_names_the_missing_hosts_and_has_no_efficiency_and_no_advice() {
    let joined = one_run(&[part("n1"), part("n3")]);
    let total = totals::total(&joined);
    assert_eq!(
        (&total.missing.names[..], total.is_whole),
        (&["n2"][..], false)
    );
    assert_eq!(
        (total.cpu_efficiency, total.memory_efficiency),
        (None, None)
    );
    assert_eq!(
        (total.memory_needed_at_least, total.memory_needed),
        (Some(2000 * MB), None)
    );

    let joined = one_run(&["n1", "n2", "n3"].map(part));
    assert_eq!(totals::total(&joined).memory_needed, Some(3600 * MB));
}

#[test]
fn a_line_that_counts_no_hosts_is_a_part_if_the_job_asked_for_more_cpus() {
    for (request, is_whole) in [
        ("mem=1gb,nodes=2:ppn=4", false),
        ("procs=8", false),
        ("select=2:ncpus=4:mem=1gb", false),
        ("nodes=2:ppn=2", true),
        ("ncpus=8", true),
    ] {
        let joined = one_run(&[Line {
            request: Some(request.into()),
            ..run("1.s", "n1", 0)
        }]);
        assert_eq!(totals::total(&joined).is_whole, is_whole, "{request}");
    }
}

#[test]
fn efficiency_counts_the_threads_of_cores_and_the_cpus_that_were_given_up() {
    let on_cores = Line {
        cpu_count: Some(2),
        cpu_seconds: Some(376.0),
        ..run("1.s", "n1", 0)
    };
    let shrunk = Line {
        extra_held_seconds: Some(100.0),
        ..run("1.s", "n1", 0)
    };
    for (line, expected) in [(on_cores, 0.94), (shrunk, 0.2)] {
        assert_eq!(
            totals::total(&one_run(&[line])).cpu_efficiency,
            Some(expected)
        );
    }
}

#[test]
fn the_servers_figures_replace_those_that_a_node_lacks_or_has_wrong() {
    let servers = Line {
        from_server: true,
        walltime: Some(37.0),
        cpu_seconds: Some(74.0),
        memory_peak_without_cache: None,
        ..run("1.s", "n1", 0)
    };
    let late = Line {
        started: Some(94),
        walltime: None,
        cpu_seconds: None,
        memory_peak: None,
        memory_peak_without_cache: None,
        ..run("1.s", "n1", 0)
    };
    let reaped = Line {
        reaped: true,
        cpu_seconds: Some(74.0),
        ..run("1.s", "n1", 0)
    };
    for nodes in [late, reaped] {
        let alone = one_run(std::slice::from_ref(&nodes));
        let total = totals::total(&alone);
        assert!(total.walltime.is_none() || total.may_have_been_shorter);
        assert_eq!(total.cpu_efficiency, None);

        let merged = one_run(&[servers.clone(), nodes]);
        let total = totals::total(&merged);
        assert_eq!(
            (total.walltime, total.cpu_efficiency, total.memory_needed),
            (Some(37.0), Some(0.5), Some(1200 * MB))
        );
    }
}

#[test]
fn a_sisters_time_counts_only_as_far_as_the_first_host_ran_the_job() {
    let first = Line {
        walltime: Some(50.0),
        walltime_is_checked: true,
        ..run("1.s", "n1", 0)
    };
    let joined = one_run(&[first, run("1.s", "n2", 0)]);
    let total = totals::total(&joined);
    assert_eq!(
        (total.walltime, total.cpu_efficiency),
        (Some(50.0), Some(0.5))
    );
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
    assert_eq!(hosts_of_each_run(lines_of(history)), ["c", "c"]);
}
