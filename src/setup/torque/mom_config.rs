//! Adds our lines to the text of Torque's `mom_priv/config`, and takes them out again. Pure.

use cpusetctl_moms::mom_config::{directive, directives, split, switch};

/// pbs_mom reads a longer line as two.
pub const MAX_LINE: usize = 117;

const HEADER: &str =
    "# The lines from here on that name cpusetctl are removed by: cpusetctl setup --undo";
/// Stands above our resource `cpusets`, which is the only line of ours at the top of the file.
const TOP_HEADER: &str =
    "# The next line is removed by cpusetctl setup --undo. Keep your own resources below it.";
/// Notes at the end of `HEADER`, which `unwire` needs to restore the file to the byte.
const WAS_ABSENT: &str = " (new file)";
const WAS_UNENDED: &str = " (newline added)";
/// Put in front of a site's line that one of our lines replaces.
const DISABLED: &str = "#cpusetctl# ";

/// The switches that keep the mom from setting memory limits of its own.
const IGNORE_MEMORY: [&str; 2] = ["$ignmem", "$ignvmem"];
/// Ends each line of ours whose value doesn't name cpusetctl.
const MARK: &str = "# cpusetctl";

/// Returns the lines that `config` needs so that the mom leaves memory limits to us. Without them
/// the mom's limits on each process act first: `malloc` fails, and the job's owner isn't told why.
pub fn lines_to_ignore_memory(config: &str) -> Vec<String> {
    let missing = IGNORE_MEMORY
        .iter()
        .filter(|name| switch(config, name) != Some(true));
    missing.map(|name| format!("{name} true {MARK}")).collect()
}

/// Whether `setup` has put any of those lines into `config`.
pub fn has_our_lines_to_ignore_memory(config: &str) -> bool {
    let mut lines = config.lines();
    lines.any(|line| IGNORE_MEMORY.contains(&split(line).0) && line.contains(MARK))
}

/// Whether `config` has that line, and no later line overrules it.
pub fn is_in_force(config: &str, line: &str) -> bool {
    let (name, value) = split(line);
    directive(config, name) == Some(value)
}

/// Returns our `$node_check_interval` line. It keeps what the site has asked for, and adds a health
/// check at each job's start. Only with that check does the mom refuse a job while the node is
/// broken. The server doesn't learn of the fault until the mom's next status report.
///
/// We need no check at a job's end, since it wouldn't bring that report forward.
pub fn check_interval(config: &str) -> String {
    let digits = directive(config, "$node_check_interval")
        .unwrap_or("")
        .split(|character: char| !character.is_ascii_digit())
        .next();
    let reports = digits
        .and_then(|digits| digits.parse().ok())
        .unwrap_or(1u32)
        .max(1);
    // The mom heeds `jobend` in any such line, not only in the last.
    let wants_end = directives(config, "$node_check_interval").any(|line| line.contains("jobend"));
    let at_end = if wants_end { ",jobend" } else { "" };
    format!("$node_check_interval {reports},jobstart{at_end} {MARK}")
}

/// Returns the config `site` with the lines `ours` at its end. The site's own lines for the same
/// directives are turned into comments.
///
/// Our resource `cpusets` goes to the top instead. The mom lists the resources in `gres` from the
/// last to the first, and cuts that list short. So a long report never pushes the site's own out.
pub fn wire(site: Option<&str>, ours: &[String]) -> String {
    let (at_top, at_end): (Vec<_>, Vec<_>) =
        (ours.iter().map(String::as_str)).partition(|line| split(line).0 == "cpusets");
    let mut config = at_top
        .first()
        .map_or(String::new(), |line| format!("{TOP_HEADER}\n{line}\n"));
    for line in site.unwrap_or("").split_inclusive('\n') {
        let replaced = ours
            .iter()
            .any(|our| split(our).0.eq_ignore_ascii_case(split(line).0));
        // A line that would be too long as a comment stays as it is. Our line comes later, and
        // overrules it.
        if replaced && line.len() + DISABLED.len() <= MAX_LINE {
            config.push_str(DISABLED);
        }
        config.push_str(line);
    }
    let (newline, note) = match site {
        None => ("", WAS_ABSENT),
        Some(text) if !text.is_empty() && !text.ends_with('\n') => ("\n", WAS_UNENDED),
        Some(_) => ("", ""),
    };
    format!("{config}{newline}{HEADER}{note}\n{}\n", at_end.join("\n"))
}

