//! How much more memory this process can take before the kernel kills something.
//!
//! Shared memory is charged as it is touched, and the kernel answers a shortage with the OOM
//! killer, not with an error. So we look first.

use std::{fs, path::Path};

/// Where one version of cgroups keeps its figures.
struct Hierarchy {
    mount: &'static str,
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The rows of `memory.stat` that count towards the usage but can be reclaimed.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The bytes left on the machine and in each enclosing cgroup, whichever is least, as the file
/// system under `root` tells it.
pub(crate) fn memory(root: &Path) -> Option<usize> {
    let machine = row(&read(root, "proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = read(root, "proc/self/cgroup");
    HIERARCHIES.iter().filter_map(|hierarchy| hierarchy.least(root, &groups)).chain(machine).min()
}

impl Hierarchy {
    fn least(&self, root: &Path, groups: &str) -> Option<usize> {
        let group = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == self.controller).then_some(path)
        })?;
        // A container may see its own group at the mount point, which is the last ancestor.
        let mount = root.join(self.mount);
        Path::new(group).ancestors().filter_map(|group| self.left_in(&mount.join(group))).min()
    }

    fn left_in(&self, group: &Path) -> Option<usize> {
        let number = |name| read(group, name).trim().parse::<usize>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = read(group, "memory.stat");
        let cache = self.cache.iter().filter_map(|name| row(&stat, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

/// A file that is missing sets no limit.
fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default()
}

fn row(table: &str, name: &str) -> Option<usize> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}
