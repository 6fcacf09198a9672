//! Reads each kind of value that the settings file can have.
//!
//! An error here says what the value should have been. Its text completes the cure "give it ...".

use std::{
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use cpusetctl_linux::{
    host_name::is_host_name,
    machine::gpu,
    sets::{Cpus, MAX_NUMBER},
    size::parse_size,
};
use cpusetctl_place::ThreadsPerCore;
use toml::de::DeValue as Value;

use super::DefaultMemory;

const MAX_SECONDS: f64 = 3600.0;
pub const A_SIZE: &str = "a size with its unit, such as \"512mb\" or \"4gb\"";

/// Turns a reader into the reader of a key that has no value by default.
pub fn optional<T>(read: fn(&Value) -> Result<T>) -> impl Fn(&Value) -> Result<Option<T>> {
    move |value| read(value).map(Some)
}

/// One of the words of an enum, in any letter case.
pub fn choice<T: ValueEnum>(value: &Value) -> Result<T> {
    let given = value.as_str().unwrap_or("").trim();
    T::from_str(given, true).or_else(|_| {
        let names = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = names
            .map(|name| format!("\"{}\"", name.get_name()))
            .collect();
        bail!("one of {}", names.join(", "))
    })
}

/// A list of CPUs such as `"0-1,8"`, the number of one CPU, or an array of either.
pub fn cpus(value: &Value) -> Result<Cpus> {
    cpu_list(value).context("a CPU list such as \"0-1\"")
}

fn cpu_list(value: &Value) -> Result<Cpus> {
    match value {
        Value::String(list) => Ok(list.parse()?),
        Value::Integer(_) => Ok(count(value)?.to_string().parse()?),
        Value::Array(items) => Ok(Cpus::union_of(
            &items
                .iter()
                .map(|item| cpu_list(item.get_ref()))
                .collect::<Result<Vec<_>>>()?,
        )),
        other => bail!("not a {}", other.type_str()),
    }
}

pub fn host_name(value: &Value) -> Result<String> {
    let name = value
        .as_str()
        .map(str::trim)
        .filter(|name| is_host_name(name));
    Ok(name
        .context("this node's name as pbsnodes shows it")?
        .to_owned())
}

pub fn absolute_path(value: &Value) -> Result<PathBuf> {
    let path = value.as_str().map(|path| PathBuf::from(path.trim()));
    path.filter(|path| path.is_absolute())
        .context("an absolute path")
}

/// A relative path that can't lead out of the directory that it is joined to. It may have
/// backslashes, as systemd's names do: `my\x2djobs.service`.
pub fn cgroup_path(value: &Value) -> Result<PathBuf> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || br"/._-\".contains(&byte);
    let name = value.as_str().map(str::trim);
    let path = name
        .filter(|name| !name.is_empty() && name.bytes().all(plain))
        .map(Path::new);
    path.filter(|path| {
        path.components()
            .all(|part| matches!(part, Component::Normal(_)))
    })
    .map(|path| path.components().collect())
    .context("a name below the cpuset mount, such as \"torque\", with no leading / and no ..")
}

/// An array of PCI addresses, each respelled as the kernel spells it. An address that is cut short is
/// kept as it is, and `config` objects to it.
pub fn addresses(value: &Value) -> Result<Vec<String>> {
    let address = |item: &Value| {
        let text = item.as_str()?.trim().to_ascii_lowercase();
        gpu::normalize_address(&text).or(gpu::is_address(&text).then_some(text))
    };
    value
        .as_array()
        .and_then(|items| items.iter().map(|item| address(item.get_ref())).collect())
        .context("a list such as [\"0000:3b:00.0\"]")
}

fn integer(value: &Value) -> Option<u64> {
    let digits = value.as_integer()?;
    u64::from_str_radix(digits.as_str(), digits.radix()).ok()
}

pub fn count(value: &Value) -> Result<usize> {
    let number = integer(value).filter(|&number| number <= u64::from(MAX_NUMBER));
    Ok(number.context("a whole number, unquoted")? as usize)
}

pub fn switch(value: &Value) -> Result<bool> {
    value.as_bool().context("true or false, unquoted")
}

/// A size such as `"4gb"`, in bytes. Only 0 needs no unit, because any other bare number could be
/// meant in any unit.
pub fn size(value: &Value) -> Result<u64> {
    let bytes = match value {
        Value::Integer(_) => integer(value).filter(|&number| number == 0),
        Value::String(text) => {
            let has_unit = text
                .trim()
                .ends_with(|last: char| last.is_ascii_alphabetic());
            parse_size(text)
                .ok()
                .filter(|&bytes| has_unit || bytes == 0)
        }
        _ => None,
    };
    bytes.context(A_SIZE)
}

pub fn default_memory(value: &Value) -> Result<DefaultMemory> {
    let word = value.as_str().unwrap_or("").trim().to_ascii_lowercase();
    Ok(match word.as_str() {
        "none" => DefaultMemory::None,
        "share" => DefaultMemory::Share,
        _ => match size(value).context("\"none\", \"share\", or for each CPU")? {
            0 => DefaultMemory::None,
            bytes => DefaultMemory::EachCpu(bytes),
        },
    })
}

pub fn threads_per_core(value: &Value) -> Result<ThreadsPerCore> {
    let word = value.as_str().unwrap_or("").trim().to_ascii_lowercase();
    match (word.as_str(), integer(value)) {
        ("all", _) => Ok(ThreadsPerCore::All),
        ("1", _) | (_, Some(1)) => Ok(ThreadsPerCore::One),
        _ => bail!("1 or \"all\""),
    }
}

pub fn seconds(value: &Value) -> Result<Duration> {
    let fraction = value.as_float().and_then(|text| text.as_str().parse().ok());
    let number = fraction.or(integer(value).map(|whole| whole as f64));
    let number = number.filter(|&number| number > 0.0 && number <= MAX_SECONDS);
    Ok(Duration::from_secs_f64(
        number.context("a number of seconds, above 0 and up to 3600")?,
    ))
}
