//! Finds the faults that a file has on other hosts, so that the admin learns of them before the file
//! is copied there. There is no list of the hosts, so their names are made up from the patterns.

use super::Pattern;
use crate::{BadLine, File, MAX_FAULTS, file::Scope, resolve::merge};

/// Returns the faults and the doubts.
///
/// The faults are those on `this_host` and on any host that a section names: `n*` and `n1` clash on
/// `n1`. A doubt is a clash on a host that need not exist: `gpu*` and `*-big` clash only if there is a
/// host such as `gpu-big`.
pub fn faults_anywhere(file: &File, this_host: &str) -> (Vec<BadLine>, Vec<BadLine>) {
    let (mut faults, mut doubts) = (file.faults.clone(), Vec::new());
    file.settings_with_queues(this_host, &mut faults);
    let mut earlier_sections = Vec::new();
    for section in &file.sections {
        let Scope::Nodes(pattern) = &section.scope else {
            continue;
        };
        if faults.len() + doubts.len() > MAX_FAULTS {
            break;
        }
        let pattern = Pattern::of_section(pattern);
        let example = pattern.shortest_name();
        file.settings_of_host(&example, &mut faults);
        for (earlier, earlier_pattern, earlier_length) in &earlier_sections {
            let Some(host) = pattern.shared_name(earlier_pattern) else {
                continue;
            };
            // A longer name had to be pieced together from both patterns.
            let is_named_by_one = host.len() == example.len().max(*earlier_length);
            let findings = match is_named_by_one {
                true => &mut faults,
                false => &mut doubts,
            };
            merge([*earlier, section], &host, findings);
        }
        earlier_sections.push((section, pattern, example.len()));
    }
    (file.bad_lines(faults), file.bad_lines(doubts))
}
