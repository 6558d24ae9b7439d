//! Which CUDA driver a case's processes find.

use std::{env, fs, io, path::Path, process::Command};

/// What a case asks for.
#[derive(Clone, Copy)]
pub(crate) enum Driver {
    None,
    Any,
    Simulated { gpus: u32 },
}

impl Driver {
    /// Shown in front of the case's name, where a filter can match it.
    pub(crate) fn tag(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Any => "gpu",
            Self::Simulated { .. } => "sim",
        }
    }

    pub(crate) fn apply(self, command: &mut Command, real: bool, scratch: &Path) -> io::Result<()> {
        match self {
            Self::None => return hide(command, scratch),
            Self::Any if real => {}
            Self::Any => ferrolane_sim_cuda::apply(command, 1),
            Self::Simulated { gpus } => ferrolane_sim_cuda::apply(command, gpus),
        }
        Ok(())
    }
}

/// Makes loading the driver fail, also on a machine that has one: the loader stops at the first
/// file of the right name, and this one is empty.
pub(crate) fn hide(command: &mut Command, scratch: &Path) -> io::Result<()> {
    let folder = scratch.join("no-driver");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("libcuda.so.1"), [])?;
    let others = env::var_os("LD_LIBRARY_PATH").filter(|others| !others.is_empty());
    let folders = [folder].into_iter().chain(others.iter().flat_map(env::split_paths));
    command.env("LD_LIBRARY_PATH", env::join_paths(folders).map_err(io::Error::other)?);
    Ok(())
}

/// Whether this process has loaded a CUDA driver, real or simulated.
pub fn driver_is_loaded() -> io::Result<bool> {
    Ok(fs::read_to_string("/proc/self/maps")?.contains("/libcuda.so"))
}

/// Whether this process runs on the simulated driver. Asking loads the driver.
pub fn driver_is_simulated() -> bool {
    ferrolane_sim_cuda::Simulator::get().is_some()
}
