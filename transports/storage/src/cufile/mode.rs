//! Whether cuFile has a direct path to a file. Without one it succeeds all the same, through host
//! memory, so its results do not tell.

use ferrolane_uct::{FileMode, OpenFile, Reason, Refusal};
use nix::sys::statfs::fstatfs;

use super::session::Session;

pub(super) const NO_MODULE: &str = "the nvidia-fs module is not loaded";

/// The bits of `CUfileDriverStatusFlags` for NVMe, NVMe-oF, SCSI, ScaleFlux and NVMesh. Bit 11, for
/// NVMe by peer-to-peer DMA, is left out: `cufile.h` has deprecated it.
const BLOCK_DEVICES: u32 = 0b1_1111 << 4;

/// File systems by their magic numbers, and the bits that promise a direct path to them.
const FILE_SYSTEMS: &[(u32, u32)] = &[
    (0xef53, BLOCK_DEVICES),      // ext4
    (0x5846_5342, BLOCK_DEVICES), // XFS
    (0x0bd0_0bd0, 1 << 0),        // Lustre
    (0x1803_1977, 1 << 1),        // WekaFS
    (0x6969, 1 << 2),             // NFS
    (0x4750_4653, 1 << 3),        // GPFS
    (0x1983_0326, 1 << 9),        // BeeGFS
];

/// What keeps this file in compatibility mode, if anything does.
pub(super) fn obstacle(session: &Session, file: &OpenFile) -> Option<&'static str> {
    let supported = session.properties.status_flags;
    let magic = fstatfs(&file.cached).map(|status| status.filesystem_type().0 as u32);
    let has_path = |&(known, bits): &(u32, u32)| magic == Ok(known) && supported & bits != 0;
    if session.properties.nvfs_major_version == 0 {
        Some(NO_MODULE)
    } else if session.compat_is_forced {
        Some("cuFile's own settings force it")
    } else if file.direct.is_none() {
        Some("the file is not open with O_DIRECT")
    } else if !FILE_SYSTEMS.iter().any(has_path) {
        Some("the file system has no direct path")
    } else {
        None
    }
}

pub(super) fn refusal(obstacle: &str) -> Refusal {
    let message = format!("it would only run in compatibility mode, as {obstacle}");
    Refusal::new(Reason::CompatMode, message)
        .with_remedy("set FERROLANE_FILE_BACKEND=cufile to use it all the same")
}

pub(super) fn describe(session: &Session, obstacle: Option<&str>, on_streams: bool) -> FileMode {
    let calls = if on_streams { "stream calls" } else { "synchronous and batch calls" };
    let (name, how) = match obstacle {
        Some(why) => ("compat", format!("in compatibility mode, through host memory, as {why}")),
        None => ("gpudirect", "with GPUDirect Storage".into()),
    };
    FileMode::new(name, format!("cuFile's {calls} {how}"), (session.max_io(), session.max_batch()))
}
