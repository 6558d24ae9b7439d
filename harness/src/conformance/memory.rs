//! Memory of any type for the checks, whether or not the transport under test allocates it.

use std::{ptr, sync::Arc};

use ferrolane_uct::{Attachment, Backing, DeviceAccess, Environment, Md, Memory, MemoryType};
use serde::{Deserialize, Serialize};

use crate::{GUARD, Outcome, fail};

/// Who allocated a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Origin {
    /// An `Allocator`. Every transport must take it.
    Library,
    /// The program's heap. A transport may refuse it.
    Heap,
}

/// A range with a guard on both sides.
pub(super) struct Allocation(Attachment);

impl Allocation {
    pub(super) fn with_guards(&self) -> &Memory {
        self.0.memory()
    }
}

/// The part of an allocation, or of its registration, between the guards.
pub(super) fn inside(whole: &Memory) -> Memory {
    whole.part(GUARD, whole.len - 2 * GUARD)
}

/// The domain under test, then the built-in ones.
pub(super) struct Memories(Vec<Arc<dyn Md>>);

impl Memories {
    pub(super) fn new(subject: Arc<dyn Md>, environment: &Environment) -> Self {
        let builtin = ferrolane::builtin_transports();
        let builtin = builtin.iter().filter_map(|transport| transport.open(environment).ok());
        Self([subject].into_iter().chain(builtin).collect())
    }

    /// A range of `len` bytes.
    pub(super) fn allocate(
        &self,
        memory_type: MemoryType,
        origin: Origin,
        len: usize,
    ) -> Outcome<Allocation> {
        let len = len + 2 * GUARD;
        if origin == Origin::Heap {
            let mut words = vec![0u64; len.div_ceil(8)];
            let memory = Memory::host(words.as_mut_ptr() as usize, len, Backing::Foreign);
            return Ok(Allocation(Attachment::new(memory, words)));
        }
        let md = self.0.iter().find(|md| md.caps().allocate.has(memory_type));
        let Some(allocator) = md.and_then(|md| md.allocator()) else {
            return fail(format!("nothing allocates {memory_type} memory"));
        };
        Ok(Allocation(allocator.allocate(memory_type, len, None)?))
    }

    pub(super) fn device_access(&self, memory_type: MemoryType) -> &dyn DeviceAccess {
        let mds = self.0.iter().filter(|md| md.caps().access.has(memory_type));
        mds.filter_map(|md| md.device_access()).next().expect("a built-in transport accesses it")
    }

    /// # Safety
    /// `memory` is live, and nothing writes to it meanwhile.
    pub(super) unsafe fn read(&self, memory: &Memory) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; memory.len];
        // SAFETY: the caller vouches for `memory`, and `bytes` is as long.
        unsafe {
            match memory.memory_type {
                MemoryType::Host => ptr::copy(memory.address as _, bytes.as_mut_ptr(), memory.len),
                device => self.device_access(device).read(memory, &mut bytes)?,
            }
        }
        Ok(bytes)
    }

    /// # Safety
    /// `memory` is live and writable, and nothing else uses it meanwhile.
    pub(super) unsafe fn write(&self, memory: &Memory, bytes: &[u8]) -> Outcome {
        assert_eq!(memory.len, bytes.len());
        // SAFETY: the caller vouches for `memory`, and `bytes` is as long.
        unsafe {
            match memory.memory_type {
                MemoryType::Host => ptr::copy(bytes.as_ptr(), memory.address as _, memory.len),
                device => self.device_access(device).write(bytes, memory)?,
            }
        }
        Ok(())
    }

    /// All of an allocation that no operation is using.
    pub(super) fn contents(&self, allocation: &Allocation) -> Outcome<Vec<u8>> {
        // SAFETY: the allocation is live, and the checks look at memory only between operations.
        unsafe { self.read(allocation.with_guards()) }
    }

    /// Overwrites all of an allocation that no operation is using.
    pub(super) fn fill(&self, allocation: &Allocation, bytes: &[u8]) -> Outcome {
        // SAFETY: as in `contents`.
        unsafe { self.write(allocation.with_guards(), bytes) }
    }
}
