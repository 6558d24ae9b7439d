//! What launchers tell their processes through the environment.

use std::{
    env, fmt,
    fs::{self, DirBuilder},
    io,
    ops::RangeInclusive,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::PathBuf,
};

use ferrolane::{Error, ErrorKind, Result};

/// A Slurm step's port lies in this range, below the ports that Linux hands out by itself.
const SLURM_PORTS: std::ops::Range<u32> = 20000..30000;

/// A program that starts the ranks of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LauncherKind {
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    Mpirun,
    /// Slurm's `srun`.
    Srun,
}

impl fmt::Display for LauncherKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Torchrun => "torchrun",
            Self::Mpirun => "mpirun",
            Self::Srun => "srun",
        })
    }
}

/// The names of a launcher's variables. Of each list, the first that is set counts.
struct Variables {
    kind: LauncherKind,
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static str,
}

/// One launcher may run inside another's job and inherit its variables, so the innermost comes
/// first.
const LAUNCHERS: [Variables; 3] = [
    Variables {
        kind: LauncherKind::Torchrun,
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: "LOCAL_RANK",
    },
    Variables {
        kind: LauncherKind::Mpirun,
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    },
    Variables {
        kind: LauncherKind::Srun,
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
    },
];

/// This process's place in a job, as its launcher tells it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// Who started it.
    pub kind: LauncherKind,
    /// Its number in the job.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Its number on this host, by which programs choose their GPU.
    pub local_rank: Option<usize>,
    root_address: RootAddress,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum RootAddress {
    /// All ranks are on this host, and no other job here has this name.
    ThisHost(String),
    /// Rank 0's host and port.
    Network(String, usize),
    Unknown,
}

fn config(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, String)> {
        let value =
            |name| self.0(name).map(|text| text.trim().to_owned()).filter(|it| !it.is_empty());
        names.iter().find_map(|&name| Some((name, value(name)?)))
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        self.first(names).map(|(_, text)| text)
    }

    fn number(&self, names: &[&str]) -> Result<Option<usize>> {
        let parse = |(name, text): (_, String)| {
            text.parse()
                .map_err(|_| config(format!("{name} is `{text}`, which is no whole number")))
        };
        self.first(names).map(parse).transpose()
    }

    fn launcher(&self) -> Result<Option<Launcher>> {
        let is_set = |it: &&Variables| self.text(&[it.rank]).and(self.text(it.size)).is_some();
        let Some(names @ &Variables { kind, .. }) = LAUNCHERS.iter().find(is_set) else {
            return Ok(None);
        };
        // A batch script has a task's variables, but is only one process.
        let in_batch = self.text(&["ENVIRONMENT"]).is_some_and(|it| it == "BATCH");
        if kind == LauncherKind::Srun && in_batch && self.text(&["SLURM_STEP_ID"]).is_none() {
            return Ok(None);
        }
        let (rank, size) =
            (self.number(&[names.rank])?.unwrap_or(0), self.number(names.size)?.unwrap_or(0));
        if rank >= size {
            return Err(config(format!("{} is {rank}, but the job has {size} ranks", names.rank)));
        }
        let root_address = self.root_address(kind, size)?.unwrap_or(RootAddress::Unknown);
        Ok(Some(Launcher {
            kind,
            rank,
            size,
            local_rank: self.number(&[names.local_rank])?,
            root_address,
        }))
    }

    fn root_address(&self, kind: LauncherKind, size: usize) -> Result<Option<RootAddress>> {
        Ok(match kind {
            LauncherKind::Torchrun => {
                let Some(port) = self.number(&["MASTER_PORT"])? else { return Ok(None) };
                match self.number(&["LOCAL_WORLD_SIZE"])? == Some(size) {
                    true => Some(RootAddress::ThisHost(port.to_string())),
                    // The port itself is taken by torchrun's own store.
                    false => self
                        .text(&["MASTER_ADDR"])
                        .map(|host| RootAddress::Network(host, port.saturating_add(1))),
                }
            }
            LauncherKind::Mpirun => {
                let is_local = self.number(&["OMPI_COMM_WORLD_LOCAL_SIZE"])? == Some(size);
                let job = self.text(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
                job.filter(|_| is_local).map(RootAddress::ThisHost)
            }
            LauncherKind::Srun => {
                let Some(job) = self.number(&["SLURM_JOB_ID", "SLURM_JOBID"])? else {
                    return Ok(None);
                };
                let step = self.number(&["SLURM_STEP_ID", "SLURM_STEPID"])?.unwrap_or(0);
                let nodes = self.number(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"])?;
                let hosts = self.text(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]);
                match hosts.filter(|_| nodes != Some(1)) {
                    None => Some(RootAddress::ThisHost(format!("{job}.{step}"))),
                    Some(hosts) => {
                        let offset = job.wrapping_mul(101).wrapping_add(step) % SLURM_PORTS.len();
                        Some(RootAddress::Network(
                            first_host(&hosts),
                            SLURM_PORTS.start as usize + offset,
                        ))
                    }
                }
            }
        })
    }
}

