//! Settings files with sections, `config`, and failures in JSON.

mod common;

use common::{Ran, run, run_with};
use serde_json::json;

const SMT: &str = "pack:1 numa:1 core:4 pu:2(indexes=0,4,1,5,2,6,3,7)";
const FLEET: &str = "limit_memory = true\ndefault_memory = '2gb'\n\n\
                     [node.'smt*']\nslots = 'core'\nreserved_cores = 1\n\n\
                     [queue.big]\ndefault_memory = '16gb'\n";

fn with(settings: &str, line: &str) -> Ran {
    run_with(settings, &line.split(' ').collect::<Vec<_>>(), b"")
}

#[test]
fn config_prints_what_is_in_force_and_where_it_comes_from() {
    let found = with(FLEET, "config --json --host smt7.example.org --queue big").json();
    let of = |key: &str| json!([found["settings"][key], found["origins"][key]]);
    assert_eq!(of("mode"), json!(["exact", null]));
    assert_eq!(
        of("limit_memory"),
        json!([true, { "line": 1, "section": null }])
    );
    assert_eq!(
        of("reserved_cores"),
        json!([1, { "line": 6, "section": "[node.\"smt*\"]" }])
    );
    assert_eq!(of("default_memory")[0], json!(16u64 << 30));
    let text = with(FLEET, "config --host smt7 --queue big").stdout;
    let words: Vec<_> = text.split_whitespace().collect();
    assert!(
        words
            .join(" ")
            .contains("default_memory \"16gb\" line 9 [queue.big]"),
        "{text}"
    );
}

#[test]
fn config_gives_all_errors_at_once_with_the_nearest_spelling() {
    let file = "mdoe = 'align'\nreserved_core = 2\n[queue.a]\nslots = 'core'\n";
    with(file, "config").assert_refused(
        2,
        &[
            "line 1",
            "spell it mode\n",
            "line 2",
            "spell it reserved_cores",
            "line 4",
            "[queue.a]",
        ],
    );
    let ran = with(file, "config --json");
    assert_eq!(ran.rows("errors", &["line"]), ["1", "2", "4"]);
    assert_eq!(
        (ran.status, &ran.json()["error"]["kind"]),
        (2, &json!("settings"))
    );
}

#[test]
fn a_default_that_no_limit_uses_gets_a_note() {
    let notes = |file| with(file, "config --json --host elsewhere").rows("remarks", &["cure"]);
    assert_eq!(notes("default_memory = '1gb'"), ["set limit_memory = true"]);
    assert_eq!(
        notes("default_memory = '1gb'\n[queue.a]\nlimit_memory = true"),
        [""; 0]
    );
}

#[test]
fn a_clash_is_found_before_the_file_reaches_the_node() {
    let file = "[node.'zn*']\nmode = 'align'\n[node.zn1]\nmode = 'exact'\n";
    with(file, "config").assert_refused(2, &["line 4", "both fit zn1"]);
    with(file, "config --host zn1").assert_refused(2, &["line 4"]);
    assert_eq!(with(file, "config --host zn2").status, 0);
}

#[test]
fn a_users_text_in_a_file_does_not_reach_the_terminal() {
    let ran = with("\"\\u001b[2J\" = 1\n[queue.\"\\u001b\"]\n", "config");
    assert!(
        ran.status == 2 && !ran.stderr.contains('\x1b'),
        "{:?}",
        ran.stderr
    );
}

#[test]
fn plan_follows_the_section_of_the_host() {
    let cpus = |more: &[&str]| {
        let arguments = [&["plan", "--json", "--topology", SMT], more].concat();
        run_with(FLEET, &arguments, b"").rows("jobs", &["cpus"])
    };
    assert_eq!(
        cpus(&["--host", "smt7", "plain7/0-1+smt7/0-1"]),
        ["1-2,5-6"]
    );
    assert_eq!(cpus(&["--host", "plain7", "plain7/0-1+smt7/0-1"]), ["0-1"]);
    assert_eq!(cpus(&["smt7/0"]), ["1,5"]);
}

#[test]
fn plan_says_a_word_about_half_a_core() {
    let ran = run_with(
        "slots = 'core'\nreserved = '0'",
        &["plan", "--topology", SMT, "n/0"],
        b"",
    );
    assert!(ran.stdout.contains("half a core"), "{}", ran.stdout);
}

#[test]
fn a_failure_is_one_json_object_with_a_kind_that_the_manual_lists() {
    let manual = include_str!("../docs/commands.md");
    for (settings, line, kind, status) in [
        ("", "plan --json", "usage", 2),
        ("", "plan --json n/x", "input", 2),
        ("mdoe = 1", "plan --json n/0", "settings", 2),
        ("pbs_bin = '/nowhere'", "nodes --json", "server", 3),
    ] {
        let ran = with(settings, line);
        assert_eq!(
            (ran.status, &ran.json()["error"]["kind"]),
            (status, &json!(kind)),
            "{line}"
        );
        assert_eq!(ran.json()["version"], 1);
        assert!(manual.contains(&format!("| `{kind}` | {status} |")));
    }
    assert_eq!(run(&["plan", "n/x"]).stdout, "");
}

#[test]
fn a_result_and_its_failure_share_the_object() {
    let found = run_with("", &["audit", "--json", "-"], b"nothing of use").json();
    assert_eq!(
        (&found["checked"], &found["error"]["kind"]),
        (&json!(0), &json!("input"))
    );
}

#[test]
fn a_fraction_without_a_unit_is_an_error_however_small() {
    for size in ["1.5", "0.1"] {
        let file = format!("reserved_memory = \"{size}\"");
        with(&file, "config").assert_refused(2, &["line 1", "a size with its unit"]);
    }
}

#[test]
fn a_range_of_hosts_is_told_the_patterns_that_were_meant() {
    let meant = "write [node.\"n0[1-9]\"] and [node.\"n1[0-6]\"]";
    for name in ["'n{01..16}'", "'n01-n16'", "'n[01-16]'", "n[01-16]"] {
        let file = format!("[node.{name}]\nmode = 'align'");
        with(&file, "config").assert_refused(2, &["line 1", "a shell's", meant]);
    }
}

#[test]
fn a_size_is_shown_to_the_byte_and_a_line_is_cut_with_a_sign() {
    let text = with("reserved_memory = '100.5gb'", "config --host elsewhere").stdout;
    assert!(text.contains("\"102912mb\""), "{text}");
    let long = format!("pbs_bin = '{}'", "x".repeat(80));
    with(&long, "config").assert_refused(2, &["xxx...)"]);
}
