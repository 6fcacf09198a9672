//! Reads what releases up to 1.1.0 have stored, for the jobs that run on through an upgrade.

use std::{fs, path::PathBuf};

use cpusetctl_linux::sets::{Gpus, Slots};
use cpusetctl_place::Layout;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Description, Facts, Failures, Fault, Placement, Record, Run, State, Store, read_link};
use crate::{
    cgroup::{Controller, MemoryLimit},
    sys::{files, process::Identity},
};

/// Version 1 had all fields at one level, and gained most of them over several releases.
#[derive(Default, Deserialize)]
#[serde(default)]
struct FlatRecord {
    version: u32,
    user: String,
    uid: Option<u32>,
    host: String,
    slots: Slots,
    exclusive: bool,
    layout: Layout,
    cgroup: Option<PathBuf>,
    published: bool,
    made_by_mom: bool,
    stuck: bool,
    created: u64,
    leader: Option<Identity>,
    #[serde(rename = "openpbs_run")]
    run_count: Option<u32>,
    suspended: bool,
    mom: Option<PathBuf>,
    mom_had_it: bool,
    oom_kills_before: Option<u64>,
    first_created: Option<u64>,
    ending: bool,
    controllers: Vec<Controller>,
    memory_limit: Option<MemoryLimit>,
    description: Description,
    started: Option<u64>,
    is_late: bool,
    memory_sampled: Option<u64>,
    gpus: Option<Gpus>,
    hides_gpus: bool,
    has_summary: Option<bool>,
    holds_no_cpus: bool,
    cache_reclaimer: Option<Identity>,
    extra_held_seconds: Option<f64>,
}

pub(super) fn record_of_version_1(text: &str) -> Option<Record> {
    let old: FlatRecord = serde_json::from_str(text).ok()?;
    if old.version != 1 || old.host.is_empty() {
        return None;
    }
    let cache_reclaimer = old.cache_reclaimer;
    let state = if old.stuck {
        State::Stuck { cache_reclaimer }
    } else if old.ending {
        State::Ending {
            was_suspended: old.suspended,
            cache_reclaimer,
        }
    } else if old.suspended {
        State::Suspended
    } else {
        State::Active
    };
    let run = Run {
        forecast: None,
        user: old.user,
        uid: old.uid,
        host: old.host,
        began: old.first_created.unwrap_or(old.created),
        started: old.started,
        was_already_running: old.is_late,
        leader: old.leader,
        mom: old.mom,
        made_by_mom: old.made_by_mom,
        controllers: old.controllers,
        max_processes: None,
        oom_kills_before: old.oom_kills_before,
        has_summary: old.has_summary,
        description: old.description,
    };
    let placement = Placement {
        since: old.created,
        slots: old.slots,
        run_count: old.run_count,
        exclusive: old.exclusive,
        holds_no_cpus: old.holds_no_cpus,
        mom_had_it: old.mom_had_it,
        layout: old.layout,
        published: old.published,
        cgroup: old.cgroup,
        memory_limit: old.memory_limit,
        gpus: old.gpus,
        gpu_details: Default::default(),
        hides_gpus: old.hides_gpus,
        extra_held_seconds: old.extra_held_seconds,
    };
    Some(Record {
        state,
        memory_sampled: old.memory_sampled,
        ..Record::of(run, placement)
    })
}

/// Those releases kept each of the node's facts in its own file. These files are read until
/// `node.json` is first written.
pub(super) fn facts(store: &Store) -> Facts {
    let link = |name: &str| read_link(&store.path(name));
    let missing_since = |id: String| Some((link(&format!("missing/{id}"))?.parse().ok()?, id));
    let missing = files::names(&store.path("missing")).unwrap_or_default();
    let ending = |word: &str| {
        let (time, id) = word.split_once('=')?;
        Some((time.parse().ok()?, id.to_owned()))
    };
    Facts {
        slot_map: json(store, "slots.json"),
        parent: json(store, "parent.json"),
        joint_limit_is_ours: json(store, "joint-limit.json").unwrap_or(false),
        oom_kills: link("oom-kills")
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
        missing: missing
            .into_iter()
            .filter_map(missing_since)
            .map(|(time, id)| (id, time))
            .collect(),
        endings: link("endings")
            .unwrap_or_default()
            .split(' ')
            .filter_map(ending)
            .collect(),
        awaiting_restart: json(store, "awaiting-restart.json").unwrap_or_default(),
    }
}

/// Removes the old files, once their content is in `node.json`.
pub(super) fn remove_files_of_facts(store: &Store) {
    for name in [
        "slots.json",
        "parent.json",
        "joint-limit.json",
        "oom-kills",
        "endings",
        "awaiting-restart.json",
    ] {
        let _ = fs::remove_file(store.path(name));
    }
    let _ = fs::remove_dir_all(store.path("missing"));
}

fn json<T: DeserializeOwned>(store: &Store, name: &str) -> Option<T> {
    serde_json::from_str(&files::read(&store.path(name)).ok()??).ok()
}

