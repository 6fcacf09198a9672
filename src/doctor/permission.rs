//! Whether this node's root may read jobs and publish layouts.

use anyhow::Result;

use super::{Verdict, fine, skipped};
use crate::{
    node::Node,
    pbs::{ServerNode, same_host, server},
    text,
};

pub fn check(node: &Node, here: &ServerNode) -> Result<Verdict> {
    let attributes = match node.server().attributes() {
        Ok(attributes) => attributes,
        Err(error) => return skipped(text::cause(&error)),
    };
    let names = [here.name.clone(), nix::unistd::gethostname()?.to_string_lossy().into_owned()];
    let is_listed = |list: &str| names.iter().any(|name| admits_root(attributes.get(list), name));
    let is_server =
        names.iter().any(|name| same_host(attributes.get("Server").split(':').next().unwrap_or(""), name));
    if is_server || is_listed("operators") || is_listed("managers") {
        fine("root may read jobs and publish layouts")
    } else if node.settings.publishes() {
        Err(server::not_an_operator(&here.name))
    } else if attributes.get("query_other_jobs").eq_ignore_ascii_case("true") {
        fine("root may read jobs, and nothing is published")
    } else {
        super::advice(
            "root may not read jobs. Starts manage with pbsnodes, but reconcile can't tell that a job is over until the server forgets it",
            format!(
                "qmgr -c 'set server query_other_jobs = true', or {}",
                server::operator_command(&here.name)
            ),
        )
    }
}

/// An access list such as `root@n1,admin@*,root@*.example.org`.
fn admits_root(list: &str, host: &str) -> bool {
    list.split(',').filter_map(|entry| entry.trim().trim_start_matches('+').strip_prefix("root@")).any(
        |pattern| match pattern.strip_prefix('*') {
            // A short name may well be in that domain.
            Some(domain) => host.ends_with(domain) || domain.starts_with('.') && !host.contains('.'),
            None => same_host(pattern, host),
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_list_admits_root_by_name_or_by_domain() {
        for list in ["ops@head, root@n1", "root@*", "root@*.a.org", "root@n1.a.org"] {
            assert!(admits_root(list, "n1.a.org"), "{list}");
        }
        for list in ["", "ops@n1", "root@n10", "root@*.b.org", "-root@n1"] {
            assert!(!admits_root(list, "n1.a.org"), "{list}");
        }
    }
}
