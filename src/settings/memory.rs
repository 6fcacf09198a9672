//! The settings that limit memory.

use anyhow::{Context, Result};
use toml::de::DeValue as Value;

use super::values::size;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryRules {
    /// `limit_memory`
    pub limits: bool,
    pub default: DefaultMemory,
    /// In bytes, kept from all jobs together.
    pub reserved: u64,
}

/// The limit of a job that states no memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DefaultMemory {
    #[default]
    None,
    /// Its CPUs' share of the jobs' memory.
    Share,
    /// In bytes.
    EachCpu(u64),
}

impl MemoryRules {
    pub fn need_the_controller(self) -> bool {
        self.limits || self.reserved > 0
    }
}

impl DefaultMemory {
    pub(super) fn read(value: &Value) -> Result<Self> {
        let word = value.as_str().unwrap_or("").trim().to_ascii_lowercase();
        Ok(match word.as_str() {
            "none" => Self::None,
            "share" => Self::Share,
            _ => match size(value).context("\"none\", \"share\", or for each CPU")? {
                0 => Self::None,
                bytes => Self::EachCpu(bytes),
            },
        })
    }
}
