//! `cpusetctl config`: checks a settings file, and prints each value in force with its origin.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{
    machine,
    problem::{ErrorKind, Subject},
    sys::{Deadline, privilege},
    text::{self, printable},
};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::memory::limit;
use cpusetctl_pbs::same_host;
use cpusetctl_settings as settings;
use cpusetctl_settings::{BadLine, DefaultMemory, File, MAX_FAULTS, Settings, review};
use serde_json::{Map, Value, json};

use super::{Call, Outcome, moms::AnyMom, output};
use crate::doctor::{Status, Verdict, advice, hardware, reserved, running_jobs};

#[derive(clap::Args)]
pub struct Args {
    /// The settings of that node, and only the errors that concern it [default: this host, and all errors]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// The settings of that queue's jobs
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Print a settings file that suits this node, with the reason for each setting
    #[arg(long, conflicts_with_all = ["host", "queue"])]
    suggest: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    if args.suggest {
        return super::config_suggest::run(call, args.json);
    }
    let content = settings::read(&call.config)?;
    let file = review::parse(&content);
    let this_host = settings::this_host()?;
    let host = args.host.as_ref().unwrap_or(&this_host);
    let resolved = file.on_host(host);
    let (mut faults, doubts) = match args.host {
        Some(_) => (resolved.faults, Vec::new()),
        None => review::faults_anywhere(&file, host),
    };
    faults.extend(review::misread_lines(&file));
    if !faults.is_empty() {
        faults.sort_by_key(|fault| fault.line);
        return refuse(call, &faults, args.json);
    }

    let mut settings = resolved.settings;
    let mut remarks = remarks_on_file(&file, &doubts, &settings)?;
    let running = match same_host(host, &this_host) {
        true => check_against_node(call, &mut settings, &mut remarks)?,
        false => None,
    };

    let queue = args.queue.as_deref();
    let mut in_force = settings.for_queue(queue.unwrap_or(""));
    in_force.publish = Some(in_force.publishes());
    let values = in_force.values();
    let origin = |key| review::origin(&file, key, host, queue);
    if args.json {
        let origins = values
            .iter()
            .map(|(key, _)| (key.to_string(), json!(origin(key))));
        let pairs = values
            .iter()
            .map(|(key, value)| (key.to_string(), value.clone()));
        return output::json(&json!({
            "host": host,
            "queue": queue,
            "settings": pairs.collect::<Map<_, _>>(),
            "origins": origins.collect::<Map<_, _>>(),
            "running_jobs": running,
            "remarks": remarks,
        }))
        .map(|()| Outcome::Fine);
    }
    let row = |(key, value): &(&'static str, Value)| {
        let from = match origin(key) {
            Some(origin) => format!(
                "line {} {}",
                origin.line,
                origin.section.unwrap_or_default()
            ),
            None if *key == "slots" && settings.slots != Settings::default().slots => {
                "worked out".to_owned()
            }
            None if *key == "publish" || value.is_null() => "worked out".to_owned(),
            None => "default".to_owned(),
        };
        vec![key.to_string(), spell(key, value), printable(&from)]
    };
    let of_queue = queue.map_or(String::new(), |queue| format!(", in queue {queue}"));
    let heading = format!("{} is valid. On {host}{of_queue}:", call.config.display());
    let mut text = format!("{}\n\n", printable(&heading));
    text += &output::table("KEY\tVALUE\tFROM", values.iter().map(row))?;
    text.extend(running.map(|count| {
        format!("\nJobs on this node that cpusetctl knows: {count}. Each keeps the CPUs, limits and GPUs that it started with.\n")
    }));
    output::print(&(text + &output::remark_lines(&remarks)))?;
    Ok(Outcome::Fine)
}

/// The notes on a valid file that need no look at the node. `doubts` are the clashes between sections
/// on hosts that may not exist.
fn remarks_on_file(file: &File, doubts: &[BadLine], settings: &Settings) -> Result<Vec<Verdict>> {
    let mut remarks = Vec::new();
    for doubt in doubts {
        let detail = format!("{}, should there be such a node", doubt.place_and_cause());
        remarks.push(advice(detail, &doubt.cure)?);
    }
    for line in review::doubtful_lines(file) {
        remarks.push(advice(line.place_and_cause(), &line.cure)?);
    }
    remarks.extend(default_without_limits(settings));
    for line in review::lines_with(file, "mems", "auto") {
        let detail = format!("line {line}: mems = \"auto\" is read as \"all\"");
        remarks.push(advice(detail, "write \"all\", or \"local\" for a fence")?);
    }
    Ok(remarks)
}

