//! How much of a host an OpenPBS job keeps from other jobs. This repeats the decision of OpenPBS's
//! scheduler. Both the hook and `usage` go by it.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    /// The job holds only the CPUs that it was granted.
    Granted,
    Vnode,
    Host,
}

impl Hold {
    /// Decides from the job's `place` and the `sharing` of one of its vnodes. `sharing` is empty if
    /// it is unknown.
    pub fn of(place: &str, sharing: &str) -> Self {
        let asked = place
            .split(':')
            .find(|word| matches!(*word, "excl" | "exclhost" | "shared"));
        match (sharing, asked) {
            ("ignore_excl", _) => Self::Granted,
            ("force_exclhost", _) | (_, Some("exclhost")) | ("default_exclhost", None) => {
                Self::Host
            }
            ("force_excl", _) | (_, Some("excl")) | ("default_excl", None) => Self::Vnode,
            _ => Self::Granted,
        }
    }

    /// `is_split` says that the host is split into several vnodes, so that one vnode isn't all of
    /// it.
    pub fn takes_whole_host(self, is_split: bool) -> bool {
        self == Self::Host || self == Self::Vnode && !is_split
    }
}

#[cfg(test)]
mod tests {
    use super::Hold::{self, *};

    #[test]
    fn each_sharing_meets_each_place_as_in_the_scheduler() {
        for (sharing, expected) in [
            ("", [Granted, Granted, Vnode, Host]),
            ("default_shared", [Granted, Granted, Vnode, Host]),
            ("default_excl", [Vnode, Granted, Vnode, Host]),
            ("default_exclhost", [Host, Granted, Vnode, Host]),
            ("ignore_excl", [Granted; 4]),
            ("force_excl", [Vnode, Vnode, Vnode, Host]),
            ("force_exclhost", [Host; 4]),
        ] {
            let places = ["group=excl", "pack:shared", "scatter:excl", "exclhost"];
            assert_eq!(
                places.map(|place| Hold::of(place, sharing)),
                expected,
                "{sharing}"
            );
        }
    }
}
