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

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        memory(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   64 kB\n");

    #[test]
    fn without_a_cgroup_the_machine_decides() {
        assert_eq!(memory_with(&[MACHINE]), Some(64 << 10));
        assert_eq!(memory_with(&[]), None);
    }

    #[test]
    fn the_tightest_ancestor_decides_and_its_cache_counts_as_free() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "100\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "shmem 500\ninactive_file 20\nactive_file 3\n"),
        ];
        assert_eq!(memory_with(&files), Some(123));
    }

    #[test]
    fn a_version_1_container_finds_its_group_at_the_mount_point() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n"),
        ];
        assert_eq!(memory_with(&files), Some(600));
    }
}
