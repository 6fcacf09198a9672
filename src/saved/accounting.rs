//! A line of either server's accounting log: `03/02/2024 08:30:05;E;119.head;user=bob queue=batch …`.

use crate::pbs::Attributes;

pub struct AccountingRecord<'a> {
    /// `S` for a job's start and `E` for its end, among others.
    pub kind: &'a str,
    pub id: &'a str,
    fields: &'a str,
}

impl<'a> AccountingRecord<'a> {
    /// `None` if the line is no such record. grep can have put a file's name in front of it.
    pub fn of(line: &'a str) -> Option<Self> {
        let mut parts = line.splitn(4, ';');
        let (time, kind, id, fields) = (parts.next()?, parts.next()?, parts.next()?, parts.next()?);
        let is_time = time.ends_with(|last: char| last.is_ascii_digit())
            && time.contains('/')
            && time.contains(':')
            && !time.contains('{');
        (is_time && kind.len() == 1).then_some(Self { kind, id, fields })
    }

    /// It comes before any text of the user's.
    pub fn user(&self) -> Option<&'a str> {
        self.pairs()
            .find_map(|(name, value)| (name == "user").then_some(value))
    }

    /// A job's name and account can imitate fields. What the server adds comes after them, so of two
    /// values the last counts.
    pub fn attributes(&self, wants: impl Fn(&str) -> bool) -> Attributes {
        let pairs: Vec<_> = self.pairs().filter(|(name, _)| wants(name)).collect();
        [("Job_Id", self.id)]
            .into_iter()
            .chain(pairs.into_iter().rev())
            .collect()
    }

    /// OpenPBS puts a value that has blanks into quotes.
    fn pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut rest = self.fields;
        std::iter::from_fn(move || {
            let (before, after) = rest.split_once('=')?;
            let name = before.rsplit([' ', '\t']).next()?;
            let quoted = |quote| after.strip_prefix(quote)?.split_once(quote);
            // Torque quotes nothing, so there a quote can be the start of a name.
            let quoted = quoted('\'')
                .or_else(|| quoted('"'))
                .filter(|(value, _)| !value.contains(" exec_host="));
            let (value, others) = quoted
                .or(after.split_once([' ', '\t']))
                .unwrap_or((after, ""));
            rest = others;
            Some((name, value))
        })
    }
}
