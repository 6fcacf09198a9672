//! `cpusetctl doctor --cluster`, and the reasons in `nodes`, from saved output.

mod common;

use common::{Ran, capture, run_with};

const NOW: u64 = 1_800_000_000;
const USUAL: &str = ";node:1.4.0/exact/5e77e000/f11e0000/;";

fn doctor(flags: &[&str], input: &str) -> Ran {
    let arguments = [&["doctor", "--cluster", "-"], flags].concat();
    run_with("", &arguments, input.as_bytes())
}

fn report(age: u64, tail: &str) -> String {
    format!("v1;{};0-7;end{tail}", NOW - age)
}

/// A Torque node. `more` goes in front of the report in its status.
fn torque(name: &str, state: &str, more: &str, report: &str) -> String {
    let gres = if report.is_empty() { "" } else { "cpusets:" };
    format!(
        "{name}\n     state = {state}\n     np = 8\n     status = {more}gres={gres}{report},netload=1\n\n"
    )
}

fn well(name: &str, tail: &str) -> String {
    torque(name, "free", "", &report(10, tail))
}

fn vnode(name: &str, state: &str, ncpus: u32, more: &str) -> String {
    format!(
        "{name}\n     Mom = x\n     state = {state}\n     resources_available.ncpus = {ncpus}\n     {more}\n\n"
    )
}

fn rack() -> String {
    (1..=3).map(|it| well(&format!("n{it}"), USUAL)).collect()
}

#[test]
fn kinds_that_one_file_makes_get_a_row_each_and_are_no_finding() {
    let input = rack()
        + &well("gpu1", ";node:1.4.0/align/0000a119/f11e0000/;")
        + &well("new1", ";node:1.4.0/observe/00000b5e/f11e0000/;");
    let ran = doctor(&[], &input);
    let expected = "\
NODES  RELEASE  MODE     SETTINGS  FILE      HEALTH  HOSTS
3      1.4.0    exact    5e77e000  f11e0000  ok      n[1-3]
1      1.4.0    align    0000a119  f11e0000  ok      gpu1
1      1.4.0    observe  00000b5e  f11e0000  ok      new1

nodes: 5, that need a look: 0, offline: 0; this host's settings file: 811c9dc5
";
    assert_eq!((ran.status, ran.stdout.as_str()), (0, expected));
}

#[test]
fn each_way_to_be_unwell_or_unlike_is_named_and_is_a_finding() {
    let (fresh, old) = (report(10, USUAL), report(999, ";node:1.5.0/exact/a/b/;"));
    let error = "message=ERROR cpusetctl: /run is full; run cpusetctl doctor,";
    let of_openpbs = |report: &str| format!("resources_available.cpusets = {report}");
    let faulty = report(10, ";node:1.4.0/exact/5e77e000/f11e0000/it_is_bad;");
    for (odd, line) in [
        (
            well("x", ""),
            "differs: x: release before 1.4.0, where the usual one is 1.4.0",
        ),
        (
            well("x", &USUAL.replace("1.4.0", "1.4.1")),
            "differs: x: release 1.4.1,",
        ),
        (
            well("x", &USUAL.replace("f11e", "01d0")),
            "differs: x: settings file 01d00000,",
        ),
        (
            well("x", ";invalid-settings"),
            "fault: x: the settings are invalid",
        ),
        (
            torque("x", "down", error, &fresh),
            "fault: x: /run is full\n",
        ),
        (
            torque("x", "down", error, &old),
            "down: x: the server doesn't hear",
        ),
        (
            torque("x", "down", "", ""),
            "down: x: the server doesn't hear",
        ),
        (
            torque("x", "free", "", &old),
            "silent: x: its last report is over",
        ),
        (
            torque("x", "free", "", ""),
            "not-set-up: x: it sends no report",
        ),
        (
            vnode("x", "free", 8, &of_openpbs(&faulty)),
            "fault: x: it is bad",
        ),
        (
            vnode("x", "offline", 8, "comment = cpusetctl: bad | r4"),
            "fault: x: bad\n",
        ),
        (
            vnode("x", "free", 0, &of_openpbs(&fresh)) + &vnode("x[0]", "Stale", 8, ""),
            "fault: x: it can take no job: the vnodes that have its CPUs are Stale",
        ),
    ] {
        let ran = doctor(&[], &(rack() + &odd));
        assert_eq!(ran.status, 1, "{}{}", ran.stdout, ran.stderr);
        assert!(ran.stdout.contains(line), "{line}\n{}", ran.stdout);
        assert!(ran.stdout.contains("nodes: 4, that need a look: 1,"));
        assert!(
            line.contains("differs") || line.contains("invalid") || !ran.stdout.contains("differs")
        );
    }
}

