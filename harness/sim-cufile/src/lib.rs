//! A simulated `libcufile.so.0`, on top of the simulated CUDA driver. It is a test double.
//!
//! It moves the bytes through host memory and refuses what cuFile refuses. Where cuFile's behaviour
//! would be undefined, as when a buffer is freed before it is deregistered, it says so and aborts.
//! It does so too for a call outside the relaxed capture mode, which could spoil a capture.
//! Like cuFile it writes `cufile.log` into the working directory, unless `CUFILE_LOGFILE_PATH` is set.
//!
//! Its limits are small: a batch has up to 16 entries of up to 1 MiB, and ends them last to first.
//! Only one batch may exist. As in cuFile 1.15, a stream call on a buffer that is not registered ends
//! with `EIO` unless its offset is 0, and those on a registered one must not overlap. Nor must two
//! synchronous writes of partial blocks to one `O_DIRECT` file, since cuFile rewrites whole blocks.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIM_CUFILE_TRACE` | a file that gets a line for each call, which starts with the call's name |
//! | `SIM_CUFILE_FAIL` | `CALL:CODE[:NTH]` fails the `NTH` call, or all, with a code of cuFile's or an `errno`. The `CALL` `entry` is a batch's entry, and `result` is a stream call's outcome. |
//! | `SIM_CUFILE_SHORT` | the most bytes that one call or entry moves |
//! | `SIM_CUFILE_VERSION` | what `cuFileGetVersion` gives. Below the default, 2000, the driver needs `/proc/modules` to start. |
//! | `SIM_CUFILE_DIRECT` | if set, the driver reports `nvidia-fs` and a direct path to every file system |

use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// Writes the library into a folder, for `LD_LIBRARY_PATH` or `dlopen`, and returns its path.
pub fn install(folder: &Path) -> io::Result<PathBuf> {
    let path = folder.join("libcufile.so.0");
    fs::write(&path, include_bytes!(concat!(env!("OUT_DIR"), "/libcufile.so.0")))?;
    Ok(path)
}
