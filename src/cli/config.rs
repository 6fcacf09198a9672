//! `cpusetctl config`

use std::path::Path;

use anyhow::Result;
use cpusetctl_moms::PbsNode;
use serde_json::{Map, Value, json};

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{
    doctor::{Status, Verdict, advice, hardware, reserved, running_jobs},
    lifecycle::memory::limit,
    machine,
    pbs::same_host,
    problem::{ErrorKind, Subject},
    settings::{self, BadLine, DefaultMemory, File, MAX_FAULTS, Resolved, Settings},
    sys::{Deadline, privilege},
    text::{self, printable},
};

#[derive(clap::Args)]
pub struct Args {
    /// The settings of that node, and only the errors that concern it [default: this host, and all errors]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// The settings of that queue's jobs
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (content, this_host) = (settings::read(&call.config)?, settings::this_host()?);
    let (file, host) = (
        File::parse(&content),
        args.host.as_ref().unwrap_or(&this_host),
    );
    let Resolved {
        mut settings,
        faults,
        ..
    } = file.on_host(host);
    let (mut faults, doubts) = match args.host {
        Some(_) => (faults, Vec::new()),
        None => file.faults_anywhere(host),
    };
    faults.extend(file.misread_lines());
    if !faults.is_empty() {
        faults.sort_by_key(|fault| fault.line);
        return refuse(call, &faults, args.json);
    }
    let doubt = |doubt: &BadLine| {
        let detail = format!("{}, should there be such a node", doubt.place_and_cause());
        advice(detail, &doubt.cure)
    };
    let mut remarks = doubts.iter().map(doubt).collect::<Result<Vec<_>>>()?;
    for line in file.doubtful_lines() {
        remarks.push(advice(line.place_and_cause(), &line.cure)?);
    }
    remarks.extend(default_without_limits(&settings));
    for line in file.lines_with("mems", "auto") {
        let detail = format!("line {line}: mems = \"auto\" is read as \"all\"");
        remarks.push(advice(detail, "write \"all\", or \"local\" for a fence")?);
    }
    let running =
        same_host(host, &this_host).then(|| on_this_node(call, &mut settings, &mut remarks));
    let running = running.transpose()?.flatten();

    let queue = args.queue.as_deref();
    let values = settings.for_queue(queue.unwrap_or("")).values();
    let origin = |key| file.origin(key, host, queue);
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

/// How many jobs there are, if this host has a mom or any job. It also works out `slots` and `publish`.
fn on_this_node(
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
    let no_memory = limit::for_all_jobs(&machine, settings.memory).err();
    remarks.extend(no_memory.map(|error| Verdict::of(Err(error))));
    // A file that is only being tried can be anyone's.
    if call.config == Path::new(settings::DEFAULT_PATH) && call.config.exists() {
        let trust = privilege::check_only_root_can_change(&call.config).err();
        remarks.extend(trust.map(|error| Verdict::of(Err(error))));
    }
    // The check has to work without a server too.
    let server = mom.get().server(Deadline::after(settings.client_timeout));
    let listing = server.node(&node.host).ok();
    let map = node.slot_map_as_listed(&machine, listing.as_ref())?;
    if let Some(listing) = listing {
        let np = Verdict::of(hardware::np(
            &listing,
            &machine,
            &map,
            mom.get().policy().mode,
        ));
        remarks.extend((np.status == Status::Fault).then_some(np));
    }
    remarks.extend(running_jobs::conflicts(&node, &local)?);
    // OpenPBS always publishes, whatever the file says.
    let publish = Some(mom.get().policy().may_deviate);
    (settings.slots, settings.publish) = (map.kind, publish);
    for (_, of_queue) in &mut settings.queues {
        (of_queue.slots, of_queue.publish) = (map.kind, publish);
    }
    Ok(Some(local.len()))
}

fn default_without_limits(settings: &Settings) -> Option<Verdict> {
    let mut all = settings.queues.iter().map(|(_, its)| its).chain([settings]);
    let has_default = |its: &Settings| its.memory.default != DefaultMemory::None;
    let is_idle =
        all.clone().any(has_default) && !all.any(|its| has_default(its) && its.memory.limits);
    let cause = "default_memory has no effect without limit_memory";
    advice(cause, "set limit_memory = true")
        .ok()
        .filter(|_| is_idle)
}

fn spell(key: &str, value: &Value) -> String {
    match value.as_u64() {
        Some(bytes @ 1..) if key.ends_with("_memory") => format!("\"{}\"", text::exact_size(bytes)),
        _ if value.is_null() => "-".to_owned(),
        _ => printable(&value.to_string()),
    }
}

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