#[test]
fn a_node_that_an_admin_has_set_aside_or_whose_report_is_cut_is_named_but_is_no_finding() {
    let input = rack()
        + "x1\n     state = down,offline\n     np = 8\n     note = new disk\n\n"
        + &torque("x2", "offline", "", &report(10, ""))
        + "x3\n     state = down\n     power_state = Shutdown\n     np = 8\n\n"
        + &well("x4", ";node:1.4")
        + &torque("x5", "free", "", "v1;1;0-7;@s;1:0/");
    let ran = doctor(&[], &input);
    assert_eq!(ran.status, 0, "{}", ran.stdout);
    for line in [
        "offline: x1: the server doesn't hear from its mom (new disk)\n",
        "offline: x2: an admin has taken it offline\n",
        "offline: x3: it is powered down\n",
        "unknown: x[4-5]: the report is cut short\n",
    ] {
        assert!(ran.stdout.contains(line), "{line}{}", ran.stdout);
    }
}

#[test]
fn between_two_equally_common_files_this_hosts_is_the_usual_one() {
    let input = well("a", USUAL) + &well("b", &USUAL.replace("f11e0000", "811c9dc5"));
    let rows = doctor(&["--json"], &input).rows("nodes", &["name", "file_differs", "age"]);
    assert_eq!(rows, ["a true 0", "b false 0"]);
}

#[test]
fn a_thousand_nodes_with_their_own_reasons_take_a_screen_and_json_has_each() {
    let node = |number: u32| match number % 20 {
        0 => {
            let error = format!("message=ERROR cpusetctl: job {number} is stuck,");
            torque(&format!("n{number:04}"), "down", &error, &report(10, USUAL))
        }
        _ => well(&format!("n{number:04}"), USUAL),
    };
    let input: String = (1..=1000).map(node).collect();
    let text = doctor(&[], &input).stdout;
    assert!(text.lines().count() < 20, "{text}");
    assert!(
        (20..=1000)
            .step_by(20)
            .all(|it| text.contains(&format!("{it:04}")))
    );
    let rows = doctor(&["--json"], &input).rows("nodes", &["health", "reason"]);
    assert_eq!((rows.len(), &*rows[999]), (1000, "fault job 1000 is stuck"));
}

#[test]
fn real_openpbs_nodes_without_a_report_are_not_set_up() {
    for name in ["openpbs/pbsnodes-av.txt", "openpbs/pbsnodes-av.json"] {
        let rows = doctor(&["--json"], &capture(name)).rows("nodes", &["release", "health"]);
        assert_eq!(rows, ["null not-set-up"; 2], "{name}");
    }
}

#[test]
fn an_input_without_nodes_is_refused() {
    doctor(&[], &capture("openpbs/qstat-f.txt")).assert_refused(2, &["no nodes", "pbsnodes -a"]);
}

#[test]
fn nodes_gives_a_reason_only_where_a_node_is_out() {
    let nodes = |input: &str| run_with("", &["nodes", "-"], input.as_bytes()).stdout;
    let text = nodes(&(rack() + &torque("x", "down", "message=ERROR no \x1b/home,", "")));
    assert!(text.contains("FREE CPUS  REASON\n"), "{text}");
    assert!(
        text.contains("8 of 8\nx ") && text.contains("0 of 8     no \\u{1b}/home\n"),
        "{text}"
    );
    assert!(!nodes(&rack()).contains("REASON"));
}
