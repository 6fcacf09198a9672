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
    let rules = |content| Settings::parse(content).unwrap().memory();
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
    assert_eq!((short.default_memory, short.hide_gpus), (each(1), false));
    assert_eq!((short.mode, short.limit_memory), (Mode::Exact, true));
    assert_eq!((long.default_memory, long.hide_gpus), (each(2), true));
}

#[test]
fn the_node_is_ready_for_what_any_queue_needs() {
    let node = Settings::parse("[queue.gpu]\nhide_gpus = true\nlimit_memory = true").unwrap();
    assert!(!node.hide_gpus && !node.limit_memory && node.may_hide_gpus());
    let any = node.for_any_queue();
    assert!(any.hide_gpus && any.limit_memory);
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
        cpusetctl_linux::machine::from_description("pack:1 core:4 pu:2(indexes=0,4,1,5,2,6,3,7)")
            .unwrap();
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
        let machine = cpusetctl_linux::machine::from_description(topology).unwrap();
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
fn the_valid_lines_of_an_invalid_file_still_count() {
    let text = "mdoe = 'align'\nslots = core\ncgroup_parent = 'pbs'\n[node.n1]\nmems = 'x'\nhistory = false";
    let found = File::parse(text).on_host("n1");
    assert!(found.faults.iter().map(|fault| fault.line).eq([1, 2, 5]));
    let valid_lines = Settings::parse("cgroup_parent = 'pbs'\nhistory = false");
    assert_eq!(found.settings, valid_lines.unwrap());
}
