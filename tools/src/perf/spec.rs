//! The tests, and the shape of one run.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::{
    cli::{MemoryPair, Usage},
    memory::Allocator,
};

const MAX_WINDOW: usize = 1 << 16;
const MAX_BLOCKS: usize = 1 << 24;
/// A list's buffers hold this many blocks for each one that a transfer moves.
const BLOCKS_PER_MOVED: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub(crate) enum Test {
    #[value(alias = "ucp_put_bw")]
    PutBw,
    #[value(alias = "ucp_put_lat")]
    PutLat,
    GetBw,
    #[value(aliases = ["ucp_get", "get"])]
    GetLat,
    ListPut,
    ListGet,
    Launch,
    TagBw,
    TagLat,
    #[value(alias = "ucp_am_bw")]
    AmBw,
    #[value(alias = "ucp_am_lat")]
    AmLat,
    #[value(alias = "ucp_fadd")]
    Fadd,
    #[value(alias = "ucp_cswap")]
    Cswap,
    SignalLat,
    Transpose,
    Halo,
    FileRead,
    FileWrite,
}

impl Test {
    pub(super) fn is_bandwidth(self) -> bool {
        matches!(self, Self::PutBw | Self::GetBw | Self::TagBw | Self::AmBw)
    }

    pub(super) fn is_ping_pong(self) -> bool {
        matches!(self, Self::PutLat | Self::TagLat | Self::AmLat | Self::SignalLat)
    }

    /// Whether a group runs it, and not a client with its peer.
    pub(super) fn is_collective(self) -> bool {
        matches!(self, Self::Transpose | Self::Halo)
    }

    pub(super) fn is_list(self) -> bool {
        matches!(self, Self::ListPut | Self::ListGet)
    }

    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::Fadd | Self::Cswap)
    }

    pub(super) fn is_file(self) -> bool {
        matches!(self, Self::FileRead | Self::FileWrite)
    }

    /// Whether the bytes flow from the peer to the client.
    pub(super) fn is_get(self) -> bool {
        matches!(self, Self::GetBw | Self::GetLat | Self::ListGet)
    }

    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::TagBw | Self::TagLat | Self::AmBw | Self::AmLat)
    }

    /// Whether the peer runs a loop of its own.
    pub(super) fn is_two_sided(self) -> bool {
        self.is_message() || self.is_ping_pong()
    }

    /// Whether its loop depends on what the buffers hold at the start.
    pub(super) fn reads_buffers(self) -> bool {
        self.is_atomic() || self == Self::PutLat
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One test at one size. Both sides derive their buffers from it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(super) test: Test,
    /// The bytes of one operation, or of one block of a list.
    pub(super) size: usize,
    pub(super) blocks: usize,
    pub(super) window: usize,
    /// The ranges that the operations in flight take in turn: one each, or one for all.
    pub(super) slots: usize,
    /// As the client sees it.
    pub(super) memory: MemoryPair,
    pub(super) alloc: Allocator,
}

impl Spec {
    /// Refuses what cannot be run. The other methods rely on this having passed.
    pub(crate) fn check(&self) -> Result<(), Usage> {
        let Self { test, size, blocks, window, slots, .. } = *self;
        let fault = if test.is_collective() {
            format!("{test} needs a group")
        } else if size == 0 {
            "a size must be at least 1 byte".into()
        } else if test.is_atomic() && size != 4 && size != 8 {
            format!("{test} works on 4 or 8 bytes, not {size}")
        } else if test == Test::SignalLat && size != 8 {
            format!("{test} moves a signal's 8 bytes, not {size}")
        } else if !(1..=MAX_WINDOW).contains(&window) {
            format!("the window must be from 1 to {MAX_WINDOW}, not {window}")
        } else if window > 1 && (test.is_ping_pong() || test.is_list()) {
            format!("{test} has one transfer in flight, so its window is 1")
        } else if slots != window && (slots != 1 || test.is_atomic()) {
            format!("{test} needs a range for each operation in flight, so it takes no --reuse")
        } else if !(1..=MAX_BLOCKS).contains(&blocks) {
            format!("--blocks must be from 1 to {MAX_BLOCKS}, not {blocks}")
        } else if blocks > 1 && !test.is_list() {
            format!("--blocks goes with list_put and list_get, not with {test}")
        } else if self.footprint() > isize::MAX as usize {
            format!("the buffers for {test} at {size} bytes would not fit in an address space")
        } else {
            return Ok(());
        };
        Err(Usage(fault))
    }

    /// The bytes that one operation moves.
    pub(super) fn bytes(&self) -> usize {
        self.size * self.blocks
    }

    /// How many ranges of `size` bytes a target has.
    pub(super) fn target_slots(&self) -> usize {
        if self.test.is_list() { self.blocks * BLOCKS_PER_MOVED } else { self.slots }
    }

    /// `put_lat` takes turns between two sources, whose last bytes differ.
    pub(super) fn source_slots(&self) -> usize {
        if self.test == Test::PutLat { 2 } else { self.target_slots() }
    }

    /// The bytes of one side's buffers.
    pub(crate) fn footprint(&self) -> usize {
        let both = if self.test.is_ping_pong() { self.source_slots() } else { 0 };
        self.size.saturating_mul(self.target_slots() + both)
    }
}
