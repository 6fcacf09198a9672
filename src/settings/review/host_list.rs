//! Translates lists of hosts, as other tools write them, into the shell patterns of node sections.
//! For example, `n[01-16]`, `n{01..16}` and `n01-n16` all become `n0[1-9]` and `n1[0-6]`.

/// A cure with more sections than this is no help.
const MAX_PATTERNS: usize = 32;
const MAX_DIGITS: usize = 9;

/// The patterns that together fit the hosts of `list`, without their domain. Returns `None` if the
/// text is no list of hosts.
pub fn patterns(list: &str) -> Option<Vec<String>> {
    let mut depth = 0;
    let is_separator = |each: char| {
        depth += i32::from("[{".contains(each)) - i32::from("]}".contains(each));
        depth == 0 && ", ;|".contains(each)
    };
    let mut all = Vec::new();
    for item in list.split(is_separator).filter(|item| !item.is_empty()) {
        let item = without_domain(item);
        all.extend(from_first_to_last(&item).or_else(|| expand(&item))?);
    }
    (1..=MAX_PATTERNS).contains(&all.len()).then_some(all)
}

/// The patterns for two names with a dash between them, as in `n01-n16`.
pub fn from_first_to_last(text: &str) -> Option<Vec<String>> {
    let separators = text.match_indices('-').chain(text.match_indices(".."));
    separators.into_iter().find_map(|(at, separator)| {
        let (stem, first) = split_number(&text[..at]);
        let (other_stem, last) = split_number(&text[at + separator.len()..]);
        let is_range = stem == other_stem && !stem.is_empty() && first != last;
        numbered(stem, first, last).filter(|_| is_range)
    })
}

/// The patterns for a name that ends in two numbers of one width, as in `n01-16`.
pub fn from_number_to_number(text: &str) -> Option<Vec<String>> {
    let (name, last) = text.rsplit_once('-')?;
    let (stem, first) = split_number(name);
    numbered(stem, first, last).filter(|_| first.len() == last.len() && first != last)
}

/// The patterns for `stem` followed by each number from `first` to `last`.
fn numbered(stem: &str, first: &str, last: &str) -> Option<Vec<String>> {
    let ends = range(first, last)?.into_iter();
    Some(ends.map(|end| format!("{stem}{end}")).collect())
}

/// Splits off the digits at the end of a name, so that `n01` gives `n` and `01`.
fn split_number(name: &str) -> (&str, &str) {
    name.split_at(
        name.trim_end_matches(|each: char| each.is_ascii_digit())
            .len(),
    )
}

fn without_domain(name: &str) -> String {
    // The domain starts at the first single dot. Two dots are a range, as in `{01..16}`.
    let is_single = |at: usize| !name[..at].ends_with('.') && !name[at + 1..].starts_with('.');
    let Some((at, _)) = name.match_indices('.').find(|(at, _)| is_single(*at)) else {
        return name.to_owned();
    };
    // `gpu.*` is taken for a regular expression that means `gpu*`. After a digit, as in `gpu1.*`,
    // the same ending is taken for one host in any domain.
    let is_regex = &name[at..] == ".*" && split_number(&name[..at]).1.is_empty();
    format!("{}{}", &name[..at], if is_regex { "*" } else { "" })
}

/// Replaces each bracket and brace by its alternatives, so that `n[1,3-5]` gives `n1` and `n[3-5]`.
fn expand(name: &str) -> Option<Vec<String>> {
    let (mut heads, mut rest) = (vec![String::new()], name);
    while let Some((before, after)) = rest.split_once(['[', '{']) {
        let (inside, after) = after.split_once([']', '}'])?;
        let (is_brace, mut choices) = (rest[before.len()..].starts_with('{'), Vec::new());
        for item in inside.split(',').map(str::trim) {
            let ends = item.split_once("..").or(item.split_once(['-', ':']));
            match ends.and_then(|(first, last)| range(first, last)) {
                Some(numbers) => choices.extend(numbers),
                None if is_brace || item.parse::<u32>().is_ok() => choices.push(item.to_owned()),
                None => choices.push(format!("[{item}]")),
            }
        }
        if heads.len() * choices.len() > MAX_PATTERNS {
            return None;
        }
        let longer = heads.iter().flat_map(|head| {
            let with = move |choice| format!("{head}{before}{choice}");
            choices.iter().map(with)
        });
        (heads, rest) = (longer.collect(), after);
    }
    Some(heads.into_iter().map(|head| head + rest).collect())
}

/// The patterns for the numbers from `first` to `last`, padded with zeros to the width of `first`.
fn range(first: &str, last: &str) -> Option<Vec<String>> {
    let number = |digits: &str| {
        let is_plain = digits.len() <= MAX_DIGITS && split_number(digits).0.is_empty();
        digits.parse::<u64>().ok().filter(|_| is_plain)
    };
    let (mut next, last, mut patterns) = (number(first)?, number(last)?, Vec::new());
    while next <= last {
        // Each pattern has fixed digits, then one digit with a range, and then `free` digits of any
        // value. For example, 120 to 159 is `1[2-5][0-9]`.
        let is_whole = |size: u64| next > 0 && next % size == 0 && next + size - 1 <= last;
        let free = (1..)
            .take_while(|&power| is_whole(10u64.pow(power)))
            .count();
        let size = 10u64.pow(free as u32);
        let low = next / size % 10;
        let count = ((last + 1 - next) / size).min(10 - low);
        let digits = format!("{next:0width$}", width = first.len());
        let digit = match count {
            1 => low.to_string(),
            _ => format!("[{low}-{}]", low + count - 1),
        };
        let fixed = &digits[..digits.len() - free - 1];
        patterns.push(format!("{fixed}{digit}{}", "[0-9]".repeat(free)));
        next += count * size;
    }
    (!patterns.is_empty()).then_some(patterns)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostPattern;

    #[test]
    fn each_tools_list_gives_the_patterns_that_were_meant() {
        for (list, meant) in [
            ("n[01-16]", "n0[1-9] n1[0-6]"),
            ("n{01..16}", "n0[1-9] n1[0-6]"),
            ("n01-n16", "n0[1-9] n1[0-6]"),
            ("n01..n16", "n0[1-9] n1[0-6]"),
            ("n[01:16].example.org", "n0[1-9] n1[0-6]"),
            ("gpu-8-gpu-12", "gpu-[8-9] gpu-1[0-2]"),
            ("n[1,3-5], {big,fat}*", "n1 n[3-5] big* fat*"),
            ("r[a-c]n[9-10]", "r[a-c]n9 r[a-c]n10"),
            ("gpu.*", "gpu*"),
            ("gpu1.*", "gpu1"),
        ] {
            assert_eq!(patterns(list).unwrap().join(" "), meant, "{list}");
        }
    }

    #[test]
    fn the_patterns_of_a_range_fit_its_numbers_once_and_no_others() {
        for (first, last, width) in [(0, 120, 1), (0, 999, 3), (7, 1003, 1), (95, 305, 4)] {
            let found = range(&format!("{first:0width$}"), &last.to_string()).unwrap();
            let found: Vec<HostPattern> = found.iter().map(|each| each.parse().unwrap()).collect();
            for number in 0..1100 {
                let name = format!("{number:0width$}");
                assert_eq!(
                    found.iter().filter(|each| each.fits(&name)).count(),
                    usize::from((first..=last).contains(&number)),
                    "{name} in {first}-{last}"
                );
            }
        }
    }
}
