use cpusetctl_place::Mode;
use cpusetctl_settings::{File, HostPattern, NodeResources, review};
use serde_json::json;

use super::*;

fn settings(config: Value) -> (Settings, String) {
    let file = translate("hook", &config, &[]).join("\n");
    (Settings::parse(&file).unwrap(), file)
}

#[test]
fn each_key_becomes_a_setting_or_is_named() {
    let (found, file) = settings(json!({
        "cgroup_prefix": "pbs_jobs", "use_hyperthreads": true, "exclude_hosts": ["n9"], "kill_timeout": 0.5, "new": 1,
        "cgroup": {
            "cpuset": {"enabled": true, "mem_fences": false, "exclude_cpus": [0, "8-9"], "mem_hardwall": false},
            "memory": {"enabled": true, "default": "256MB", "reserve_amount": "1GB", "reserve_percent": 5},
            "devices": {"enabled": "host in: g*", "allow": ["c *:* rwm"]},
            "hugetlb": {"enabled": true, "default": "0B"},
            "memsw": {"enabled": false, "reserve_amount": "64MB"},
        },
    }));
    let expected = "cgroup_parent = 'pbs_jobs.service/jobid'\nnode_resources = 'host'\nallow_swap = true\nslots = 'logical'\nmems = 'all'\nreserved = '0,8-9'\nkill_timeout = 0.5\n\
        limit_memory = true\ndefault_memory = '256mb'\nreserved_memory = '1gb'\naccounting = true";
    assert_eq!(found, Settings::parse(expected).unwrap());
    for key in [
        "new",
        "memory.reserve_percent",
        "devices.allow",
        "hugetlb.enabled",
    ] {
        assert!(
            file.contains(&format!("# no counterpart: {key} = ")),
            "{key}: {file}"
        );
    }
    assert!(file.contains("cpuset.mem_hardwall"));
}

#[test]
fn a_key_that_is_left_out_has_the_hooks_own_default_and_a_bad_value_is_named() {
    let (found, file) = settings(json!({
        "cgroup_prefix": 7,
        "cgroup": {"cpuset": {"enabled": true}, "memory": {"enabled": true, "soft_limit": true, "reserve_amount": "much"}},
    }));
    assert_eq!(
        found,
        Settings::parse("slots = 'core'\nthreads_per_core = 1\nnode_resources = 'host'\nmems = 'local'\naccounting = true").unwrap()
    );
    assert_eq!(file.matches("# no counterpart").count(), 3, "{file}");
}

/// Returns the hosts for which the printed file gives settings that pass `test`.
fn hosts_where(config: &Value, hosts: &str, test: fn(&Settings) -> bool) -> String {
    let typed = [
        ("g1", "gpu"),
        ("g2.example.org", "gpu"),
        ("old1", "no_cgroups"),
    ];
    let typed = typed.map(|(host, vntype)| (host.to_owned(), vntype.to_owned()));
    let text = translate("hook", config, &typed).join("\n");
    let file = File::parse(&text);
    let (faults, doubts) = review::faults_anywhere(&file, "head");
    assert!(faults.is_empty() && doubts.is_empty(), "{text}");
    assert!(review::misread_lines(&file).is_empty(), "{text}");
    let passes = |host: &&str| test(&file.on_host(host).valid().unwrap());
    Vec::from_iter(hosts.split(' ').filter(passes)).join(" ")
}

fn confines(settings: &Settings) -> bool {
    settings.mode != Mode::Observe
}

