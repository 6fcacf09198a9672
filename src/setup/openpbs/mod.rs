//! Wires OpenPBS, and undoes that, with `qmgr` commands. This runs on the server's host, because
//! only root there may manage hooks. The server sends the hook to every mom.

pub mod rivals;
pub mod scheduler;
pub mod stock_settings;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{files, privilege},
    text,
};
use cpusetctl_moms::{
    PbsMom,
    openpbs::{
        HOOK, OpenPbs, accounting, ended, gpu_figures, named_home, service, sites_epilogue,
        stock_hook, stock_jobs,
    },
    programs::Programs,
};
use cpusetctl_pbs::{MomHome, Server, ServerNode, conf, host_usage, same_host};
use cpusetctl_settings as settings;
use cpusetctl_settings::Settings;

use crate::setup::Change;

const SCRIPT: &str = include_str!("../../../hooks/openpbs/hook.py");
const EVENTS: &str = "execjob_begin,execjob_launch,execjob_attach,execjob_postsuspend,execjob_preresume,\
                          execjob_resize,execjob_end,execjob_abort,exechost_periodic,exechost_startup";
/// The resources that we create, each with its flags. The first three show a job's layout, and the
/// next two how it has ended. Only a mom can set those. `cpusets` holds a node's report.
const RESOURCES: [(&str, &str); 6] = [
    ("cpuset", "r"),
    ("memset", "r"),
    ("gpuset", "r"),
    (host_usage::RESOURCE, "r"),
    (ended::MESSAGES, "r"),
    ("cpusets", "rh"),
];
/// A file in the server's home, with the names of the hooks that `--take-over` has switched off.
const TAKEN_OVER: &str = "cpusetctl-took-over";
/// Earlier releases of OpenPBS lack the events of a suspension, a resume and an abort.
const OLDEST_RELEASE: u32 = 20;
/// Added to the hook's alarm, for starting Python and for a job's output that hangs.
const SPARE_SECONDS: u64 = 10;

/// One `qmgr` command.
struct Step {
    command: String,
    /// The hook's script, if the command imports it.
    input: Option<String>,
}

#[derive(Default)]
pub struct Done {
    /// The commands that were run, or would be, as an admin would type them.
    pub commands: Vec<String>,
    pub changes: Vec<Change>,
    pub notes: Vec<String>,
    /// Why some of the work is not done.
    pub unfinished: Option<anyhow::Error>,
    /// What the admin has to do before anything can be set up. The notes are then a settings file.
    pub next_step: Option<String>,
}

/// Installs or updates our hook. With `takes_over`, the stock hook is also switched off.
pub fn set_up(mom: &OpenPbs, takes_over: bool, dry_run: bool) -> Result<Done> {
    let (server, programs) = (mom.server(mom.settings.start_deadline()), Programs::find()?);
    privilege::check_only_root_can_change(&programs.main).context("nothing was changed")?;
    let home = &servers_home(&mom.home);
    rivals::check_configs(home).context("nothing was changed")?;
    let rivals = stock_hook::enabled(home)?;
    stock_jobs::check_understood(mom.settings).context("nothing was changed")?;
    let same_settings = settings_like(&rivals, &server)?;
    if takes_over {
        rivals::check_vnodes_outlive_take_over(&rivals, mom.settings)
            .context("nothing was changed")?;
    } else if let Some(name) = stock_hook::manager_of(home, "cpuset")? {
        return Ok(Done {
            notes: same_settings,
            next_step: Some(format!(
                "nothing was changed, because the hook {name} manages cpusets. The printed settings mean the same as its config. Put them into {} on every node and here, and then run cpusetctl setup --take-over",
                mom.settings.path.display()
            )),
            ..Done::default()
        });
    }
    let steps = wire(&server, &programs, mom)?;
    check_version(server.attributes()?.get("pbs_version")).context("nothing was changed")?;
    let rivals = rivals.into_iter().filter(|_| takes_over);
    let rivals: Vec<_> = rivals.map(|(name, _)| name).collect();
    let mut done = match rivals.is_empty() {
        true => run(&server, home, &steps, dry_run)?,
        false => take_over(mom, &server, &rivals, steps, dry_run)?,
    };
    if mom.settings.may_hide_gpus() {
        done.changes.extend(scheduler::count_gpus(home, dry_run)?);
    }
    done.notes.extend(same_settings);
    done.notes.push(format!(
        "The server sends the hook to every mom. Each needs {}; one without it confines nothing.",
        programs.main.display()
    ));
    Ok(done)
}