/// Compares the settings with this node's hardware, its entry on the server and its running jobs, and
/// adds what it finds to `remarks`. It also sets `slots` and `publish` to what this node's mom will use.
///
/// Returns the number of jobs on the node. On a host with no mom and no job, such as a login node, it
/// does nothing and returns `None`.
fn check_against_node(
    call: &Call,
    settings: &mut Settings,
    remarks: &mut Vec<Verdict>,
) -> Result<Option<usize>> {
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let local = node.all()?;
    if local.is_empty() && !mom.get().home().private().is_dir() {
        return Ok(None);
    }
    let machine = machine::this_machine()?;
    remarks.extend(reserved::remarks(settings, &machine));
    let no_memory = limit::for_all_jobs(&machine, settings.memory()).err();
    remarks.extend(no_memory.map(|error| Verdict::of(Err(error))));
    // Only the installed file has to be root's. A draft that is given with `--config` can be anyone's.
    if call.config == Path::new(settings::DEFAULT_PATH) && call.config.exists() {
        let trust = privilege::check_only_root_can_change(&call.config).err();
        remarks.extend(trust.map(|error| Verdict::of(Err(error))));
    }
    // If the server can't be reached, `np` isn't checked, but the other checks still run.
    let server = mom.get().server(Deadline::after(settings.client_timeout));
    let listing = server.node(&node.host).ok();
    let map = node.slot_map_as_listed(&machine, listing.as_ref())?;
    remarks.extend(reserved::threads_without_cores(settings, &machine, map.kind).transpose()?);
    if let Some(listing) = listing {
        let np = Verdict::of(hardware::np(
            &listing,
            &machine,
            &map,
            mom.get().policy().mode,
        ));
        remarks.extend((np.status == Status::Fault).then_some(np));
    }
    remarks.extend(running_jobs::conflicts(node, &local)?);
    // OpenPBS always publishes, whatever the file says.
    let publish = Some(mom.get().policy().may_deviate);
    (settings.slots, settings.publish) = (map.kind, publish);
    for (_, of_queue) in &mut settings.queues {
        (of_queue.slots, of_queue.publish) = (map.kind, publish);
    }
    Ok(Some(local.len()))
}

/// A remark if `default_memory` is set, but never for a job that has `limit_memory` too.
fn default_without_limits(settings: &Settings) -> Option<Verdict> {
    let mut all = settings.of_each_queue();
    let has_default = |each: &Settings| each.default_memory != DefaultMemory::None;
    let has_no_effect =
        all.clone().any(has_default) && !all.any(|each| has_default(each) && each.limit_memory);
    let cause = "default_memory has no effect without limit_memory";
    advice(cause, "set limit_memory = true")
        .ok()
        .filter(|_| has_no_effect)
}

/// A value as the table shows it. A size gets its unit back.
fn spell(key: &str, value: &Value) -> String {
    match value.as_u64() {
        Some(bytes @ 1..) if key.ends_with("_memory") => format!("\"{}\"", text::exact_size(bytes)),
        _ if value.is_null() => "-".to_owned(),
        _ => printable(&value.to_string()),
    }
}

/// Prints every fault, and returns the error that ends the command.
fn refuse(call: &Call, faults: &[BadLine], in_json: bool) -> Result<Outcome> {
    let path = call.config.display();
    for fault in faults {
        let error =
            ErrorKind::Input.error(format!("{path}: {}", fault.place_and_cause()), &fault.cure);
        output::complain(&text::message(&error));
    }
    if in_json {
        output::json(&json!({ "errors": faults }))?;
    }
    let cure = match faults.len() {
        ..MAX_FAULTS => "correct each line that is named",
        _ => "correct each line that is named, and run this again, since there may be more",
    };
    Err(Subject::Settings.mark(ErrorKind::Input.error(format!("{path} is invalid"), cure)))
}