#[test]
fn a_host_is_confined_only_where_the_hook_gave_it_cpusets() {
    let hosts = "n1 n9 n90 n1-big g1 head";
    for (top, cpuset, confined) in [
        (
            json!({"run_only_on_hosts": ["n1", "g?"]}),
            json!({}),
            "n1 g1",
        ),
        (
            json!({"exclude_hosts": ["n9*", "head.example.org"]}),
            json!({}),
            "n1 n1-big g1",
        ),
        (
            json!({"run_only_on_hosts": ["n*"], "exclude_hosts": ["n9", "*-big"]}),
            json!({}),
            "n1 n90",
        ),
        (
            json!({"exclude_hosts": ["n*"], "include_hosts": ["n9"]}),
            json!({}),
            "n9 g1 head",
        ),
        (
            json!({"enabled": "host not in: n1, head"}),
            json!({"exclude_hosts": ["g*"]}),
            "n9 n90 n1-big",
        ),
        (
            json!({}),
            json!({"enabled": false, "include_hosts": ["*1"]}),
            "n1 g1",
        ),
        (
            json!({"exclude_hosts": ["n[01-90]"]}),
            json!({}),
            "n90 n1-big g1 head",
        ),
        (json!({"run_only_on_hosts": ["n1,n9"]}), json!({}), ""),
        (json!({"enabled": false}), json!({}), ""),
    ] {
        let mut config = top;
        config["cgroup"] = json!({ "cpuset": cpuset });
        let enabled = &mut config["cgroup"]["cpuset"]["enabled"];
        *enabled = json!(enabled.as_bool().unwrap_or(true));
        assert_eq!(hosts_where(&config, hosts, confines), confined, "{config}");
    }
}

#[test]
fn each_controller_and_switch_goes_by_its_own_hosts() {
    let config = json!({
        "use_hyperthreads": "host in: smt*",
        "cgroup": {
            "cpuset": {"enabled": true},
            "memory": {"enabled": true, "exclude_hosts": ["fat1"], "reserve_amount": "1500KB"},
            "devices": {"enabled": "host in: g*, fat*"},
        },
    });
    let with = |test| hosts_where(&config, "n1 g1 fat1 smt1", test);
    assert_eq!(with(|its| its.limit_memory), "n1 g1 smt1");
    assert_eq!(
        with(|its| its.reserved_memory == 1500 << 10),
        "n1 g1 fat1 smt1"
    );
    let unlimited = json!({"cgroup": {"memory": {"enabled": false, "reserve_amount": "64MB"}}});
    assert_eq!(settings(unlimited).0.reserved_memory, 64 << 20);
    assert_eq!(with(|its| its.cuda_uuids), "g1 fat1");
    assert_eq!(with(|its| its.hide_gpus), "g1 fat1");
    assert_eq!(
        with(|its| its.slots == cpusetctl_linux::machine::SlotKind::Logical),
        "smt1"
    );
}

#[test]
fn a_host_that_the_hook_leaves_out_reserves_nothing() {
    let config = json!({
        "exclude_hosts": ["n2"],
        "cgroup": {"cpuset": {"enabled": true, "exclude_cpus": [0]}, "memory": {"enabled": true, "reserve_amount": "1GB"}},
    });
    assert_eq!(
        hosts_where(&config, "n1 n2", |its| its.reserves_cpus()),
        "n1"
    );
    assert_eq!(
        hosts_where(&config, "n1 n2", |its| its.reserved_memory > 0),
        "n1"
    );
}

#[test]
fn lists_of_vntypes_become_sections_for_the_hosts_that_have_them() {
    let config = json!({
        "exclude_vntypes": ["no_cgroups"], "vnode_per_numa_node": "vntype in: gpu", "exclude_hosts": ["g2"],
        "cgroup": {"cpuset": {"enabled": true}, "devices": {"enabled": "vntype not in: __*"}},
    });
    let with = |test| hosts_where(&config, "n1 g1 g2 old1", test);
    assert_eq!(with(confines), "n1 g1");
    assert_eq!(with(|its| its.hide_gpus), "g1 g2 old1");
    assert_eq!(with(|its| its.node_resources == NodeResources::Host), "n1");
    assert_eq!(with(|its| its.node_resources == NodeResources::Numa), "g1");
}

