//! The lines that set a running job's `resources_used` and its tasks' variables.

use anyhow::Result;
use cpusetctl_linux::{
    sets::{Cpus, Gpus, Mems},
    ticket::STORE,
};
use cpusetctl_node::{
    history::measure::{self},
    store::Record,
};
use cpusetctl_pbs::{JobId, parse_size, report::Report};
use serde_json::json;

use crate::openpbs::{accounting, gpu_figures};

use super::{Event, Hook};

impl Hook<'_> {
    /// The mom takes `vmem` for address space, which for many programs is far more than they use.
    /// It sets `RLIMIT_AS` to a job's `vmem`, and kills a job whose `resources_used.vmem` is above it.
    /// With `limit_memory` and `accounting`, the cgroup's limit and figures replace both.
    pub(super) fn replace_moms_measure(
        &self,
        id: &JobId,
        record: &Record,
        answer: &mut String,
    ) -> Result<()> {
        let has_vmem = self.vnodes.exec_vnode.contains(":vmem=");
        if !(has_vmem && record.placement.memory_limit.is_some() && self.gives_final_figures()) {
            return Ok(());
        }
        if self.event == Event::Begin {
            self.publish_usage(id, true, answer)?;
        } else if self.event == Event::Launch && self.sets_sizes {
            let pvmem = self.pvmem.map(parse_size).transpose()?;
            *answer += &format!("rlimit as {}\n", pvmem.map_or(-1, i128::from));
        }
        Ok(())
    }

    fn gives_final_figures(&self) -> bool {
        self.node.settings.accounting && accounting::has_event(self.node.mom.home())
    }

    pub(super) fn gives_gpu_figures(&self) -> bool {
        self.node.settings.gpu_usage
            && self.sets_sizes
            && gpu_figures::are_defined(self.node.mom.home())
    }

    /// Publishes the layout that an event has left in a job's record. A task that is being launched
    /// also gets the job's variables.
    pub(super) fn publish_record(&self, id: &JobId, record: &Record, answer: &mut String) {
        let layout = &record.placement.layout;
        let chunks = self.vnodes.chunks().unwrap_or_default();
        let job_has_gpus = chunks.iter().any(|chunk| chunk.ngpus > 0);
        *answer += &self.layout_lines(id, &layout.cpus, &layout.mems);
        *answer += &self.gpu_line(id, record.only_gpus(), job_has_gpus);
        if self.event == Event::Launch {
            *answer += &self.variable_lines(id);
        }
    }

    /// Publishes what the kernel gives each of the mom's jobs, and what each has used so far.
    pub(super) fn publish_jobs(
        &self,
        report: &Report,
        moms_jobs: &[JobId],
        answer: &mut String,
    ) -> Result<()> {
        let (will_get_final_figures, gives_gpu_figures) =
            (self.gives_final_figures(), self.gives_gpu_figures());
        for job in &report.jobs {
            if moms_jobs.contains(&job.id) && !job.cpus.is_empty() && !job.flags.not_ready {
                *answer += &self.layout_lines(&job.id, &job.cpus, &job.mems);
                *answer += &self.gpu_line(&job.id, job.gpus.as_ref(), false);
                if will_get_final_figures {
                    self.publish_usage(&job.id, true, answer)?;
                }
                if gives_gpu_figures && job.gpus > Some(Gpus::default()) {
                    let job = self.node.get(&job.id)?;
                    let so_far = measure::so_far(self.node, &job, Default::default());
                    *answer += &gpu_figures::lines(&so_far, job.record.as_ref());
                }
            }
        }
        Ok(())
    }

    /// With the setting `accounting`, publishes what the job has used so far.
    pub(super) fn publish_usage(
        &self,
        id: &JobId,
        may_be_killed: bool,
        answer: &mut String,
    ) -> Result<()> {
        if self.node.settings.accounting {
            let job = self.node.get(id)?;
            let usage = job.read_usage()?;
            *answer += &accounting::lines(id, job.record.as_ref(), usage, may_be_killed);
        }
        Ok(())
    }

    /// The lines that set the job's variables for a task. With the hook of release 1.0.1, setting
    /// any variable makes the mom log the task's whole environment. So that hook is given only the
    /// variable that a job with hidden GPUs needs.
    fn variable_lines(&self, id: &JobId) -> String {
        let ticket = self.node.store.ticket(id).unwrap_or_default();
        ticket
            .variables(STORE, id.as_str())
            .into_iter()
            .filter(|(name, _)| self.hides_environment || *name == "CUDA_VISIBLE_DEVICES")
            .map(|(name, value)| format!("env {name} {value}\n"))
            .collect()
    }

    /// The line that sets the job's `gpuset`. If the job has GPUs on any host, every host sets the
    /// resource, even to nothing. The reason is that the job's first node drops its sisters' values
    /// of a resource that it hasn't set itself.
    fn gpu_line(&self, id: &JobId, here: Option<&Gpus>, job_has_gpus: bool) -> String {
        match here.filter(|gpus| !gpus.is_empty() || job_has_gpus) {
            Some(gpus) => format!("{id} gpuset {}\n", json!({ &self.node.host: gpus })),
            None if job_has_gpus => format!("{id} gpuset {{}}\n"),
            None => String::new(),
        }
    }

    /// The lines that set the job's `cpuset` and `memset`. Each value is a JSON object such as
    /// `{"n1":"0-3"}`, because the job's first node merges such objects from all the job's hosts. A
    /// plain string would be lost.
    fn layout_lines(&self, id: &JobId, cpus: &Cpus, mems: &Mems) -> String {
        let host = &self.node.host;
        format!(
            "{id} cpuset {}\n{id} memset {}\n",
            json!({ host: cpus }),
            json!({ host: mems })
        )
    }
}