/// Moves a port that we have derived into the first quarter of `ports`. Workers take their ports
/// from the other end. Neighbours stay apart, so the result is never torchrun's own port.
fn confine(port: usize, ports: &RangeInclusive<u16>) -> usize {
    let (first, count) = (usize::from(*ports.start()), (ports.len() / 4).max(2).min(ports.len()));
    first + (port % count + count - first % count) % count
}

/// The first of a list such as `rack[2-3]n[08,11-14],spare`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        host += plain;
        let Some((numbers, after)) = after.strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return host;
        };
        host.extend(numbers.chars().take_while(char::is_ascii_digit));
        rest = after;
    }
}

impl Launcher {
    /// `None` if no launcher started this process.
    pub fn detect() -> Result<Option<Self>> {
        Environment(&|name| env::var(name).ok()).launcher()
    }

    /// Where the job's ranks meet, unless `FERROLANE_GROUP_ROOT` says otherwise.
    ///
    /// A job on one host meets at a Unix socket in a folder that only this user can enter, which
    /// this makes. Across hosts it is the port after `MASTER_PORT` under `torchrun`, and a port
    /// that follows from the step's number on its first host under `srun`.
    pub(crate) fn root(&self, ports: Option<RangeInclusive<u16>>) -> Result<String> {
        match &self.root_address {
            RootAddress::Network(host, port) => {
                let port = ports.map_or(*port, |ports| confine(*port, &ports));
                let is_bare_v6 = host.contains(':') && !host.starts_with('[');
                Ok(if is_bare_v6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
            }
            RootAddress::ThisHost(job) => {
                let job = job.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
                // A socket's path is short, and the end of a job's name tells it from the others.
                let job = &job[job.len().saturating_sub(48)..];
                Ok(format!("unix:{}/{}-{job}", private_folder()?.display(), self.kind))
            }
            RootAddress::Unknown => Err(config(format!(
                "{} does not say where rank 0 is: set FERROLANE_GROUP_ROOT to its HOST:PORT, or \
                 lend the group an all-gather",
                self.kind
            ))),
        }
    }
}

/// It is not under `TMPDIR`, which schedulers set for each task.
fn private_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/tmp/ferrolane-{user}"));
    let made = DirBuilder::new().mode(0o700).create(&folder);
    let found = made
        .or_else(
            |error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) },
        )
        .and_then(|()| fs::symlink_metadata(&folder))
        .map_err(|cause| Error::os(format!("make {}", folder.display()), cause))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        let message = format!(
            "{} is not a folder of this user alone: remove it, or set FERROLANE_GROUP_ROOT",
            folder.display()
        );
        return Err(Error::new(ErrorKind::PermissionDenied, message));
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::{LauncherKind::*, *};

    fn detect(variables: &str) -> Result<Option<Launcher>> {
        let pairs: Vec<_> = variables.split(';').filter_map(|pair| pair.split_once('=')).collect();
        Environment(&|name| pairs.iter().find(|it| it.0.trim() == name).map(|it| it.1.into()))
            .launcher()
    }

    #[test]
    fn each_launcher_gives_a_rank_and_a_root_address() {
        let (here, at) = (
            |job: &str| RootAddress::ThisHost(job.into()),
            |host: &str, port| RootAddress::Network(host.into(), port),
        );
        let slurm = "SLURM_PROCID=2; SLURM_NTASKS=8; SLURM_STEP_NUM_TASKS=3; SLURM_JOB_ID=7; SLURM_STEP_ID=1";
        let mpi = "OMPI_COMM_WORLD_RANK=1; OMPI_COMM_WORLD_SIZE=4; PMIX_NAMESPACE=job@1";
        let torch = "RANK= 5 ; WORLD_SIZE=6\r\n; MASTER_PORT=29500";
        for (variables, expected) in [
            (
                format!("{slurm}; SLURM_STEP_NUM_NODES=1; SLURM_STEP_NODELIST=n1"),
                (Srun, 2, 3, here("7.1")),
            ),
            (format!("{slurm}; SLURM_STEP_NODELIST=n[08-09]"), (Srun, 2, 3, at("n08", 20708))),
            (
                format!("{slurm}; {mpi}; OMPI_COMM_WORLD_LOCAL_SIZE=4"),
                (Mpirun, 1, 4, here("job@1")),
            ),
            (format!("{mpi}; OMPI_COMM_WORLD_LOCAL_SIZE=2"), (Mpirun, 1, 4, RootAddress::Unknown)),
            (
                format!("{slurm}; {mpi}; {torch}; LOCAL_WORLD_SIZE=6"),
                (Torchrun, 5, 6, here("29500")),
            ),
            (
                format!("{torch}; LOCAL_WORLD_SIZE=3; MASTER_ADDR=::1"),
                (Torchrun, 5, 6, at("::1", 29501)),
            ),
        ] {
            let Launcher { kind, rank, size, root_address, .. } =
                detect(&variables).unwrap().unwrap();
            assert_eq!((kind, rank, size, root_address), expected, "{variables}");
        }
        assert_eq!(detect("RANK=3; SLURM_NTASKS=4"), Ok(None));
        assert_eq!(detect("SLURM_PROCID=0; SLURM_NTASKS=4; ENVIRONMENT=BATCH"), Ok(None));
    }

    #[test]
    fn the_root_keeps_to_the_allowed_ports() {
        for (host, port, ports, root) in [
            ("fe80::1%eth0", 29500, None, "[fe80::1%eth0]:29501"),
            ("[::1]", 20000, Some(20000..=20100), "[::1]:20001"),
            ("n1", 29500, Some(20000..=20100), "n1:20001"),
            ("n1", 7, Some(20003..=20102), "n1:20008"),
            ("n1", 20001, Some(20000..=20001), "n1:20000"),
            ("n1", 29500, Some(80..=80), "n1:80"),
        ] {
            let variables = format!("RANK=0; WORLD_SIZE=2; MASTER_ADDR={host}; MASTER_PORT={port}");
            assert_eq!(detect(&variables).unwrap().unwrap().root(ports).unwrap(), root);
        }
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (variables, words) in [
            ("RANK=one; WORLD_SIZE=2", "RANK is `one`"),
            ("SLURM_PROCID=2; SLURM_NTASKS=2", "SLURM_PROCID is 2, but the job has 2 ranks"),
        ] {
            assert!(detect(variables).unwrap_err().to_string().contains(words), "{variables}");
        }
    }

    #[test]
    fn host_lists_are_cut_to_their_first() {
        for (list, first) in
            [("a", "a"), ("a,b[1-2]", "a"), ("rack[2-3]n[08,11-14].x,spare", "rack2n08.x")]
        {
            assert_eq!(first_host(list), first);
        }
    }
}