/// Returns the lines of a settings file that means the same as the configs of these stock hooks.
pub fn settings_like(
    rivals: &[(String, serde_json::Value)],
    server: &Server,
) -> Result<Vec<String>> {
    Ok(match rivals.is_empty() {
        true => Vec::new(),
        false => stock_settings::translate_all(rivals, &typed_hosts(server)?),
    })
}

/// The name and the `vntype` of each host that has one.
fn typed_hosts(server: &Server) -> Result<Vec<(String, String)>> {
    let is_typed = |it: &ServerNode| same_host(&it.vnode, &it.name) && !it.vntype.is_empty();
    let typed = server.vnodes()?.into_iter().filter(is_typed);
    Ok(typed.map(|host| (host.name, host.vntype.into())).collect())
}

/// Finds the server's home. `PBS_MOM_HOME` can set the mom's home apart from the server's. The
/// server's home may then be on a shared file system that can hang, so only `setup` reads it.
fn servers_home(mom: &MomHome) -> MomHome {
    let named = conf::path("PBS_HOME").filter(|_| named_home().as_ref() == Some(&mom.path));
    named.map_or_else(|| mom.clone(), MomHome::at)
}

/// Refuses a server that is too old. A version that isn't a number passes, and the server will
/// refuse any event that it lacks.
fn check_version(version: &str) -> Result<()> {
    let release = version
        .split('.')
        .next()
        .and_then(|first| first.parse::<u32>().ok());
    if release.is_none_or(|release| release >= OLDEST_RELEASE) {
        return Ok(());
    }
    Err(ErrorKind::Input.error(
        format!("the server is OpenPBS {version}, which lacks hook events that cpusetctl needs"),
        format!("upgrade to OpenPBS {OLDEST_RELEASE} or later"),
    ))
}

/// Runs `steps`, and switches the hooks in `rivals` off. If anything fails, those hooks are
/// switched on again.
fn take_over(
    mom: &OpenPbs,
    server: &Server,
    rivals: &[String],
    mut steps: Vec<Step>,
    dry_run: bool,
) -> Result<Done> {
    let home = &servers_home(&mom.home);
    // The rivals go off just before the last step, which gives our hook its events. Then no job
    // meets both hooks, and hardly any job meets neither.
    let last = steps.len().saturating_sub(1);
    let switch_off = |name| Step {
        command: format!("set hook {name} enabled = false"),
        input: None,
    };
    steps.splice(last..last, rivals.iter().map(switch_off));
    if !dry_run {
        // The names are written first, so that `--undo` knows them even if this call is killed.
        let mut names = BTreeSet::from_iter(taken_over(home)?);
        names.extend(rivals.iter().cloned());
        let names = Vec::from_iter(names).join("\n");
        files::replace(&home.path.join(TAKEN_OVER), names.as_bytes())?;
    }
    run(server, home, &steps, dry_run).map_err(|error| {
        // The failure can have used up the first deadline, so this takes a new deadline.
        let server = mom.server(mom.settings.start_deadline());
        let switch_on = |name| format!("set hook {name} enabled = true");
        let mut left: Vec<_> = rivals.iter().map(switch_on).collect();
        left.retain(|command| server.qmgr(command, None).is_err());
        if left.is_empty() {
            return error.context(format!("{} is still on", rivals.join(", ")));
        }
        ErrorKind::Node.error(
            format!(
                "the stock hook may be off, so that no job is confined: {}",
                text::cause(&error)
            ),
            for_the_shell(&left),
        )
    })
}

/// `qmgr -c` takes only one command at a time.
fn for_the_shell(commands: &[String]) -> String {
    let calls = commands.iter().map(|it| format!("qmgr -c '{it}'"));
    Vec::from_iter(calls).join("; ")
}

