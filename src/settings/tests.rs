use super::*;

#[test]
fn spacing_case_and_line_ends_change_nothing() {
    let clean = Settings::parse("mode = \"align\"\nreserved = \"0-1\"\n").unwrap();
    let typed = Settings::parse("# ours\r\n\r\n  Mode='ALIGN '\r\nRESERVED = [0, 1]").unwrap();
    assert_eq!(clean, typed);
    assert_eq!(
        (clean.mode, clean.reserved.to_string()),
        (Mode::Align, "0-1".into())
    );
}

#[test]
fn memory_is_left_alone_unless_the_file_says_otherwise() {
    let rules = |content| Settings::parse(content).unwrap().memory;
    let off = "limit_memory = false\ndefault_memory = 'None'\nreserved_memory = 0";
    assert_eq!(
        [rules(""), rules(off), rules("default_memory = '0'")],
        [MemoryRules::default(); 3]
    );
    let on = rules("limit_memory = true\ndefault_memory = ' 1.5 GiB'\nreserved_memory = '2GB'");
    assert_eq!(
        (on.limits, on.default, on.reserved),
        (true, DefaultMemory::EachCpu(3 << 29), 2 << 30)
    );
}

#[test]
fn publishing_is_on_unless_layouts_are_literal() {
    for (content, publishes) in [
        ("", false),
        ("mems = 'all'", false),
        ("publish = true", true),
        ("mode = 'align'", true),
        ("slots = 'core'", true),
        ("reserved = '0'", true),
        ("node_access = 'single-job'", true),
        ("mode = 'observe'\nslots = 'core'", false),
    ] {
        assert_eq!(
            Settings::parse(content).unwrap().publishes(),
            publishes,
            "{content}"
        );
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (content, cause) in [
        ("mdoe = 'exact'", "unknown setting \"mdoe\""),
        ("\nmode\u{a0}= 'exact'", "U+00A0"),
        ("mode = “exact”", "U+201C"),
        ("mode = 'fast'", "\"exact\", \"align\", \"observe\""),
        ("\nmode = exact", "line 2"),
        ("mode = 'exact'\nMODE = 'align'", "twice"),
        ("cgroup_parent = '../x'", "no .."),
        ("cgroup_parent = '/x'", "no leading /"),
        ("kill_timeout = 0", "seconds"),
        ("kill_timeout = nan", "seconds"),
        ("pbs_bin = 'bin'", "absolute"),
        ("node_name = '-x'", "pbsnodes"),
        ("gpus = ['../..']", "0000:3b:00.0"),
        ("limit_memory = 'yes'", "true or false"),
        ("reserved_memory = 4096", "with its unit"),
        ("reserved_memory = '4096'", "with its unit"),
        ("reserved_memory = '5%'", "with its unit"),
        ("default_memory = 'fair'", "\"share\""),
        ("mode = 'align'\npublish = false", "remove publish = false"),
    ] {
        let error = Settings::parse(content).unwrap_err();
        assert_eq!(ErrorKind::of(&error), ErrorKind::Input);
        assert!(format!("{error:#}").contains(cause), "{content}: {error:#}");
    }
}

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

fn on(host: &str) -> Settings {
    File::parse(FLEET).on_host(host).valid().unwrap()
}

fn lines(faults: &[BadLine]) -> Vec<usize> {
    faults.iter().map(|fault| fault.line).collect()
}

#[test]
fn a_host_gets_the_top_and_every_section_that_fits_its_short_name() {
    let brief = |host| {
        let its = on(host);
        (its.mode, its.hide_gpus, its.reserved_cores)
    };
    assert_eq!(brief("n1"), (Mode::Align, false, 0));
    assert_eq!(brief("gpu2-smt"), (Mode::Align, true, 2));
    assert_eq!(brief("GPU1.example.org"), (Mode::Exact, true, 0));
    assert_eq!(brief("n1.gpu-smt"), (Mode::Align, false, 0));
}

#[test]
fn a_queue_overrides_the_node_and_keeps_the_rest() {
    let (node, each) = (on("gpu1"), |gigabytes: u64| {
        DefaultMemory::EachCpu(gigabytes << 30)
    });
    let (short, long) = (node.for_queue("short"), node.for_queue("long"));
    assert_eq!((short.memory.default, short.hide_gpus), (each(1), false));
    assert_eq!((short.mode, short.memory.limits), (Mode::Exact, true));
    assert_eq!((long.memory.default, long.hide_gpus), (each(2), true));
}

#[test]
fn the_node_is_ready_for_what_any_queue_needs() {
    let node = Settings::parse("[queue.gpu]\nhide_gpus = true\nlimit_memory = true").unwrap();
    assert!(!node.hide_gpus && !node.memory.limits && node.may_hide_gpus());
    let any = node.for_any_queue();
    assert!(any.hide_gpus && any.memory.limits);
}

#[test]
fn each_value_has_its_origin() {
    let origin = |key, queue| {
        let found = File::parse(FLEET).origin(key, "gpu1", queue)?;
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
    } = File::parse(text).on_host("n1");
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
        let faults = File::parse(&format!("{key} = [[]]")).on_host("").faults;
        assert!(
            faults
                .iter()
                .all(|fault| fault.cause.starts_with("bad value"))
        );
        let slip = format!("{}x{}", &key[..2], &key[2..]);
        assert_eq!(keys::nearest(&slip), Some(key));
    }
}