/// Those releases stored the failures as `COUNT TIME IS_UNDERSTOOD`, which is `text`. The fault was
/// a few words in a second link.
pub(super) fn failures(store: &Store, text: &str) -> Failures {
    let mut numbers = text.split(' ').map(|field| field.parse().unwrap_or(0));
    let mut next = || numbers.next().unwrap_or(0);
    let fault = |note: String| match note.split_once(' ').unwrap_or((&note, "")) {
        (kind @ ("slots" | "exclusive"), slots) => Fault::Placement {
            slots: slots.parse().unwrap_or_default(),
            exclusive: kind == "exclusive",
        },
        ("name", name) => Fault::Name(name.to_owned()),
        ("permission", _) => Fault::Permission,
        ("clients", id) => Fault::Clients(id.to_owned()),
        ("mom", home) => Fault::SecondMom(home.into()),
        _ => Fault::Kernel,
    };
    Failures {
        count: next() as u32,
        last: next(),
        was_reproduced: next() == 1,
        fault: read_link(&store.path("fault")).map(fault),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const OF_0_2_0: &str = include_str!("../../../tests/formats/record-1.json");
    /// Every field that version 1 came to have, each with a value that is not its default.
    const OF_1_1_0: &str = include_str!("../../../tests/formats/record-1-full.json");

    #[test]
    fn a_record_of_version_1_opens_whole() {
        for text in [OF_0_2_0, OF_1_1_0] {
            let stored: Value = text.parse().unwrap();
            let new = serde_json::to_value(Record::parse(text).unwrap()).unwrap();
            for (field, value) in stored.as_object().unwrap() {
                let name = match field.as_str() {
                    "version" | "stuck" | "ending" | "suspended" | "cache_reclaimer" => continue,
                    "first_created" if value.is_null() => continue,
                    "first_created" => "began",
                    "created" => "since",
                    "is_late" => "was_already_running",
                    "openpbs_run" => "run_count",
                    same => same,
                };
                let parts = [&new["run"], &new["placement"], &new];
                assert_eq!(
                    parts.iter().find_map(|part| part.get(name)),
                    Some(value),
                    "{field}"
                );
            }
        }
    }

    #[test]
    fn its_flags_become_one_state() {
        let cache_reclaimer = Some(Identity { pid: 9, started: 8 });
        let ending = |was_suspended| State::Ending {
            was_suspended,
            cache_reclaimer,
        };
        for (flags, expected) in [
            (&[][..], State::Active),
            (&["suspended"], State::Suspended),
            (&["ending"], ending(false)),
            (&["suspended", "ending"], ending(true)),
            (
                &["suspended", "ending", "stuck"],
                State::Stuck { cache_reclaimer },
            ),
        ] {
            let mut stored: Value = OF_1_1_0.parse().unwrap();
            flags.iter().for_each(|&flag| stored[flag] = true.into());
            assert_eq!(Record::parse(&stored.to_string()).unwrap().state, expected);
        }
    }

    #[test]
    fn the_nodes_small_files_and_its_last_fault_open_whole() {
        let directory = temp_dir::TempDir::new().unwrap();
        let store = Store::at(directory.path().to_str().unwrap());
        for (name, target) in [
            ("oom-kills", "3"),
            ("endings", "9=2.s 8=1.s"),
            ("missing/4.s", "7"),
            ("failures", "2 55 1"),
            ("fault", "exclusive 4-5"),
        ] {
            store.write_link(&store.path(name), target).unwrap();
        }
        fs::write(store.path("joint-limit.json"), "true").unwrap();
        fs::write(
            store.path("awaiting-restart.json"),
            r#"[{"pid":9,"started":8}]"#,
        )
        .unwrap();
        let parent = r#"{"inode":5,"withheld":"0","plugged":{"1":6},"mems_above":"0"}"#;
        fs::write(store.path("parent.json"), parent).unwrap();

        let facts = Facts {
            slot_map: None,
            parent: Some(serde_json::from_str(parent).unwrap()),
            joint_limit_is_ours: true,
            oom_kills: 3,
            missing: [("4.s".to_owned(), 7)].into(),
            endings: vec![(9, "2.s".to_owned()), (8, "1.s".to_owned())],
            awaiting_restart: vec![Identity { pid: 9, started: 8 }],
        };
        assert_eq!(store.facts(), facts);
        let slots = "4-5".parse().unwrap();
        let failures = Failures {
            count: 2,
            last: 55,
            fault: Some(Fault::Placement {
                slots,
                exclusive: true,
            }),
            was_reproduced: true,
        };
        assert_eq!(store.failures(), failures);
    }

    #[test]
    fn a_torn_record_of_version_1_counts_as_missing() {
        assert_eq!(Record::parse(&OF_0_2_0[..OF_0_2_0.len() / 2]), None);
        assert_eq!(Record::parse(r#"{"version":1}"#), None);
    }
}