/// Undoes `wire`, and keeps any lines that the site has added since. Returns `None` if the site had
/// no config.
pub fn unwire(config: &str) -> Option<String> {
    let (mut site, mut note, mut added) = (String::new(), None, false);
    let mut follows_top_header = false;
    for line in config.split_inclusive('\n') {
        let is_ours = || {
            let (key, value) = split(line);
            let can_be_marked = key == "$node_check_interval" || IGNORE_MEMORY.contains(&key);
            value.contains("cpusetctl") || can_be_marked && line.contains(MARK)
        };
        let is_at_top = std::mem::replace(&mut follows_top_header, line.trim_end() == TOP_HEADER);
        if follows_top_header || is_at_top && is_ours() {
            continue;
        }
        if let Some(rest) = line.strip_prefix(HEADER) {
            note = Some(rest.trim_end());
        } else if note.is_none() || !is_ours() {
            added |= note.is_some();
            site.push_str(line.strip_prefix(DISABLED).unwrap_or(line));
        }
    }
    match note {
        Some(WAS_ABSENT) if site.is_empty() => None,
        Some(WAS_UNENDED) if !added => Some(site.strip_suffix('\n').unwrap_or(&site).to_owned()),
        _ => Some(site),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ours() -> Vec<String> {
        vec![
            "$job_starter /lib/cpusetctl-starter".into(),
            "cpusets !/bin/cpusetctl report".into(),
        ]
    }

    #[test]
    fn undoing_restores_any_file_to_the_byte() {
        for site in [
            None,
            Some(""),
            Some("$logevent 255"),
            Some("# ours\r\n  $JOB_STARTER\t/site # why\r\n\r\n"),
        ] {
            assert_eq!(unwire(&wire(site, &ours())).as_deref(), site);
        }
    }

    #[test]
    fn our_starter_replaces_the_sites_and_our_resource_comes_before_the_sites() {
        let config = wire(Some("$Job_Starter /site\n"), &ours());
        assert!(
            config.contains("\ncpusets !/bin/cpusetctl report\n#cpusetctl# $Job_Starter /site\n")
        );
        assert_eq!(
            directive(&config, "$job_starter"),
            Some("/lib/cpusetctl-starter")
        );
    }

    #[test]
    fn health_is_checked_at_a_jobs_end_only_if_the_site_asks_for_that() {
        for (sites, ours) in [
            ("", "1,jobstart"),
            ("$node_check_interval 0,jobstart", "1,jobstart"),
            ("$node_check_interval 5,jobend", "5,jobstart,jobend"),
        ] {
            let line = check_interval(sites);
            assert_eq!(directive(&line, "$node_check_interval"), Some(ours));
        }
    }

    #[test]
    fn a_config_with_all_our_lines_at_its_end_is_undone_too() {
        let wired = format!("$a 1\n{HEADER}\n{}\n", ours().join("\n"));
        assert_eq!(unwire(&wired).as_deref(), Some("$a 1\n"));
    }

    #[test]
    fn the_moms_memory_limits_are_switched_off_and_on_again() {
        for (site, added) in [("", 2), ("$ignmem false\n", 2), ("$IgnMem yes\n", 1)] {
            let lines = lines_to_ignore_memory(site);
            let config = wire(Some(site), &lines);
            assert_eq!(lines.len(), added, "{site}");
            assert!(lines_to_ignore_memory(&config).is_empty(), "{config}");
            assert!(has_our_lines_to_ignore_memory(&config));
            assert_eq!(unwire(&config).as_deref(), Some(site));
        }
    }

    #[test]
    fn lines_added_after_setup_survive_undoing() {
        let edited = wire(Some("$a 1"), &ours()) + "$b 2\n";
        assert_eq!(unwire(&edited).unwrap(), "$a 1\n$b 2\n");
    }
}