pub fn undo(mom: &OpenPbs, dry_run: bool) -> Result<Done> {
    let server = mom.server(mom.settings.start_deadline());
    let home = &servers_home(&mom.home);
    let mut done = run(
        &server,
        home,
        &unwire(&server, &taken_over(home)?)?,
        dry_run,
    )?;
    if !dry_run {
        files::remove(&home.path.join(TAKEN_OVER))?;
    }
    if mom.settings.reports_size() {
        done.notes.push(
            "Each node keeps the size that it last reported. If that counted cores, give it its threads back with: qmgr -c 'set node NODE resources_available.ncpus=THREADS'".to_owned(),
        );
    }
    Ok(done)
}

fn taken_over(mom: &MomHome) -> Result<Vec<String>> {
    let names = files::read(&mom.path.join(TAKEN_OVER))?.unwrap_or_default();
    Ok(names.split_whitespace().map(str::to_owned).collect())
}

fn run(server: &Server, mom: &MomHome, steps: &[Step], dry_run: bool) -> Result<Done> {
    let file = mom.path.join("cpusetctl-hook.py");
    let (mut failed, mut first_cause) = (Vec::new(), None);
    for step in steps.iter().filter(|_| !dry_run) {
        if let Some(script) = &step.input {
            files::replace(&file, script.as_bytes())?;
        }
        let ran = server.qmgr(&step.command, step.input.as_ref().map(|_| file.as_path()));
        files::remove(&file)?;
        match ran {
            Err(error) if step.command.starts_with("delete resource") => {
                first_cause.get_or_insert(text::cause(&error));
                failed.push(step.command.clone());
            }
            ran => drop(ran?),
        }
    }
    let unfinished = first_cause.map(|cause| {
        ErrorKind::Node.error(
            format!(
                "the hook is gone and jobs run as before, but the server has kept {} of our resources: {cause}",
                failed.len()
            ),
            format!(
                "run setup --undo again once no job has them, even in the history; or without cpusetctl: {}",
                for_the_shell(&failed)
            ),
        )
    });
    let commands = steps
        .iter()
        .filter(|step| !failed.contains(&step.command))
        .map(|step| format!("qmgr -c '{}'", step.command))
        .collect();
    Ok(Done {
        commands,
        unfinished,
        ..Done::default()
    })
}

/// Returns the hook's script, with the path of this program filled in.
pub fn script(programs: &Programs, settings: &Settings) -> Result<String> {
    let mut command = vec![programs.main.clone()];
    if settings.path != Path::new(settings::DEFAULT_PATH) {
        command.extend(["--config".into(), std::path::absolute(&settings.path)?]);
    }
    // A JSON list of strings is also a valid Python list.
    Ok(SCRIPT.replace("[\"@CPUSETCTL@\"]", &serde_json::to_string(&command)?))
}

/// Returns how many seconds the hook may need. With the epilogue event the hook also runs the
/// site's epilogue, which gets as long as the mom would give it.
pub fn alarm(mom: &dyn PbsMom) -> u64 {
    let settings = mom.settings();
    let own = (settings.start_timeout + settings.kill_timeout).as_secs() + SPARE_SECONDS;
    if !needs_epilogue(settings) {
        return own;
    }
    own + sites_epilogue::time_limit(mom.home())
}

/// Only that event comes in time for a job's final figures to reach the server.
fn needs_epilogue(settings: &Settings) -> bool {
    settings.accounting || settings.history
}

pub fn events(settings: &Settings) -> String {
    match needs_epilogue(settings) {
        true => format!("{EVENTS},{}", accounting::EVENT),
        false => EVENTS.to_owned(),
    }
}