#[test]
fn a_job_without_vmem_may_swap_unless_the_hook_gave_it_none() {
    for (memory, memsw, expected) in [
        (json!({}), json!({"enabled": false}), true),
        (json!({"swappiness": 0}), json!({}), false),
        (json!({}), json!({"enabled": true, "default": "0B"}), false),
        (
            json!({}),
            json!({"enabled": true, "default": "400B"}),
            false,
        ),
        (json!({}), json!({"enabled": true, "default": "1GB"}), true),
        (
            json!({}),
            json!({"enabled": true, "enforce_default": false}),
            true,
        ),
    ] {
        let mut config = json!({"cgroup": {"memory": memory, "memsw": memsw}});
        config["cgroup"]["memory"]["enabled"] = json!(true);
        assert_eq!(settings(config.clone()).0.allow_swap, expected, "{config}");
    }
}

#[test]
fn jobs_stay_under_the_prefix_as_systemd_spells_it() {
    let (found, _) = settings(json!({"cgroup_prefix": "../my-jobs", "cgroup": {}}));
    assert_eq!(
        found.cgroup_parent.to_str(),
        Some(r"\x2e.-my\x2djobs.service/jobid")
    );
}

#[test]
fn any_mix_of_lists_gives_each_host_what_the_hook_gave_it() {
    let mut random = fastrand::Rng::with_seed(1);
    let names = Vec::from_iter((2..64u32).map(|number| format!("{number:b}")[1..].to_owned()));
    for _ in 0..60 {
        let mut config = json!({"cgroup": {"cpuset": {"enabled": true}}});
        for list in HOST_LISTS {
            let forms = ["0", "01", "1*", "*0", "0?1", "1*0", "10*", "[01]1*"];
            let count = random.usize(..3);
            config[list] = json!(random.choose_multiple(forms, count));
        }
        let has = |list: &str, name: &str| {
            let items = stock_hosts::items(&config[list]);
            items
                .iter()
                .any(|item| item.parse::<HostPattern>().unwrap().fits(name))
        };
        let expected = names.iter().map(String::as_str).filter(|name| {
            (!has("exclude_hosts", name) || has("include_hosts", name))
                && (config["run_only_on_hosts"] == json!([]) || has("run_only_on_hosts", name))
        });
        assert_eq!(
            hosts_where(&config, &names.join(" "), confines),
            Vec::from_iter(expected).join(" "),
            "{config}"
        );
    }
}

#[test]
fn a_long_list_becomes_patterns() {
    let names = Vec::from_iter((1..=300).map(|number| format!("n{number:03}")));
    let config = json!({"run_only_on_hosts": names, "cgroup": {"cpuset": {"enabled": true}}});
    assert_eq!(
        hosts_where(&config, "n000 n001 n150 n300 n301", confines),
        "n001 n150 n300"
    );
    assert_eq!(settings(config).1.matches("[node.").count(), 4);
}

#[test]
fn what_the_file_can_not_say_is_named_and_no_value_is_cut() {
    let devices = Vec::from_iter((0..20).map(|minor| format!("c 195:{minor} rwm")));
    let (_, file) = settings(json!({
        "exclude_vntypes": ["no_cgroups"], "run_only_on_hosts": ["n*"], "exclude_hosts": ["*x*", "a,b"],
        "cgroup": {
            "cpuset": {"enabled": true, "exclude_hosts": ["n1"]},
            "memory": {"enabled": true, "default": "1.5GB"},
            "devices": {"enabled": "vntype in: gpu", "allow": devices},
        },
    }));
    for words in [
        "some of the hosts n* need a section with mode = \"exact\"",
        "\"a,b\" in exclude_hosts fits no host",
        "no counterpart: memory on hosts without cpuset",
        "no counterpart: memory.default = \"1.5GB\"",
        "\"c 195:19 rwm\"]",
    ] {
        assert!(file.contains(words), "no {words} in {file}");
    }
}

#[test]
fn two_hooks_give_one_valid_file() {
    let hook = |name: &str| {
        (
            name.to_owned(),
            json!({"cgroup": {"cpuset": {"enabled": true}}}),
        )
    };
    let file = translate_all(&[hook("one"), hook("other")], &[]).join("\n");
    assert!(Settings::parse(&file).is_ok() && file.contains("config of other"));
}
