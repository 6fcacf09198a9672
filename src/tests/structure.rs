//! The rules of `docs/architecture.md`, checked against the source.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// From the top down. A module may import those of later rows, and none of its own row.
const LAYERS: &[&[&str]] = &[
    &["main", "tests"],
    &["cli"],
    &["torque", "openpbs"],
    &["doctor"],
    &["setup"],
    &["lifecycle"],
    &["store"],
    &["settings"],
    &["audit", "history"],
    &["saved"],
    &["pbs"],
    &["placement"],
    &["cgroup"],
    &["machine"],
    &["sys"],
    &["task_notes"],
    &["text", "sets", "ticket"],
    &["problem"],
];

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each file under `directory`, by its path in `src`, and without its comments.
fn sources(directory: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(sources(&path));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let code: Vec<_> = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        found.push((
            path.strip_prefix(source_root()).unwrap().to_owned(),
            code.join("\n"),
        ));
    }
    found
}

/// The first name of each path that starts at the crate's root, in a `use` or anywhere else.
fn imports(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for rest in code.split(concat!("crate", "::")).skip(1) {
        let (mut depth, mut starts) = (0, Vec::new());
        for (index, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => starts.push(index + 1),
                _ => {}
            }
        }
        starts.extend(starts.is_empty().then_some(0));
        let is_no_name = |character: char| !character.is_alphanumeric() && character != '_';
        names.extend(
            starts
                .into_iter()
                .filter_map(|start| rest[start..].trim_start().split(is_no_name).next()),
        );
    }
    names.retain(|name| !name.is_empty());
    names
}

fn layer(module: &str) -> usize {
    LAYERS
        .iter()
        .position(|row| row.contains(&module))
        .unwrap_or_else(|| panic!("{module} has no layer"))
}

#[test]
fn imports_are_found_in_each_of_their_forms() {
    let code = "use @::{a::{x, y}, b,\n c::z,\n};\nuse @::d::{e, f}; fn g() { @::h::i(1, j) }";
    assert_eq!(
        imports(&code.replace('@', "crate")),
        ["a", "b", "c", "d", "h"]
    );
}

#[test]
fn a_folder_imports_only_from_those_below_it() {
    for (path, code) in sources(&source_root()) {
        let module = path
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        for imported in imports(&code).into_iter().filter(|&name| name != module) {
            assert!(
                layer(imported) > layer(module),
                "{} imports {imported}",
                path.display()
            );
        }
        // These would reach another folder without naming the crate.
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let before_tests = code.split("mod tests {").next().unwrap();
        assert!(
            !before_tests.contains(&concat!("super", "::").repeat(depth)),
            "{} climbs to the root",
            path.display()
        );
    }
}

#[test]
fn the_life_cycle_never_asks_which_mom_it_has() {
    for (path, code) in sources(&source_root().join("lifecycle")) {
        for word in ["flavor", "openpbs", "torque::"] {
            assert!(
                !code.to_lowercase().contains(word),
                "{} has {word}",
                path.display()
            );
        }
    }
}

#[test]
fn only_the_gate_takes_the_lock() {
    let mut takers = sources(&source_root());
    takers.retain(|(_, code)| code.contains(concat!("Lock", "::take")));
    assert!(
        takers
            .iter()
            .map(|(path, _)| path)
            .eq([Path::new("lifecycle/gate.rs")])
    );
}
