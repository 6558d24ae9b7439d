//! The transports that are measured, each with the memory that suits it.

use ferrolane::{Buffer, Context, ContextBuilder, Endpoint, MemoryType};

use crate::Outcome;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Route {
    /// The transport that must carry the bytes.
    pub name: &'static str,
    allowed: &'static str,
    /// `None` is the heap.
    memory: Option<MemoryType>,
}

impl Route {
    pub(crate) const SHM: Self =
        Self { name: "shm", allowed: "shm", memory: Some(MemoryType::Host) };
    pub(crate) const TCP: Self = Self { name: "tcp", allowed: "tcp", memory: None };
    const GPU: Self = Self { name: "cuda_ipc", allowed: "all", memory: Some(MemoryType::Cuda) };
    pub(crate) const ALL: [Self; 3] = [Self::SHM, Self::TCP, Self::GPU];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|route| route.name == name)
    }

    pub(crate) fn context(self) -> ContextBuilder {
        let network = if self == Self::TCP { "lo" } else { "" };
        // Which side copies within a shared GPU otherwise changes in the middle of a run.
        let context = Context::builder().set("shared_gpu", "own");
        context.set("tls", self.allowed).set("net_devices", network)
    }

    /// Whether it needs a GPU that this machine lacks, which is then said.
    pub(crate) fn is_missing(self, context: &Context) -> bool {
        let has_gpu = |it: &ferrolane::TransportInfo| it.name == self.name && it.refusal.is_none();
        let is_missing = self == Self::GPU && !context.transports().iter().any(has_gpu);
        if is_missing {
            eprintln!("{} is skipped: there is no GPU", self.name);
        }
        is_missing
    }

    /// A buffer that holds `bytes`.
    pub(crate) fn buffer(self, context: &Context, bytes: Vec<u8>) -> Outcome<Buffer> {
        let Some(memory) = self.memory else { return Ok(context.adopt(bytes)) };
        let buffer = context.alloc(memory, bytes.len())?;
        buffer.write(0, &bytes)?;
        Ok(buffer)
    }

    pub(crate) fn require_carried(self, endpoint: &Endpoint) -> Outcome {
        match endpoint.counters().paths.iter().find(|path| path.transport != self.name) {
            Some(path) => Err(format!("{} carried bytes for {}", path.transport, self.name).into()),
            None => Ok(()),
        }
    }
}

/// Bytes in which no two words are alike, nor like those of another seed.
pub(crate) fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (word, at) in bytes.as_chunks_mut().0.iter_mut().zip(1u64..) {
        *word = (at | (seed as u64) << 40).to_le_bytes();
    }
    bytes
}

pub(crate) fn require_equal(got: &[u8], sent: &[u8]) -> Outcome {
    if got == sent { Ok(()) } else { Err("the bytes that arrived are wrong".into()) }
}
