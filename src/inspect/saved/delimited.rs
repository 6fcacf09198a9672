//! Reads OpenPBS's `-F dsv`. Each record is one line, such as `Job Id: 1.s|Job_Name=x|…` or
//! `Name=n1|Mom=n1|…`.

use anyhow::{Result, anyhow};
use cpusetctl_pbs::Attributes;

use super::{Kind, Line, lines::PIECE_BYTES, records};

/// The forms of record. Each has the start of its line, the start of its second field, its kind,
/// and the attribute under which its first field is stored.
const FORMS: [(&str, &str, Kind, &str); 3] = [
    ("Job Id:", "Job_Name=", Kind::Job, "Job_Id"),
    ("Name=", "Mom=", Kind::Node, "name"),
    ("vnode=", "state=", Kind::Node, "name"),
];

/// Returns `None` if the line isn't such a record.
pub fn record(line: &Line) -> Option<Result<(Kind, Attributes)>> {
    let (start, second, kind, key) = FORMS
        .iter()
        .find(|(start, ..)| line.text.starts_with(start))?;
    let (head, _) = line.text[start.len()..]
        .split_once(second)
        .filter(|_| !line.is_continued)?;
    // The option `-D` can choose any delimiter, so take whatever follows the record's name.
    let name = head.trim_end_matches(|last: char| !last.is_alphanumeric() && last != ']');
    let delimiter = Some(&head[name.len()..]).filter(|delimiter| !delimiter.is_empty())?;
    if line.text.len() >= PIECE_BYTES {
        return Some(Err(anyhow!(
            "{name:.80} is longer than the limit of 1 MiB for -F dsv: use -F json"
        )));
    }
    let fields = fields(&line.text[start.len() + head.len()..], delimiter);
    let named = fields.iter().map(|(field, value)| {
        // Use the names that the JSON of `pbsnodes -S` has for these fields.
        let field = if *start == "vnode=" {
            field.replace("state", "State").replace("(f/t)", " f/t")
        } else {
            (*field).to_owned()
        };
        (field, value.as_str())
    });
    let wanted = named.filter(|(field, _)| records::wants(*kind, field));
    Some(Ok((
        *kind,
        [((*key).to_owned(), name)]
            .into_iter()
            .chain(wanted)
            .collect(),
    )))
}

/// Splits a record into names and values. A value can contain the delimiter. qstat then puts a
/// backslash before the delimiter, but pbsnodes doesn't.
fn fields<'a>(text: &'a str, delimiter: &str) -> Vec<(&'a str, String)> {
    let is_name = |name: &str| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.(/)".contains(&byte))
    };
    let mut fields: Vec<(&str, String)> = Vec::new();
    for piece in text.split(delimiter) {
        let field = piece.split_once('=').filter(|(name, _)| is_name(name));
        match (fields.last_mut(), field) {
            (Some((_, value)), _) if value.ends_with('\\') => {
                value.pop();
                value.extend([delimiter, piece]);
            }
            (_, Some((name, value))) => fields.push((name, value.to_owned())),
            (Some((_, value)), None) => value.extend([delimiter, piece]),
            (None, None) => {}
        }
    }
    fields
}
