//! `cpusetctl config --suggest`: looks at this node and its server, and prints a settings file.

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::{Controller, Hierarchy},
    machine::{self, Machine, meminfo},
    sys::Deadline,
    text::{self, printable},
};
use cpusetctl_moms::{PbsNode, openpbs::stock_hook};
use cpusetctl_pbs::{
    Flavor, Server, ServerNode,
    access::{self, Access},
};
use cpusetctl_settings::Settings;
use serde_json::json;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::{
    setup,
    suggest::{Facts, Suggestion, suggest},
};

/// The keys that say where things are. The present file's values for them are carried over.
const PLACES: [&str; 6] = [
    "node_name",
    "pbs_home",
    "pbs_bin",
    "cgroup_parent",
    "history_dir",
    "gpus",
];
const WIDTH: usize = 100;

pub fn run(call: &Call, in_json: bool) -> Result<Outcome> {
    let (settings, _) = call.settings_or_defaults();
    let mom = AnyMom::detect(&settings);
    let node = &PbsNode::of(mom.get())?;
    let server = node.mom.server(Deadline::after(settings.client_timeout));

    let home = node.mom.home();
    let (mut text, mut all) = (String::new(), places(&settings));
    // Only root can read the mom's hooks.
    if let Ok(Some(hook)) = stock_hook::manager_of(home, "cpuset") {
        text += &comment(&format!(
            "The hook {hook} manages cpusets here, and these settings mean the same as its config. Install them on every node and on the server's host, and run there: cpusetctl setup --take-over"
        ));
        text += &all.iter().map(paragraph).collect::<String>();
        let lines = setup::openpbs::settings_like(&stock_hook::enabled(home)?, &server)?;
        text += &format!("\n{}\n", lines.join("\n"));
    } else {
        let (machine, listing) = (machine::this_machine()?, server.node(&node.host));
        if let Err(error) = &listing {
            let cause = text::cause(error);
            output::complain(&format!(
                "the server's entry for this node is unknown, so this goes by the hardware alone: {cause}"
            ));
        }
        let facts = facts(node, mom.flavor(), &machine, &server, listing.as_ref().ok())?;
        all.splice(..0, suggest(&facts));
        text += &comment(&heading(&node.host, mom.flavor()));
        text += &all.iter().map(paragraph).collect::<String>();
    }
    match in_json {
        true => output::json(&json!({ "host": node.host, "suggestions": all, "file": text }))?,
        false => output::print(&text)?,
    }
    Ok(Outcome::Fine)
}

fn facts<'a>(
    node: &PbsNode,
    flavor: Flavor,
    machine: &'a Machine,
    server: &Server,
    listing: Option<&'a ServerNode>,
) -> Result<Facts<'a>> {
    let name = listing.map_or(&node.host, |listing| &listing.name);
    let ask_access = || Access::of(&server.attributes()?, name);
    let is_of = |wanted| flavor == wanted && listing.is_some();
    let access = is_of(Flavor::Torque).then(ask_access).and_then(Result::ok);
    let hierarchy = node.hierarchy();
    let obstacle = |controller, check: fn(&Hierarchy) -> Result<()>| match &hierarchy {
        Err(error) => Some(text::cause(error)),
        Ok(hierarchy) => match node.mom.other_manager(controller) {
            Some(other) if hierarchy.has_separate_controllers() => {
                Some(format!("it is left to {other}"))
            }
            _ => check(hierarchy).err().map(|error| text::cause(&error)),
        },
    };
    Ok(Facts {
        machine,
        flavor,
        listing,
        access: access.unwrap_or(Access::Neither),
        operator_command: access::operator_command(name),
        gpus: node.gpus()?.count_with_driver(),
        swap: meminfo::swap_total()?,
        suspends: is_of(Flavor::OpenPbs)
            && server.lends_memory_of_suspended_jobs().unwrap_or(false),
        obstacle_to_limits: obstacle(Controller::Memory, Hierarchy::check_has_memory),
        obstacle_to_hiding: obstacle(Controller::Devices, Hierarchy::check_has_devices),
    })
}

fn places(settings: &Settings) -> Vec<Suggestion> {
    let pairs = settings
        .values()
        .into_iter()
        .zip(Settings::default().values());
    let set = pairs.filter(|(own, default)| PLACES.contains(&own.0) && own != default);
    // A string or a list of strings is spelt alike in JSON and in TOML.
    let lines = Vec::from_iter(set.map(|((key, value), _)| format!("{key} = {value}")));
    let kept = Suggestion {
        lines,
        is_on: true,
        reason: "These are kept from the present settings.".to_owned(),
    };
    Vec::from_iter((!kept.lines.is_empty()).then_some(kept))
}

fn heading(host: &str, flavor: Flavor) -> String {
    let install = match flavor {
        Flavor::Torque => "on each node of this kind, and run cpusetctl setup there",
        Flavor::OpenPbs => {
            "on each node of this kind and on the server's host, and run cpusetctl setup on the server's host"
        }
    };
    format!(
        "Settings that suit {host}. Save them as /etc/cpusetctl.toml {install}. They work as they are, and each setting behind a # is an option. An edit counts from the next job on, so check it at once with cpusetctl config. To see first what they would do to your jobs, add mode = \"observe\", and later run cpusetctl history --harm."
    )
}

fn paragraph(suggestion: &Suggestion) -> String {
    let mark = if suggestion.is_on { "" } else { "#" };
    let lines = suggestion
        .lines
        .iter()
        .map(|line| format!("{mark}{line}\n"));
    format!(
        "\n{}{}",
        comment(&suggestion.reason),
        String::from_iter(lines)
    )
}

/// Wraps `text` as a comment. A qmgr command at its end gets a line to itself, so that it can be pasted.
fn comment(text: &str) -> String {
    let text = printable(text);
    let (prose, command) = text.split_at(text.find("qmgr -c").unwrap_or(text.len()));
    let mut lines = textwrap::wrap(prose.trim_end(), WIDTH);
    lines.extend((!command.is_empty()).then(|| format!("  {command}").into()));
    lines.iter().map(|line| format!("# {line}\n")).collect()
}
