//! Short digests by which `doctor --cluster` compares the settings of nodes. Nodes of different
//! releases are compared too, so what goes into a digest must not change.
//!
//! No digest covers `node_name`, since that is each node's own.

use toml::de::DeValue;

use super::{File, Settings};

const OWN_KEY: &str = "node_name";

/// The digest of a whole file, with the sections for other nodes. Comments, blanks and the order of
/// lines and sections make no difference.
pub fn of_file(text: &str) -> String {
    let file = File::parse(text);
    let lines = file.sections.iter().flat_map(|section| {
        let entries = section.entries.iter().filter(|it| it.key != OWN_KEY);
        entries.map(|it| format!("{}{}={}", section.header, it.key, spell(&it.value)))
    });
    digest(lines.collect())
}

/// The digest of the settings that are in force on a node, with those of its queues. A key that has
/// its default is left out, so a release that adds a key gives the same digest.
pub fn in_force(settings: &Settings) -> String {
    let mut lines = changes("", settings, &Settings::default());
    for (name, of_queue) in &settings.queues {
        lines.extend(changes(&name.to_lowercase(), of_queue, settings));
    }
    digest(lines)
}

fn changes(queue: &str, settings: &Settings, base: &Settings) -> Vec<String> {
    // Under OpenPBS, stating the default for `slots` has an effect.
    let is_stated = |key| key == "slots" && settings.states_slots != base.states_slots;
    (settings.values().into_iter().zip(base.values()))
        .filter(|(own, usual)| own.0 != OWN_KEY && (own != usual || is_stated(own.0)))
        .map(|((key, value), _)| format!("[{queue}]{key}={value}"))
        .collect()
}

fn spell(value: &DeValue) -> String {
    match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(switch) => switch.to_string(),
        DeValue::Array(items) => {
            Vec::from_iter(items.iter().map(|it| spell(it.get_ref()))).join(",")
        }
        // No key takes any other kind of value.
        DeValue::Datetime(_) | DeValue::Table(_) => String::new(),
    }
}

/// The 32-bit FNV-1a hash of the sorted lines.
fn digest(mut lines: Vec<String>) -> String {
    lines.sort_unstable();
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{:08x}", lines.join("\n").bytes().fold(0x811c_9dc5, step))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SITE: &str = "mode = \"align\"\nhistory = false\n[node.\"gpu*\"]\nhide_gpus = true\n";

    fn on(host: &str, text: &str) -> String {
        in_force(&File::parse(text).on_host(host).valid().unwrap())
    }

    #[test]
    fn a_files_digest_follows_its_values_and_not_its_looks() {
        let retyped = "# ours\r\nhistory=false\r\nnode_name='n1'\r\nMODE = 'align'\r\n\r\n\
            [node.'gpu*'] # two racks\r\nhide_gpus = true\r\n";
        assert_eq!(of_file(retyped), of_file(SITE));
        for (old, new) in [("true", "false"), ("gpu*", "gpu?"), ("align", "exact")] {
            assert_ne!(of_file(&SITE.replace(old, new)), of_file(SITE), "{new}");
        }
    }

    #[test]
    fn the_digest_in_force_follows_what_applies_to_the_node() {
        assert_ne!(on("gpu1", SITE), on("n1", SITE));
        let same = "history = false\nmode = \"align\"\nmems = \"all\"\nnode_name = \"x\"";
        assert_eq!(on("n1", SITE), on("n2", same));
        for other in ["[queue.a]\nlimit_memory = true", "slots = \"os\""] {
            assert_ne!(on("n1", other), on("n1", ""), "{other}");
        }
    }

    #[test]
    fn digests_stay_the_same_from_release_to_release() {
        assert_eq!([of_file(""), on("n1", "")], ["811c9dc5", "811c9dc5"]);
        assert_eq!([of_file(SITE), on("gpu1", SITE)], ["fda72e47", "fc735b8b"]);
    }
}
