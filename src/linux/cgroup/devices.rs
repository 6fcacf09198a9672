//! Hides from a job the GPUs that aren't its own. On v1 the devices controller does that. On v2 a
//! BPF program does, which the kernel runs each time that a device is opened.
//!
//! All other devices stay allowed. So does mknod, because containers can't start without it.

use std::{fs::File, io};

use anyhow::{Context, Result, ensure};

use super::{Cgroup, Version};
use crate::{
    machine::gpu::{Device, Devices, Inventory, UNUSED_DEVICE},
    sets::Gpus,
    sys::{
        bpf::{Instruction, Program},
        files, privilege, process,
    },
};

/// Our BPF program's name is this prefix and a hexadecimal mask of the GPUs that it allows:
/// `gpus_0000000005` allows GPUs 0 and 2. So we can learn a job's GPUs from the kernel alone.
const PREFIX: &str = "gpus_";
/// A name has 15 characters. This prefix leaves room for eight GPUs of seven MIG instances each.
const SHORT_PREFIX: &str = "g";
const NAME_LENGTH: usize = 15;

/// Allows the GPUs in `own`, denies all others, and reads the result back. Calling it again is
/// harmless.
pub(super) fn hide(cgroup: &Cgroup, inventory: &Inventory, own: &Gpus) -> Result<()> {
    let denied = inventory.devices_to_deny(own);
    let own = &own.intersection(&with_drivers(inventory).map(|(number, _)| number).collect());
    privilege::with_device_capabilities(|| match cgroup.version {
        Version::V2 => attach(cgroup, &name_for(own)?, &denied),
        _ => {
            for (major, minors) in &denied {
                let rules = minors.iter().map(|minor| rule((*major, minor)));
                cgroup.write_each("devices.deny", rules)?;
            }
            cgroup.write_each(
                "devices.allow",
                inventory.devices_of(own).into_iter().map(rule),
            )
        }
    })?;
    ensure!(
        open_gpus(cgroup, inventory)?.as_ref() == Some(own),
        "{} didn't keep its rule on devices",
        cgroup.path().display()
    );
    Ok(())
}

/// The GPUs that the cgroup's processes can open. `None` if the cgroup has no rule that hides GPUs.
pub(super) fn open_gpus(cgroup: &Cgroup, inventory: &Inventory) -> Result<Option<Gpus>> {
    privilege::with_device_capabilities(|| match cgroup.version {
        Version::V2 => {
            let directory = files::optional(File::open(cgroup.path()), "open", &cgroup.path())?;
            let programs = directory.as_ref().map_or(Ok(Vec::new()), our_programs)?;
            let allowed = programs.iter().filter_map(|(name, _)| gpus_in(name));
            Ok(allowed.reduce(|one, other| one.intersection(&other)))
        }
        _ if cgroup.exists() => probe(cgroup, inventory),
        _ => Ok(None),
    })
}

/// Checks that this kernel can load a device program.
pub fn check_programs_load() -> Result<()> {
    privilege::with_device_capabilities(|| load("trial", &Devices::new()).map(drop))
}

/// The GPUs that have a driver: each GPU's number, and the devices that programs open to compute.
fn with_drivers(inventory: &Inventory) -> impl Iterator<Item = (u32, &[Device])> {
    let gpus = inventory
        .gpus
        .iter()
        .map(|(&number, gpu)| (number, gpu.devices_to_compute()));
    gpus.filter(|(_, devices)| !devices.is_empty())
}

fn rule((major, minor): Device) -> String {
    format!("c {major}:{minor} rw")
}

/// Finds out which GPUs a v1 cgroup allows. v1 doesn't list the devices that a cgroup denies, but
/// it refuses to allow such a device in a child cgroup. So we make a child, and try each GPU there.
fn probe(cgroup: &Cgroup, inventory: &Inventory) -> Result<Option<Gpus>> {
    let below = cgroup.child(format!("probe-{}", process::own_pid()));
    let is_open = |device| match below.write("devices.allow", &rule(device)) {
        Err(error) if is_refusal(&error) => Ok(false),
        written => written.map(|()| true),
    };
    let ask = || {
        let (mut open, mut hides_any) = (Vec::new(), !is_open(UNUSED_DEVICE)?);
        for (number, devices) in with_drivers(inventory) {
            let each = devices.iter().map(|&device| is_open(device));
            match each.collect::<Result<Vec<_>>>()?.iter().all(|&open| open) {
                true => open.push(number),
                false => hides_any = true,
            }
        }
        Ok(hides_any.then(|| open.into_iter().collect()))
    };
    below.make()?;
    let answer = ask();
    below.remove().and(answer)
}

