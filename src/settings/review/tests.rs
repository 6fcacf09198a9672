use cpusetctl_linux::machine::SlotKind;

use super::*;
use crate::{BadLine, Settings};

const FLEET: &str = r#"mode = "align"
limit_memory = true

[node."gpu*"]
hide_gpus = true
default_memory = "2gb"

[node."*-smt"]
slots = "core"
reserved_cores = 2

[node.gpu1]
hide_gpus = true
mode = "exact"

[queue.short]
default_memory = "1gb"
hide_gpus = false
"#;

fn lines(faults: &[BadLine]) -> Vec<usize> {
    faults.iter().map(|fault| fault.line).collect()
}

#[test]
fn each_value_has_its_origin() {
    let origin = |key, queue| {
        let found = super::origin(&parse(FLEET), key, "gpu1", queue)?;
        Some((found.line, found.section.unwrap_or_default()))
    };
    assert_eq!(origin("limit_memory", None), Some((2, String::new())));
    assert_eq!(origin("mode", None), Some((14, "[node.\"gpu1\"]".into())));
    assert_eq!(
        origin("hide_gpus", Some("short")),
        Some((18, "[queue.short]".into()))
    );
    assert_eq!(origin("slots", None), None);
}

#[test]
fn all_faults_are_found_at_once_and_the_valid_lines_still_count() {
    let text = "mdoe = 'align'\nslots = core\ncgroup_parent = 'pbs'\nmems = 'near'\n\
                [queue.a]\nmode = 'exact'\n[nodes.n1]\nmode = 'exact'\n\
                [node.'n[1-16]']\n[node.n1.example.org]\n[queue.'a*']\n";
    let Resolved {
        settings, faults, ..
    } = parse(text).on_host("n1");
    assert_eq!(lines(&faults), [1, 2, 4, 6, 7, 9, 10, 11]);
    assert_eq!(faults[0].cure, "remove it, or spell it mode");
    assert_eq!(
        (settings.cgroup_parent, settings.slots),
        ("pbs".into(), SlotKind::Os)
    );
}

#[test]
fn every_key_is_shown_and_is_the_nearest_to_a_slip_in_it() {
    for (key, _) in Settings::default().values() {
        let faults = parse(&format!("{key} = [[]]")).on_host("").faults;
        assert!(
            faults
                .iter()
                .all(|fault| fault.cause.starts_with("bad value"))
        );
        let slip = format!("{}x{}", &key[..2], &key[2..]);
        assert_eq!(cures::nearest_key(&slip), Some(key));
    }
}

#[test]
fn sections_clash_only_on_a_host_that_both_fit_and_only_if_they_differ() {
    let file = parse(
        "[node.'n*']\nreserved = '0,1'\nmode = 'align'\n[node.n1]\nreserved = '0-1'\nmode = 'exact'\n\
         [node.'*-big']\nmode = 'exact'",
    );
    assert_eq!(lines(&file.on_host("n2").faults), [0; 0]);
    assert_eq!(lines(&file.on_host("n1").faults), [6]);
    assert_eq!(file.on_host("n2-big").faults.len(), 1);
    let (faults, doubts) = faults_anywhere(&file, "head");
    assert_eq!((lines(&faults), lines(&doubts)), (vec![6], vec![8]));
    assert!(doubts[0].cause.contains("both fit n-big"), "{doubts:?}");
}

#[test]
fn a_section_that_would_hide_its_layouts_is_found_from_any_host() {
    let file = parse("publish = false\n[node.'fat?']\nreserved_cores = 1");
    assert!(file.on_host("head").faults.is_empty());
    assert_eq!(lines(&faults_anywhere(&file, "head").0), [1]);
}

#[test]
fn the_cure_for_a_line_that_is_no_toml_is_the_line_that_was_meant() {
    for (typed, meant) in [
        ("limit_memory = yes", "limit_memory = true"),
        ("limit_memory = on # now", "limit_memory = true"),
        ("limit_memory = True", "limit_memory = true"),
        ("History: OFF", "history = false"),
        ("hide_gpus true", "hide_gpus = true"),
        ("mode = “align”", "mode = \"align\""),
        ("reserved = 0-1,8", "reserved = \"0-1,8\""),
        ("reserved_cores: 1", "reserved_cores = 1"),
        ("reserved_memory = 4 GB;", "reserved_memory = \"4 GB\""),
        ("gpus = [0000:3b:00.0]", "gpus = [\"0000:3b:00.0\"]"),
        ("[node.gpu*]", "[node.\"gpu*\"]"),
        ("[queue batch]", "[queue.\"batch\"]"),
    ] {
        let faults = parse(typed).on_host("").faults;
        let cures: Vec<_> = faults.into_iter().map(|fault| fault.cure).collect();
        assert_eq!(cures, [format!("write {meant}")], "{typed}");
        Settings::parse(meant).unwrap();
    }
}

#[test]
fn quotes_are_not_advised_where_they_would_be_refused_too() {
    for (typed, cure) in [
        ("limit_memory = maybe", "give it true or false"),
        ("kill_timeout = 10s", "give it a number of seconds"),
        ("mode = fast", "give it one of"),
        ("limit_memroy = yes", "remove it, or spell it limit_memory"),
        ("histroy = 'no'", "remove it, or spell it history and give"),
        ("zzz = 1", "remove it; "),
        ("history = true\nhistory = false", "line 1 sets it too"),
        (
            "history = true\n[node.a]\nhistory = true\nhistory = false",
            "line 3 sets it too",
        ),
        ("[node.a]\n[node.a]", "write each setting and section once"),
        ("# ours\rhistory = true\r", "save the file with Unix"),
        ("reserved = [\n'0'\n'1'\n]", "put a comma"),
        ("settings", "write it as KEY = VALUE"),
    ] {
        let faults = parse(typed).on_host("").faults;
        assert!(faults[0].cure.starts_with(cure), "{faults:?}");
    }
}

#[test]
fn a_line_that_is_read_as_something_else_is_found_and_stops_no_job() {
    for (text, is_misread) in [
        ("reserved_memory = '0.1'", true),
        ("default_memory = '0.5b'", true),
        ("default_memory = '99999999pb'", true),
        ("gpus = ['3b::']", true),
        ("gpus = ['0000:3b:00.0', '00000000:3B:00.0']", true),
        ("kill_timeout = 1e-12", true),
        ("[node.n01-n16]", true),
        ("reserved_memory = '0.0gb'", false),
        ("default_memory = 'share'", false),
        ("[node.r01-n16]", false),
        ("[node.'n01[-]n16']", false),
    ] {
        let found = misread_lines(&parse(text));
        assert_eq!(found.len(), usize::from(is_misread), "{text}");
        Settings::parse(text).unwrap();
    }
}

#[test]
fn a_line_that_may_be_meant_otherwise_is_doubted() {
    let text = "reserved = 2\nreserved_memory = '4.096mb'\ndefault_memory = '1gb'\n\
                [node.n01-16]\n[node.n01-17]\n";
    assert_eq!(lines(&doubtful_lines(&parse(text))), [1, 2, 4]);
}

#[test]
fn a_character_that_only_looks_right_is_named() {
    for (typed, character) in [
        ("\nmode\u{a0}= 'exact'", "U+00A0"),
        ("mode = “exact”", "U+201C"),
    ] {
        let faults = parse(typed).on_host("").faults;
        assert!(faults[0].cause.contains(character), "{faults:?}");
    }
}
