//! Checks the mom's systemd unit. If jobs stay in that unit, its settings can harm them. If jobs
//! run in our own scope, the unit's limits no longer reach them.

use std::{collections::BTreeMap, path::Path, process::Command};

use anyhow::Result;
use cpusetctl_linux::sys::{child, process};
use cpusetctl_place::Mode;

use super::{Doctor, Verdict, advice, fault, fine, skipped};
use crate::setup::torque::unit;

const SLICE: &str = "cpusetctl.slice";
const SCOPE: &str = "cpusetctl.scope";
/// The properties of a unit that limit resources. Set on our slice, such a property limits all jobs
/// together.
const LIMITS: [&str; 9] = [
    "MemoryMax",
    "MemoryHigh",
    "MemorySwapMax",
    "TasksMax",
    "CPUQuotaPerSecUSec",
    "AllowedMemoryNodes",
    "IOReadBandwidthMax",
    "IOWriteBandwidthMax",
    "DevicePolicy",
];
const CPU_LISTS: [&str; 2] = ["AllowedCPUs", "CPUAffinity"];

pub fn unit(doctor: &Doctor) -> Result<Verdict> {
    if !Path::new("/run/systemd/system").is_dir() {
        return fine("no systemd");
    }
    let has_scope = doctor
        .node
        .cgroups
        .as_ref()
        .is_some_and(|hierarchy| hierarchy.under_systemd);
    let Some(pid) = doctor.node.mom.home().running_daemons().next() else {
        return skipped("pbs_mom is not running");
    };
    let Some(unit) = process::service(pid) else {
        return fine("pbs_mom is no systemd service");
    };
    let moms = show(doctor, &[&unit])?;
    if has_scope && doctor.node.settings.mode != Mode::Observe {
        return check_jobs_outside_unit(doctor, &unit, &moms);
    }
    let Some(kill_mode) = moms.get("KillMode") else {
        return skipped(format!("systemctl didn't describe {unit}"));
    };
    let mut flaws = Vec::new();
    if doctor.node.settings.mode != Mode::Observe
        && unit::needs_delegation(doctor.node)
        && moms.get("Delegate").is_some_and(|value| value == "no")
    {
        let harm = "no Delegate=yes, so systemd can take jobs out of their limits";
        flaws.push((harm.to_owned(), "Delegate=yes"));
    }
    // A job stays in the mom's unit in observe mode, and on v1 if its cpuset is its only cgroup.
    if !["process", "none"].contains(&kill_mode.as_str()) {
        let harm = match has_scope {
            true => "kills every job for as long as the mode is observe",
            false => "can kill jobs",
        };
        flaws.push((
            format!("KillMode={kill_mode}, so restarting pbs_mom {harm}"),
            "KillMode=process",
        ));
    }
    let (harms, lines): (Vec<_>, Vec<_>) = flaws.into_iter().unzip();
    match harms.is_empty() {
        true => fine(format!("{unit} has KillMode={kill_mode}")),
        false => fault(
            format!("{unit} has {}", harms.join("; and ")),
            drop_in(&unit, &format!("[Service]\\n{}", lines.join("\\n"))),
        ),
    }
}

/// For jobs that run in our scope: names the limits of the mom's unit that don't reach them, and
/// checks the order at shutdown. `moms` has the unit's properties.
fn check_jobs_outside_unit(
    doctor: &Doctor,
    unit: &str,
    moms: &BTreeMap<String, String>,
) -> Result<Verdict> {
    let (slice, scope, manager) = (
        show(doctor, &[SLICE])?,
        show(doctor, &[SCOPE])?,
        show(doctor, &[])?,
    );
    let (mut lost, mut cures) = (Vec::new(), Vec::new());
    for (name, value) in LIMITS
        .iter()
        .chain(&CPU_LISTS)
        .filter_map(|name| moms.get_key_value(*name))
    {
        let is_default = matches!(value.as_str(), "" | "infinity" | "auto")
            || manager.get(&format!("Default{name}")) == Some(value);
        let cure = match name.as_str() {
            _ if is_default || slice.get(name) == Some(value) => continue,
            "AllowedCPUs" | "CPUAffinity" if doctor.node.settings.reserves_cpus() => continue,
            "AllowedCPUs" | "CPUAffinity" => {
                "put the CPUs that jobs must stay off in reserved".to_owned()
            }
            "CPUQuotaPerSecUSec" => {
                format!("give {SLICE} the same CPUQuota, with systemctl set-property")
            }
            "DevicePolicy" => {
                format!(
                    "give {SLICE} the same DevicePolicy and DeviceAllow, with systemctl set-property"
                )
            }
            _ => format!("systemctl set-property {SLICE} '{name}={value}'"),
        };
        lost.push(format!("{name}={value}"));
        cures.push(cure);
    }
    if !lost.is_empty() {
        return advice(
            format!(
                "jobs run outside {unit}, so this doesn't reach them: {}",
                lost.join(" ")
            ),
            // A limit on the slice acts at once on the jobs that are running.
            format!(
                "first drain the node, since jobs that run can be killed or cut off, then {}",
                cures.join(" && ")
            ),
        );
    }
    let is_active = scope
        .get("ActiveState")
        .is_some_and(|state| state == "active");
    if is_active
        && !scope
            .get("Before")
            .is_some_and(|units| units.split(' ').any(|other| other == unit))
    {
        return advice(
            format!("at a shutdown, jobs are killed before {unit} has stopped"),
            drop_in(unit, &format!("[Unit]\\nAfter={SCOPE}")),
        );
    }
    fine(format!("jobs run in {SCOPE}, outside the mom's unit"))
}

/// Asks `systemctl` for the properties of `unit`. An empty `unit` gives the properties of systemd
/// itself.
fn show(doctor: &Doctor, unit: &[&str]) -> Result<BTreeMap<String, String>> {
    let asked = child::run(
        Command::new("systemctl").arg("show").args(unit),
        doctor.deadline.at_most(doctor.node.settings.client_timeout),
    )?;
    let pairs = asked.output.lines().filter_map(|line| line.split_once('='));
    Ok(pairs
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect())
}

/// Returns the command that adds `text` to the unit's configuration.
fn drop_in(unit: &str, text: &str) -> String {
    format!(
        "mkdir -p /etc/systemd/system/{unit}.d && printf '{text}\\n' >>/etc/systemd/system/{unit}.d/jobs.conf && systemctl daemon-reload"
    )
}