fn is_refusal(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
}

/// Replaces our device program on a v2 cgroup. The new program is attached before the old one is
/// detached, so there is no moment at which all GPUs are open.
fn attach(cgroup: &Cgroup, name: &str, denied: &Devices) -> Result<()> {
    let directory = File::open(cgroup.path())?;
    let earlier = our_programs(&directory)?;
    load(name, denied)?
        .attach(&directory)
        .context("can't attach a device program")?;
    for (_, program) in earlier {
        program
            .detach(&directory)
            .context("can't detach a device program")?;
    }
    Ok(())
}

/// The cgroup's device programs that cpusetctl has attached, with their names.
fn our_programs(cgroup: &File) -> Result<Vec<(String, Program)>> {
    let mut ours = Vec::new();
    for program in Program::attached_to(cgroup).context("can't list device programs")? {
        let name = program.name()?;
        ours.extend(gpus_in(&name).map(|_| (name, program)));
    }
    Ok(ours)
}

fn name_for(gpus: &Gpus) -> Result<String> {
    let has_room = |prefix: &&str| gpus.last() < Some(4 * (NAME_LENGTH - prefix.len()) as u32);
    let prefix = [PREFIX, SHORT_PREFIX].into_iter().find(has_room);
    let prefix = prefix.context("only GPUs below number 56 can be given to jobs")?;
    let mask: u64 = gpus.iter().map(|number| 1 << number).sum();
    Ok(format!(
        "{prefix}{mask:0digits$x}",
        digits = NAME_LENGTH - prefix.len()
    ))
}

fn gpus_in(name: &str) -> Option<Gpus> {
    let digits = name
        .strip_prefix(PREFIX)
        .or(name.strip_prefix(SHORT_PREFIX));
    let mask = u64::from_str_radix(digits.filter(|_| name.len() == NAME_LENGTH)?, 16).ok()?;
    Some((0..u64::BITS).filter(|bit| mask >> bit & 1 == 1).collect())
}

/// Builds and loads a device program that refuses to read or write the devices in `denied`.
///
/// The kernel passes the program three 32-bit words: the kind of access together with the kind of
/// device, the major number, and the minor number. The program returns 1 to allow and 0 to deny.
fn load(name: &str, denied: &Devices) -> Result<Program> {
    const READ_OR_WRITE: u32 = 6 << 16;
    const CHARACTER_DEVICE: u32 = 2;
    const IF_ANY_BIT: u8 = 0x45;
    const IF_NOT: u8 = 0x55;
    const IF_BELOW: u8 = 0xa5;
    const IF_ABOVE: u8 = 0x25;
    let [result, words, access, major, minor] = [0, 1, 2, 3, 4];
    let read = |register, index: i16| Instruction::new(0x61, register, words, 4 * index, 0);
    let skip = |count, test, register, value| Instruction::new(test, register, 0, count, value);
    let answer = |value| Instruction::new(0xb7, result, 0, 0, value);
    let exit = Instruction::new(0x95, 0, 0, 0, 0);

    let mut program = vec![read(access, 0), read(major, 1), read(minor, 2), answer(1)];
    // Allow at once anything but reading or writing a character device.
    for bits in [READ_OR_WRITE, CHARACTER_DEVICE] {
        program.extend([skip(1, IF_ANY_BIT, access, bits), exit]);
    }
    // Deny a device that lies in one of the ranges. Each test that fails skips to the next range.
    for (&number, minors) in denied {
        for &(first, last) in minors.ranges() {
            program.extend([
                skip(4, IF_NOT, major, number),
                skip(3, IF_BELOW, minor, first),
                skip(2, IF_ABOVE, minor, last),
                answer(0),
                exit,
            ]);
        }
    }
    program.push(exit);
    Program::load(name, &program).context("the kernel takes no device program")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_gives_its_gpus_back_and_another_name_gives_none() {
        for list in ["", "0", "1,3-4,39", "0,40,55"] {
            let name = name_for(&list.parse().unwrap()).unwrap();
            assert_eq!(
                (name.len(), gpus_in(&name).unwrap().to_string()),
                (15, list.to_owned())
            );
        }
        assert!(name_for(&Gpus::single(56)).is_err() && gpus_in("sd_devices").is_none());
    }
}
