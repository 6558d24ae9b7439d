//! A transport made of a C table: the host's side of the boundary.
//!
//! It trusts the plugin to keep the header's contract, which is what the `unsafe` blocks here rest
//! on. What a plugin merely describes, such as its names and its capabilities, is checked.

mod channel;
mod endpoint;
mod iface;
mod library;
pub(super) mod log;
mod md;
mod pending;
mod progress;
mod reply;
mod session;

use std::{fmt, path::Path, sync::Arc};

use self::reply::{Reply, read_sized};
use super::{
    abi::*,
    convert::{intern, string},
};
use crate::{Environment, Md, Reason, Refusal, Setting, Transport};

/// The size of the table in the first revision, which every plugin has at least.
const FIRST_SIZE: usize = 280;

/// A transport from a shared library. The library stays loaded for the life of the process.
#[derive(Clone)]
pub struct Plugin {
    name: &'static str,
    aliases: Vec<&'static str>,
    settings: Vec<Setting>,
    /// The plugin's own table, and a copy with nulls for the functions that are newer than it.
    original: usize,
    table: flp_plugin,
}

impl Plugin {
    /// Loads and starts the library at an absolute path, unless this process has done so before.
    ///
    /// # Safety
    /// The library's code runs, and must keep the contract of `ferrolane_plugin.h`. An iface and
    /// its endpoints and channels must be used and dropped by one thread at a time, as a worker
    /// does.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self, Refusal> {
        // SAFETY: the caller vouches for the library.
        unsafe { library::load(path.as_ref()) }
    }

    /// Starts a plugin that is in this process already.
    ///
    /// # Safety
    /// That of [`Self::load`], with `entry` as the library's entry point.
    #[doc(hidden)]
    pub unsafe fn start(
        entry: impl FnOnce(flp_reply) -> *const flp_plugin,
    ) -> Result<Self, Refusal> {
        let mut reply = Reply::default();
        let original = log::directly(|| entry(reply.lend()));
        if original.is_null() {
            let mut refusal = Refusal::from(reply.take_error());
            refusal.message = format!("it did not start: {}", refusal.message);
            return Err(refusal);
        }
        // SAFETY: a table of any version starts with these two.
        let [version, size] = unsafe { original.cast::<[u32; 2]>().read() };
        if version != FLP_VERSION {
            let message =
                format!("it has ABI version {version}, and this program has {FLP_VERSION}");
            return Err(Refusal::new(Reason::WrongVersion, message)
                .with_remedy("build it against this release of Ferrolane"));
        }
        if (size as usize) < FIRST_SIZE {
            return Err(faulty(format!("its table has {size} bytes, and needs {FIRST_SIZE}")));
        }
        // SAFETY: the table is as long as it says, and its name is a C string or null.
        let (table, name) = unsafe {
            let table: flp_plugin = read_sized(original, size as usize);
            (table, intern(&string(table.name)))
        };
        let Reply { aliases, settings, .. } = reply;
        let names = aliases.iter().copied().chain(settings.iter().map(|setting| setting.name));
        names.chain([name]).try_for_each(check_name)?;
        required(table.open, "open")?;
        required(table.open_iface, "open_iface")?;
        required(table.reach, "reach")?;
        if table.progress.is_some() {
            // Without it a worker would fall asleep on work that only `progress` finds.
            required(table.arm, "arm")?;
        }
        Ok(Self { name, aliases, settings, original: original.expose_provenance(), table })
    }
}

fn faulty(message: String) -> Refusal {
    Refusal::new(Reason::Failed, message)
}

fn check_name(name: &str) -> Result<(), Refusal> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain && !matches!(name, "" | "all") {
        return Ok(());
    }
    Err(faulty(format!(
        "{name:?} is no name: use lower-case letters, digits and `_`, but not `all`"
    )))
}

fn required<F>(function: Option<F>, name: &str) -> Result<F, Refusal> {
    function.ok_or_else(|| faulty(format!("the plugin's table lacks `{name}`")))
}

// SAFETY: whoever loaded the library vouched that it keeps the header's contract, which is this
// one.
unsafe impl Transport for Plugin {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[&str] {
        &self.aliases
    }

    fn settings(&self) -> &[Setting] {
        &self.settings
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        md::open(self, environment)
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plugin").field("name", &self.name).finish_non_exhaustive()
    }
}
