//! Transports in shared libraries.
//!
//! [`export_plugin!`](crate::export_plugin) puts a Rust transport behind the C table of
//! `include/ferrolane_plugin.h`, and [`Plugin`] makes a transport of such a table. Only C types
//! cross, neither side frees what the other allocated, and no panic gets through.

#[doc(hidden)]
pub mod abi;
mod convert;
#[doc(hidden)]
pub mod export;
mod in_place;
mod load;
mod panics;

pub use load::Plugin;
#[doc(hidden)]
pub use load::log::warn_later;

/// Makes a `cdylib` crate a plugin.
///
/// The expression gives its [`Transport`](crate::Transport), once, when the library is first
/// loaded. The crate's `tracing` events go to the subscriber of the program that loaded it.
///
/// ```
/// # use std::sync::Arc;
/// # use ferrolane_uct::{Environment, Md, Reason, Refusal, Transport};
/// struct Pigeon;
///
/// // SAFETY: it never opens.
/// unsafe impl Transport for Pigeon {
///     fn name(&self) -> &str {
///         "pigeon"
///     }
///
///     fn open(&self, _: &Environment) -> Result<Arc<dyn Md>, Refusal> {
///         Err(Refusal::new(Reason::NoDevice, "the loft is empty"))
///     }
/// }
///
/// ferrolane_uct::export_plugin!(Pigeon);
/// ```
#[macro_export]
macro_rules! export_plugin {
    ($transport:expr $(,)?) => {
        #[cfg(panic = "abort")]
        ::core::compile_error!("a plugin needs `panic = \"unwind\"`, or a panic ends its host");

        #[doc(hidden)]
        #[unsafe(no_mangle)]
        pub extern "C" fn ferrolane_plugin(
            reply: $crate::plugin::abi::flp_reply,
        ) -> *const $crate::plugin::abi::flp_plugin {
            $crate::plugin::export::start(reply, || ::std::boxed::Box::new($transport))
        }
    };
}
