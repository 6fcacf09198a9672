//! Works out what a Torque server lets this node's root do with other users' jobs.

use anyhow::Result;
pub use cpusetctl_node::SHOW_ALL_JOBS;

use cpusetctl_linux::problem::{ErrorKind, NodeFault};

use super::{Attributes, exec_host::board_number, same_host};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Root may read every job, and may publish layouts.
    Operator,
    /// Root may read every job, but may not publish layouts.
    Reader,
    Neither,
}

impl Access {
    /// `server` has the server's attributes. `node` is the server's name for this node.
    pub fn of(server: &Attributes, node: &str) -> Result<Self> {
        let names = [
            node.to_owned(),
            nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        ];
        Ok(if names.iter().any(|name| is_operator(server, name)) {
            Self::Operator
        } else if shows_all_jobs(server) {
            Self::Reader
        } else {
            Self::Neither
        })
    }
}

/// Whether root on `host` may alter every job. `server` has the server's attributes.
pub fn is_operator(server: &Attributes, host: &str) -> bool {
    same_host(server.get("Server").split(':').next().unwrap_or(""), host)
        || admits_root(server.get("operators"), host)
        || admits_root(server.get("managers"), host)
}

/// The command that makes this node's root an operator.
pub fn operator_command(node: &str) -> String {
    // The server knows a caller by its host, and not by the name of a NUMA board.
    let own = nix::unistd::gethostname().unwrap_or_default();
    let own = own.to_str().filter(|own| board_number(node, own).is_some());
    let host = own.unwrap_or(node);
    format!("qmgr -c 'set server operators += root@{host}'")
}

pub fn not_an_operator(node: &str) -> anyhow::Error {
    NodeFault::Permission.mark(ErrorKind::Node.error(
        format!("the server refuses to let root@{node} publish layouts"),
        operator_command(node),
    ))
}

/// Whether an access list, such as `root@n1,admin@*,root@*.example.org`, includes root on `host`.
fn admits_root(list: &str, host: &str) -> bool {
    list.split(',')
        .filter_map(|entry| entry.trim().trim_start_matches('+').strip_prefix("root@"))
        .any(|pattern| match pattern.strip_prefix('*') {
            // A host name without a domain gets the benefit of the doubt.
            Some(domain) => {
                host.ends_with(domain) || domain.starts_with('.') && !host.contains('.')
            }
            None => same_host(pattern, host),
        })
}

/// Whether the server shows every user the jobs of all users.
pub fn shows_all_jobs(server: &Attributes) -> bool {
    server.get("query_other_jobs").eq_ignore_ascii_case("true")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_list_admits_root_by_name_or_by_domain() {
        for list in [
            "ops@head, root@n1",
            "root@*",
            "root@*.a.org",
            "root@n1.a.org",
        ] {
            assert!(admits_root(list, "n1.a.org"), "{list}");
        }
        for list in ["", "ops@n1", "root@n10", "root@*.b.org", "-root@n1"] {
            assert!(!admits_root(list, "n1.a.org"), "{list}");
        }
    }
}
