//! What this process holds of the system's resources.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
};

use crate::Outcome;

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// In KiB: private memory and touched shared memory, but no program text.
    pub resident: f64,
    /// In KiB, without what is only reserved, such as a thread's arena.
    pub address_space: f64,
    pub mappings: f64,
    pub descriptors: f64,
}

impl Usage {
    /// It walks the page tables, since the counters of `/proc/self/status` lag.
    pub(crate) fn now() -> Outcome<Self> {
        // What is free in the heap would hide the first growth, and outlast the rest.
        #[cfg(target_env = "gnu")]
        // SAFETY: it has no precondition.
        unsafe {
            nix::libc::malloc_trim(0)
        };
        let descriptors = fs::read_dir("/proc/self/fd")?.count() as f64;
        let mut usage = Self { descriptors, ..Self::default() };
        let (mut is_file, mut is_reserved) = (false, false);
        let (mut smaps, mut line) =
            (BufReader::new(File::open("/proc/self/smaps")?), String::new());
        while smaps.read_line(&mut line)? > 0 {
            let mut words = line.split_ascii_whitespace();
            match (words.next(), words.next()) {
                (Some("Size:"), Some(kib)) if !is_reserved => {
                    usage.address_space += kib.parse::<f64>()?
                }
                (Some("Rss:"), Some(kib)) if !is_file => usage.resident += kib.parse::<f64>()?,
                (Some(first), Some(rights)) if !first.ends_with(':') => {
                    is_reserved = rights.starts_with("---");
                    is_file = line.contains(" /") && !line.contains(" /memfd:");
                    usage.mappings += 1.0;
                }
                _ => {}
            }
            line.clear();
        }
        Ok(usage)
    }

    /// What has been added to this.
    pub(crate) fn growth(self) -> Outcome<Self> {
        let now = Self::now()?;
        Ok(Self {
            resident: now.resident - self.resident,
            address_space: now.address_space - self.address_space,
            mappings: now.mappings - self.mappings,
            descriptors: now.descriptors - self.descriptors,
        })
    }
}
