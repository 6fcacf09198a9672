//! `plan` on machines with gaps, nodes without memory and cores for the system, and on the files of
//! other hwloc versions.

mod common;

use common::{Ran, TWO_BY_EIGHT, corpus, run_with};
use temp_file::TempFile;

/// A group of CPUs, and its NUMA node's number and megabytes, if it has one.
type Group = (&'static [u32], Option<(u32, u64)>);

fn mask(numbers: impl IntoIterator<Item = u32>) -> String {
    format!(
        "0x{:08x}",
        numbers
            .into_iter()
            .map(|number| 1u32 << number)
            .sum::<u32>()
    )
}

fn open(kind: &str, groups: &[Group], more: &str) -> String {
    let cpus = mask(groups.iter().flat_map(|(cpus, _)| cpus.iter().copied()));
    let nodes = mask(groups.iter().filter_map(|(_, node)| Some(node.as_ref()?.0)));
    format!(
        r#"<object type="{kind}" cpuset="{cpus}" complete_cpuset="{cpus}" nodeset="{nodes}" complete_nodeset="{nodes}" {more}"#
    )
}

/// hwloc 2's XML. `distances` is an unnamed matrix, or empty.
fn machine(packages: &[&[Group]], allowed: u32, distances: &str) -> String {
    let all = packages.concat();
    let mut lines = vec![r#"<topology version="2.0">"#.to_owned()];
    lines.push(open(
        "Machine",
        &all,
        &format!(r#"allowed_cpuset="{allowed:#010x}" allowed_nodeset="0xffffffff">"#),
    ));
    for package in packages {
        lines.push(open("Package", package, ">"));
        for group @ (cpus, node) in *package {
            lines.push(open("L3Cache", &[*group], r#"depth="3" cache_type="0">"#));
            let memory = |(number, megabytes): (u32, u64)| {
                format!(
                    r#"os_index="{number}" local_memory="{}"/>"#,
                    megabytes << 20
                )
            };
            lines.extend(node.map(|node| open("NUMANode", &[*group], &memory(node))));
            lines.extend(cpus.chunks(1).map(|cpu| {
                open(
                    "PU",
                    &[(cpu, *node)],
                    &format!(r#"os_index="{}"/>"#, cpu[0]),
                )
            }));
            lines.push("</object>".into());
        }
        lines.push("</object>".into());
    }
    lines.push("</object>".into());
    if !distances.is_empty() {
        let indexes: String = (0..all.len()).map(|node| format!("{node} ")).collect();
        lines.push(format!(
            r#"<distances2 type="NUMANode" nbobjs="{}" kind="5" indexing="os"><indexes length="{}">{indexes}</indexes><u64values length="{}">{distances} </u64values></distances2>"#,
            all.len(), indexes.len(), distances.len() + 1,
        ));
    }
    lines.join("\n") + "\n</topology>\n"
}

fn file(xml: &str) -> TempFile {
    temp_file::with_contents(xml.as_bytes())
}

/// With the fence, which shows the memory nodes that are local to a job.
fn plan(settings: &str, topology: &str, arguments: &str) -> Ran {
    let arguments: Vec<_> = arguments.split(' ').collect();
    run_with(
        &format!("mems = 'local'\n{settings}"),
        &[&["plan", "--json", "--topology", topology], &arguments[..]].concat(),
        b"",
    )
}

fn layouts(xml: &str, arguments: &str) -> String {
    let ran = plan("", file(xml).path().to_str().unwrap(), arguments);
    ran.rows("jobs", &["cpus", "mems"]).join("; ")
}

#[test]
fn nodes_with_memory_are_used_first() {
    let groups = [
        (&[0, 1][..], Some((0, 0))),
        (&[2, 3], Some((1, 900))),
        (&[4, 5], Some((2, 900))),
    ];
    let xml = machine(&[&groups], !0, "");
    assert_eq!(
        layouts(&xml, "--mode align n/0-1 n/2-3 n/4-5"),
        "2-3 1; 4-5 2; 0-1 1"
    );
    assert_eq!(layouts(&xml, "--mode align n/0-3"), "2-5 1-2");
}

#[test]
fn cpus_without_a_node_get_the_memory_of_their_own_package() {
    let packages = [
        [(&[0, 1][..], Some((0, 900))), (&[2, 3], None)],
        [(&[4, 5], Some((2, 900))), (&[6, 7], None)],
    ];
    let xml = machine(&[&packages[0], &packages[1]], !0, "");
    assert_eq!(layouts(&xml, "n/6-7 n/2"), "6-7 2; 2 0");
    assert_eq!(layouts(&xml, "--mode align n/0-3 n/4-7"), "0-3 0; 4-7 2");
}

#[test]
fn distances_without_a_name_count_in_files_of_hwloc_2_and_3_however_they_were_saved() {
    let groups = [
        (&[0][..], Some((0, 900))),
        (&[1], Some((1, 900))),
        (&[2], Some((2, 900))),
    ];
    let xml = machine(&[&groups], !0, "10 22 16 22 10 22 16 22 10");
    let newer = xml
        .replace("\"2.0\"", "\"3.0\"")
        .replace("<distances2", "<info name=\"a\" value=\"b\"/>\n<distances2");
    let pasted = format!("\u{feff}$ lstopo --of xml\n\n{xml}").replace('\n', "\r\n");
    for xml in [xml, newer, pasted] {
        assert_eq!(layouts(&xml, "--mode align n/0-1"), "0,2 0,2", "{xml}");
    }
}

#[test]
fn openpbs_entries_are_counts() {
    let ran = plan("", TWO_BY_EIGHT, "n/0*4 n/1*6+m/0+n/2*2 n/0");
    assert_eq!(ran.rows("jobs", &["cpus"]), ["0-3", "8-15", "4"]);
    plan("", TWO_BY_EIGHT, "n/0*0").assert_refused(2, &["exec_vnode"]);
    plan("", "pack:1 core:4096 pu:1", "n/0").assert_refused(2, &["1024"]);
}

/// Does what the cure says, and returns the CPUs of a job that then takes every slot.
fn follow_the_cure(topology: &str, slots: &str, job: &str) -> Option<String> {
    let settings = format!("slots = \"{slots}\"");
    let refusal = plan(&settings, topology, job).stderr;
    let (changes, command) = refusal
        .split_once("mend it with: ")?
        .1
        .split_once("qmgr")
        .unwrap();
    let changes = changes
        .split_once("set ")
        .map_or("", |(_, changes)| changes);
    let mut lines: Vec<_> = changes
        .split(" and ")
        .filter(|part| part.contains(" = "))
        .collect();
    lines.extend((!changes.contains("slots")).then_some(settings.as_str()));
    let np: u32 = command.split(['=', '\'']).nth(2).unwrap().parse().unwrap();
    let cured = plan(&lines.join("\n"), topology, &format!("n/0-{}", np - 1));
    assert_eq!(
        cured.status, 0,
        "{topology} {slots}: {refusal}{}",
        cured.stderr
    );
    cured.rows("jobs", &["cpus"]).pop()
}

#[test]
fn every_cure_works_and_keeps_jobs_off_the_systems_cores() {
    let groups = [
        (&[0][..], Some((0, 700))),
        (&[1], Some((1, 700))),
        (&[12, 13], Some((4, 7000))),
        (&[14, 15], Some((5, 7000))),
    ];
    for allowed in [0xf000, 0xf003] {
        let xml = file(&machine(&[&groups], allowed, ""));
        for (slots, job) in [
            ("os", "n/0-3"),
            ("os", "n/99"),
            ("logical", "n/99"),
            ("core", "n/99"),
        ] {
            let cpus = follow_the_cure(xml.path().to_str().unwrap(), slots, job);
            assert_eq!(cpus.unwrap(), "12-15", "{allowed:x} {slots} {job}");
        }
    }
}

#[test]
#[ignore = "needs CPUSETCTL_CORPUS"]
fn every_cure_works_on_real_machines() {
    let paths = std::fs::read_dir(corpus("topologies"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let machines: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "xml"))
        .collect();
    assert!(!machines.is_empty());
    for (machine, slots) in machines
        .iter()
        .flat_map(|machine| ["os", "logical", "core"].map(|slots| (machine, slots)))
    {
        follow_the_cure(machine.to_str().unwrap(), slots, "n/0-3");
        assert!(follow_the_cure(machine.to_str().unwrap(), slots, "n/9999").is_some());
    }
}
