//! Host names, and the question of when two names are the same host.

pub fn is_host_name(name: &str) -> bool {
    name.len() <= 255
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether two names mean the same host. `n1` matches `n1.example.org`. But `n1` doesn't match
/// `n10`, and `n1.example.org` doesn't match `n1.example.com`.
pub fn same_host(a: &str, b: &str) -> bool {
    let (short, long) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    long.split_at_checked(short.len())
        .is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(short) && (rest.is_empty() || rest.starts_with('.'))
        })
}

/// The name in lower case and without its domain, for use as a key: `N1.example.org` gives `n1`. An
/// IP address is kept whole.
pub fn short_name(name: &str) -> compact_str::CompactString {
    let is_address = name
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.');
    compact_str::CompactString::from(if is_address {
        name
    } else {
        name.split('.').next().unwrap_or("")
    })
    .to_ascii_lowercase()
}