#[test]
fn sections_clash_only_on_a_host_that_both_fit_and_only_if_they_differ() {
    let file = File::parse(
        "[node.'n*']\nreserved = '0,1'\nmode = 'align'\n[node.n1]\nreserved = '0-1'\nmode = 'exact'\n\
         [node.'*-big']\nmode = 'exact'",
    );
    assert_eq!(lines(&file.on_host("n2").faults), [0; 0]);
    assert_eq!(lines(&file.on_host("n1").faults), [6]);
    assert_eq!(file.on_host("n2-big").faults.len(), 1);
    let (faults, doubts) = file.faults_anywhere("head");
    assert_eq!((lines(&faults), lines(&doubts)), (vec![6], vec![8]));
    assert!(doubts[0].cause.contains("both fit n-big"), "{doubts:?}");
}

#[test]
fn a_section_that_would_hide_its_layouts_is_found_from_any_host() {
    let file = File::parse("publish = false\n[node.'fat?']\nreserved_cores = 1");
    assert!(file.on_host("head").faults.is_empty());
    assert_eq!(lines(&file.faults_anywhere("head").0), [1]);
}

#[test]
fn observe_mode_outlasts_any_slip_that_can_not_be_about_it() {
    for (text, observes) in [
        ("mode = 'observe'\nslots = core", true),
        ("mode = 'align'\nx = 1\n[node.n1]\nmode = 'observe'", true),
        ("x = 1\n[node.n2]\nmode = 'observe'", false),
        ("[node.n2\nmode = 'observe'", false),
        ("mode = 'observe'\nmode = 'exact'", false),
    ] {
        let resolved = File::parse(text).on_host("n1");
        assert_eq!(resolved.asks_to_observe(), observes, "{text}");
    }
}

#[test]
fn reserved_cores_are_whole_however_their_threads_are_numbered() {
    let machine =
        crate::machine::from_description("pack:1 core:4 pu:2(indexes=0,4,1,5,2,6,3,7)").unwrap();
    let settings = Settings::parse("reserved_cores = 2\nreserved = '7'").unwrap();
    assert_eq!(settings.reserved_on(&machine).to_string(), "0-1,4-5,7");
}

#[test]
fn a_cpu_is_a_core_where_ncpus_counts_no_more_than_the_cores_for_jobs() {
    let smt = "pack:2 core:2 pu:2";
    for (content, topology, ncpus, expected) in [
        ("", smt, Some(4), SlotKind::Core),
        ("", smt, Some(1), SlotKind::Core),
        ("", smt, Some(5), SlotKind::Os),
        ("", smt, Some(0), SlotKind::Os),
        ("", smt, None, SlotKind::Os),
        ("", "pack:2 core:2 pu:1", Some(4), SlotKind::Os),
        ("slots = 'os'", smt, Some(4), SlotKind::Os),
        ("slots = 'core'", smt, Some(8), SlotKind::Core),
        ("reserved_cores = 1", smt, Some(4), SlotKind::Os),
        ("reserved_cores = 1", smt, Some(3), SlotKind::Core),
    ] {
        let machine = crate::machine::from_description(topology).unwrap();
        let found = Settings::parse(content).unwrap().slots_for(&machine, ncpus);
        assert_eq!(found, expected, "{content} {topology} {ncpus:?}");
    }
}

#[test]
fn a_gpu_has_the_kernels_address_whichever_tool_printed_it() {
    let file =
        "gpus = ['00000000:1A:00.0', 'b1:00.0', '0:3:0.1', '0000:d8:00', '00010000:01:00.0']";
    assert_eq!(
        Settings::parse(file).unwrap().gpus.join(" "),
        "0000:1a:00.0 0000:b1:00.0 0000:03:00.1 0000:d8:00.0 10000:01:00.0"
    );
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
        let faults = File::parse(typed).on_host("").faults;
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
        ("history = true\nhistory = false", "write each setting"),
        ("# ours\rhistory = true\r", "save the file with Unix"),
        ("reserved = [\n'0'\n'1'\n]", "put a comma"),
        ("settings", "write it as KEY = VALUE"),
    ] {
        let faults = File::parse(typed).on_host("").faults;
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
        let found = File::parse(text).misread_lines();
        assert_eq!(found.len(), usize::from(is_misread), "{text}");
        Settings::parse(text).unwrap();
    }
}

#[test]
fn a_line_that_may_be_meant_otherwise_is_doubted() {
    let text = "reserved = 2\nreserved_memory = '4.096mb'\ndefault_memory = '1gb'\n\
                [node.n01-16]\n[node.n01-17]\n";
    assert_eq!(lines(&File::parse(text).doubtful_lines()), [1, 2, 4]);
}