/// Returns the commands that the server still needs. A server that is wired already needs none.
fn wire(server: &Server, programs: &Programs, mom: &OpenPbs) -> Result<Vec<Step>> {
    let settings = mom.settings;
    let step = |command| Step {
        command,
        input: None,
    };
    let mut steps = Vec::new();
    // `unwire` leaves these, because sites and their own hooks use the same names. The server would
    // make the first two from a node's report, but as resources that no job uses up.
    let reports_size = settings.reports_size();
    // These are floats, because a `long` that a sister unsets at the job's end becomes 0 on the server.
    let [busy, filled] = gpu_figures::RESOURCES;
    let common = [
        (
            ("ngpus", "long", "nh"),
            reports_size || settings.may_hide_gpus(),
        ),
        (("hpmem", "size", "nh"), reports_size),
        ((busy, "float", "r"), settings.gpu_usage),
        ((filled, "float", "r"), settings.gpu_usage),
    ];
    let needed = common
        .into_iter()
        .filter_map(|(resource, is_needed)| is_needed.then_some(resource));
    let own = RESOURCES.map(|(name, flags)| (name, "string", flags));
    for (name, kind, flags) in own.into_iter().chain(needed) {
        if server.describe(&format!("list resource {name}"))?.is_none() {
            steps.push(step(format!(
                "create resource {name} type={kind},flag={flags}"
            )));
        }
    }
    let (current, script) = (
        server.describe(&format!("list hook {HOOK}"))?,
        script(programs, settings)?,
    );
    if current.is_none() {
        steps.push(step(format!("create hook {HOOK}")));
    }
    let exported = current
        .as_ref()
        .map(|_| {
            server.qmgr(
                &format!("export hook {HOOK} application/x-python default"),
                None,
            )
        })
        .and_then(Result::ok);
    if exported.as_deref().map(str::trim) != Some(script.trim()) {
        steps.push(Step {
            command: format!("import hook {HOOK} application/x-python default"),
            input: Some(script),
        });
    }
    // The events come last, because the hook does nothing until it has an event.
    //
    // `freq` keeps its default of 120 s. Setting `freq` on an enabled hook makes the server run
    // that hook too, until the server restarts.
    //
    // The alarm is never lowered, because another node's settings can need a longer alarm than this
    // host's.
    let alarm_so_far = current
        .as_ref()
        .and_then(|current| current.get("alarm").parse().ok());
    let wanted = [
        (
            "alarm",
            alarm(mom).max(alarm_so_far.unwrap_or(0)).to_string(),
        ),
        ("enabled", "true".to_owned()),
        ("event", events(settings)),
    ];
    for (name, value) in wanted {
        let sorted = |list: &str| {
            list.split(',')
                .map(|item| item.trim_matches(['"', ' ']).to_owned())
                .collect::<BTreeSet<_>>()
        };
        if current
            .as_ref()
            .is_none_or(|current| sorted(current.get(name)) != sorted(&value))
        {
            steps.push(step(format!(
                "set hook {HOOK} {name} = {}",
                if value.contains(',') {
                    format!("\"{value}\"")
                } else {
                    value
                }
            )));
        }
    }
    Ok(steps)
}

/// Returns the commands that remove our hook and resources, and switch the hooks in `taken_over` on
/// again.
fn unwire(server: &Server, taken_over: &[String]) -> Result<Vec<Step>> {
    let mut commands = Vec::new();
    let is_stock_hooks = |name: &str| name == ended::MESSAGES && !taken_over.is_empty();
    let resources = RESOURCES.iter().filter(|(name, _)| !is_stock_hooks(name));
    for object in [format!("hook {HOOK}")]
        .into_iter()
        .chain(resources.map(|(name, _)| format!("resource {name}")))
    {
        if server.describe(&format!("list {object}"))?.is_some() {
            commands.push(format!("delete {object}"));
        }
    }
    for name in taken_over {
        if server.describe(&format!("list hook {name}"))?.is_some() {
            // The stock hook comes back right after our hook has gone, which is the first command.
            commands.insert(
                commands.len().min(1),
                format!("set hook {name} enabled = true"),
            );
        }
    }
    // Once our hook is gone, nothing else would bring back the vnodes that it has taken offline.
    for change in server
        .vnodes()
        .unwrap_or_default()
        .iter()
        .filter_map(|vnode| service::change(vnode, None))
    {
        let vnode = &change.vnode;
        commands.extend(
            change
                .is_offline
                .map(|_| format!("set node {vnode} state -= offline")),
        );
        commands.push(match change.comment.as_str() {
            "" => format!("unset node {vnode} comment"),
            comment => format!(
                "set node {vnode} comment = \"{}\"",
                comment.replace('"', "'")
            ),
        });
    }
    Ok(commands
        .into_iter()
        .map(|command| Step {
            command,
            input: None,
        })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_is_known_to_be_too_old_is_refused() {
        let versions = ["19.1.3", "20.0.1", "23.06.06", "2022.1.0", ""];
        assert_eq!(
            versions.map(|version| check_version(version).is_ok()),
            [false, true, true, true, true]
        );
    }
}
