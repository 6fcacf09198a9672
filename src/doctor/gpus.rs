//! Checks that GPUs can be hidden, and that the server counts as many GPUs as the node has.

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::{Controller, Version, devices},
    sys::privilege,
};
use cpusetctl_moms::openpbs::gpu_figures;
use cpusetctl_pbs::{Flavor, ServerNode};

use super::{
    Check, Doctor, Verdict, advice, fault, fine, hardware::set_on_server, skipped, unlisted,
};

pub fn checks(doctor: &Doctor, listing: Option<&ServerNode>) -> Vec<Check> {
    let count = listing.map_or_else(unlisted, |listing| count(doctor, listing));
    let mut checks = vec![
        Check::of("hiding GPUs", hiding(doctor)),
        Check::of("GPUs", count),
    ];
    let left_out = doctor
        .node
        .gpus()
        .into_iter()
        .flat_map(|inventory| &inventory.left_out);
    checks.extend(left_out.map(|(address, flaw)| {
        let (cause, cure) = flaw.explain(address);
        let verdict = match doctor.node.settings.hide_gpus {
            true => advice(format!("{cause}, so no job gets it"), cure),
            false => advice(
                format!("{cause}, and a job can be sent to it"),
                format!("set hide_gpus = true, or {cure}"),
            ),
        };
        Check::of("unusable GPU", verdict)
    }));
    let failure = doctor.node.survey_failure().map(|cause| {
        advice(
            format!("at the last health check or clean-up, {cause}; so NVIDIA's GPUs have no figures, MIG instances no UUIDs, and a change of MIG mode goes unnoticed"),
            "see that nvidia-smi is in /usr/bin and answers as root; dmesg tells of a sick GPU",
        )
    });
    checks.extend(failure.map(|verdict| Check::of("nvidia-smi", verdict)));
    if doctor.node.settings.gpu_usage {
        checks.push(Check::of("GPU usage", usage(doctor)));
    }
    checks
}

fn usage(doctor: &Doctor) -> Result<Verdict> {
    let (node, is_openpbs) = (doctor.node, doctor.flavor == Flavor::OpenPbs);
    if !node.settings.hide_gpus
        && (is_openpbs && !node.gpus()?.gpus.is_empty() || node.gpus()?.is_renumbered)
    {
        return advice(
            "nothing tells which GPUs a job uses",
            "set hide_gpus = true",
        );
    }
    if is_openpbs && privilege::is_root() && !gpu_figures::are_defined(node.mom.home()) {
        return advice(
            "the server lacks the resources gpupercent and gpumemmaxpercent",
            "set gpu_usage = true on the server's host too, and run cpusetctl setup there",
        );
    }
    fine("each job's GPUs are sampled")
}

fn hiding(doctor: &Doctor) -> Result<Verdict> {
    if !doctor.node.settings.hide_gpus {
        return fine("hide_gpus is off");
    }
    let (hierarchy, inventory) = (doctor.node.hierarchy()?, doctor.node.gpus()?);
    hierarchy.check_has_devices()?;
    inventory
        .gpus
        .keys()
        .try_for_each(|&number| inventory.check(number))?;
    if !privilege::is_root() {
        return skipped("only root can try it");
    }
    if hierarchy.version == Version::V2 {
        if let Err(error) = devices::check_programs_load() {
            return fault(
                format!("{error:#}"),
                "boot a kernel with CONFIG_CGROUP_BPF, and let the mom call bpf(2); or switch hide_gpus off",
            );
        }
    } else if let Some(other) = doctor.node.mom.other_manager(Controller::Devices) {
        return advice(
            format!("it is left to {other}, whatever hide_gpus says"),
            "remove hide_gpus, or switch that off",
        );
    }
    doctor.in_force("a job can open its own and no others")
}

fn count(doctor: &Doctor, here: &ServerNode) -> Result<Verdict> {
    let (inventory, is_hiding) = (doctor.node.gpus()?, doctor.node.settings.hide_gpus);
    if here.flavor == Flavor::OpenPbs
        && !inventory.gpus.is_empty()
        && let Some((cause, cure)) = why_not_used_up(doctor)
    {
        return if is_hiding {
            fault(cause, cure)
        } else {
            advice(cause, cure)
        };
    }
    let attribute = match here.flavor {
        Flavor::OpenPbs => "resources_available.ngpus",
        Flavor::Torque => "gpus",
    };
    let (listed, found) = (here.gpus, inventory.count_with_driver());
    let mut detail = format!("the server has {attribute}={listed}, and this node has {found}");
    for (number, gpu) in &inventory.gpus {
        detail += &format!("; {number} is {}", gpu.place());
        if gpu.devices.is_empty() {
            detail += ", where no driver has a GPU";
        }
    }
    let cure = match (here.flavor, found) {
        (Flavor::Torque, 0) => {
            "drain the node, and then delete it and create it anew with qmgr, since Torque refuses gpus=0".to_owned()
        }
        _ => set_on_server(here, attribute, found),
    };
    let cure = match found < inventory.gpus.len() {
        true => "correct the gpus setting".to_owned(),
        false => cure,
    };
    match listed {
        _ if listed == found && found == inventory.gpus.len() => fine(detail),
        _ if listed < found => advice(detail, cure),
        _ if is_hiding => fault(detail, format!("load the GPUs' driver, or {cure}")),
        _ => advice(detail, format!("load the GPUs' driver, or {cure}")),
    }
}

/// The cause and cure, if OpenPBS doesn't take a job's `ngpus` off its hosts' count.
fn why_not_used_up(doctor: &Doctor) -> Option<(&'static str, &'static str)> {
    let server = doctor.node.mom.server(doctor.deadline);
    match server.describe("list resource ngpus").ok()? {
        None => Some((
            "the server has no resource ngpus, so no job can ask for a GPU",
            "qmgr -c 'create resource ngpus type=long,flag=nh' # and add it to the resources line of sched_config",
        )),
        Some(resource) if !resource.get("flag").contains(['n', 'f']) => Some((
            "the resource ngpus lacks the flag n, so the scheduler gives the same GPUs to any number of jobs",
            "qmgr -c 'set resource ngpus flag=nh' # once no job has it, not even one in the server's history",
        )),
        Some(_) => None,
    }
}
