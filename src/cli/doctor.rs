//! `cpusetctl doctor`

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_linux::text::printable;
use cpusetctl_moms::PbsNode;
use cpusetctl_settings::Settings;
use serde_json::json;

use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, ALARM, Ink},
};
use crate::doctor::{Check, Doctor, Status};

#[derive(clap::Args)]
pub struct Args {
    /// From any host: compare all nodes' releases, settings and health
    #[arg(long)]
    cluster: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// With --cluster: saved output of pbsnodes; - is standard input [default: ask the server]
    #[arg(value_name = "FILE", requires = "cluster")]
    files: Vec<PathBuf>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    if args.cluster {
        return super::doctor_cluster::run(call, &args.files, args.json);
    }
    let (settings, fault) = call.settings_or_defaults();
    let checks = examine(&settings.for_any_queue(), fault.map_or(Ok(()), Err))?;
    if args.json {
        output::json(&json!({ "checks": checks }))?;
    } else {
        let ink = Ink::for_stdout();
        let rows = |Check { name, verdict }: &Check| {
            let status = match verdict.status {
                Status::Ok => ink.paint("32", "ok"),
                Status::Advice => ink.paint("33", "advice"),
                Status::Fault => ink.paint(ALARM, "FAULT"),
                Status::Skipped => "skipped".to_owned(),
            };
            let cure = verdict.cure.iter().map(|cure| {
                vec![
                    String::new(),
                    String::new(),
                    format!("mend it with: {}", printable(cure)),
                ]
            });
            [vec![status, (*name).to_owned(), printable(&verdict.detail)]]
                .into_iter()
                .chain(cure)
                .collect::<Vec<_>>()
        };
        output::print(&output::table("", checks.iter().flat_map(rows))?)?;
    }
    Ok(
        if checks
            .iter()
            .any(|check| check.verdict.status == Status::Fault)
        {
            Outcome::Findings
        } else {
            Outcome::Fine
        },
    )
}

fn examine(settings: &Settings, loaded: Result<()>) -> Result<Vec<Check>> {
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let other_home = mom.other_home();
    let doctor = Doctor {
        node,
        flavor: mom.flavor(),
        other_home: other_home.as_deref(),
        deadline: settings.start_deadline(),
    };
    Ok(doctor.examine(loaded))
}
