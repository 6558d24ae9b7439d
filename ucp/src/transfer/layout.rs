//! Keeps a transfer's layout, and cuts it into fragments, without allocating.

use crate::{
    Piece,
    base::{Placement, Spares},
    uct::{Indexed, Layout, Span, Strided, View},
    wire::MAX_BLOCKS,
};

pub(super) struct KeptIndices {
    base: usize,
    stride: usize,
    indices: Vec<u32>,
}

/// A [`Layout`] that owns its lists.
pub(super) enum KeptLayout {
    Range(Span),
    Pieces {
        local: Vec<Piece>,
        remote: Vec<Piece>,
    },
    Blocks {
        size: usize,
        local: KeptIndices,
        remote: KeptIndices,
    },
    /// A slice of the target. The local bytes follow each other, as those of a view are counted.
    Strided {
        len: usize,
        local: usize,
        remote: Box<Placement>,
    },
}

impl KeptLayout {
    pub(super) fn new(layout: Layout<'_>, spares: &mut Spares) -> Self {
        match layout {
            Layout::Range(span) => Self::Range(span),
            _ if layout.count() == 1 => Self::Range(layout.span(0)),
            Layout::Pieces { local, remote } => Self::Pieces {
                local: spares.pieces.copy_of(local),
                remote: spares.pieces.copy_of(remote),
            },
            Layout::Blocks { size, local, remote } => {
                let mut keep = |Indexed { base, stride, indices }| KeptIndices {
                    base,
                    stride,
                    indices: spares.indices.copy_of(indices),
                };
                Self::Blocks { size, local: keep(local), remote: keep(remote) }
            }
            Layout::Strided { len, local, remote: Strided { view, skip } } => {
                assert!(*local.view == View::FLAT, "a task counts a view's bytes without the gaps");
                let remote = Box::new(Placement { view: view.clone(), skip });
                Self::Strided { len, local: local.skip, remote }
            }
        }
    }

    pub(super) fn view(&self) -> Layout<'_> {
        fn view(KeptIndices { base, stride, indices }: &KeptIndices) -> Indexed<'_> {
            Indexed { base: *base, stride: *stride, indices }
        }
        match self {
            Self::Range(span) => Layout::Range(*span),
            Self::Pieces { local, remote } => Layout::Pieces { local, remote },
            Self::Blocks { size, local, remote } => {
                Layout::Blocks { size: *size, local: view(local), remote: view(remote) }
            }
            Self::Strided { len, local, remote } => Layout::Strided {
                len: *len,
                local: Strided { view: &View::FLAT, skip: *local },
                remote: Strided { view: &remote.view, skip: remote.skip },
            },
        }
    }

    pub(super) fn recycle(self, spares: &mut Spares) {
        match self {
            Self::Range(_) | Self::Strided { .. } => {}
            Self::Pieces { local, remote } => {
                [local, remote].into_iter().for_each(|pieces| spares.pieces.give(pieces));
            }
            Self::Blocks { local, remote, .. } => {
                [local, remote].into_iter().for_each(|kept| spares.indices.give(kept.indices));
            }
        }
    }
}

/// How far a transfer has been cut.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Cursor {
    /// The bytes so far.
    pub bytes: usize,
    span: usize,
    /// How many bytes of that span.
    within: usize,
}

impl Cursor {
    /// Hands the next spans to `take`, none empty and within both limits, and returns their bytes.
    pub(super) fn cut(
        &mut self,
        layout: Layout<'_>,
        (max_bytes, mut max_spans): (usize, usize),
        mut take: impl FnMut(Span),
    ) -> usize {
        if let Some(rest) = self.rest_of_views(layout, max_bytes) {
            let spans = rest.spans().take(max_spans).inspect(|&span| take(span));
            let bytes: usize = spans.map(|span| span.len).sum();
            self.bytes += bytes;
            return bytes;
        }
        let mut bytes = 0;
        while self.span < layout.count() && bytes < max_bytes && max_spans > 0 {
            let whole = layout.span(self.span);
            let len = (whole.len - self.within).min(max_bytes - bytes);
            if len > 0 {
                take(Span {
                    local: whole.local + self.within,
                    remote: whole.remote + self.within,
                    len,
                });
                (bytes, max_spans) = (bytes + len, max_spans - 1);
            }
            self.within += len;
            if self.within == whole.len {
                (self.span, self.within) = (self.span + 1, 0);
            }
        }
        self.bytes += bytes;
        bytes
    }

    /// Like [`Self::slice`], if that gives several whole blocks.
    pub(super) fn slice_blocks<'a>(
        &mut self,
        layout: Layout<'a>,
        max_bytes: usize,
    ) -> Option<(Layout<'a>, usize)> {
        let are_short =
            matches!(layout, Layout::Blocks { size, .. } if (1..=max_bytes / 2).contains(&size));
        (are_short && self.within == 0 && self.spans_left(layout) > 1)
            .then(|| self.slice(layout, (max_bytes, MAX_BLOCKS)))
    }

    /// The next bytes of a strided layout. It is cut by bytes, since finding a span takes a search.
    #[inline]
    fn rest_of_views<'a>(&self, layout: Layout<'a>, max_bytes: usize) -> Option<Layout<'a>> {
        let Layout::Strided { len, local, remote } = layout else { return None };
        let [local, remote] =
            [local, remote].map(|it| Strided { skip: it.skip + self.bytes, ..it });
        Some(Layout::Strided { len: max_bytes.min(len - self.bytes), local, remote })
    }

    /// The spans that have not been cut to their end.
    pub(super) fn spans_left(&self, layout: Layout<'_>) -> usize {
        layout.count() - self.span
    }

    /// The bytes that are left of the span that is being cut.
    pub(super) fn rest_of_span(&self, layout: Layout<'_>) -> usize {
        match self.rest_of_views(layout, usize::MAX) {
            Some(rest) => rest.span(0).len,
            None => layout.span(self.span).len - self.within,
        }
    }

    /// Like [`Self::cut`], but copies no list: it gives some whole spans, or else a part of one.
    /// They may all be empty. The layout is not strided.
    pub(super) fn slice<'a>(
        &mut self,
        layout: Layout<'a>,
        (max_bytes, max_spans): (usize, usize),
    ) -> (Layout<'a>, usize) {
        let (first, most) = (self.span, max_spans.min(self.spans_left(layout)));
        let mut span = layout.span(first);
        if self.within > 0 || span.len > max_bytes {
            let bytes = self.cut(layout, (max_bytes, 1), |part| span = part);
            return (Layout::Range(span), bytes);
        }
        let (count, bytes) = match layout {
            Layout::Pieces { local, .. } => {
                let ends = local[first..first + most].iter().scan(0, |end, piece| {
                    *end += piece.len;
                    (*end <= max_bytes).then_some(*end)
                });
                ends.fold((0, 0), |(count, _), end| (count + 1, end))
            }
            _ => {
                let count = most.min(max_bytes / span.len);
                (count, count * span.len)
            }
        };
        (self.span, self.bytes) = (first + count, self.bytes + bytes);
        (layout.part(first..first + count), bytes)
    }
}

/// Lays pieces of these lengths side by side from `offset` on.
pub(super) fn pack(pieces: &[Piece], mut offset: usize, packed: &mut Vec<Piece>) {
    for piece in pieces {
        packed.push(Piece::new(offset, piece.len));
        offset += piece.len;
    }
}

/// The indices of blocks that lie side by side.
static IN_ORDER: [u32; MAX_BLOCKS] = {
    let (mut indices, mut n) = ([0; _], 0);
    while n < MAX_BLOCKS {
        (indices[n], n) = (n as u32, n + 1);
    }
    indices
};

/// Pairs at most [`MAX_BLOCKS`] blocks with as many that lie side by side from `base` on.
pub(super) fn pack_blocks(size: usize, remote: Indexed<'_>, base: usize) -> Layout<'_> {
    let local = Indexed { base, stride: size, indices: &IN_ORDER[..remote.indices.len()] };
    Layout::Blocks { size, local, remote }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fragments_pair_the_same_bytes_as_the_whole(
            spans in prop::collection::vec((0..1000usize, 0..1000usize, 0..40usize), 0..30),
            limits in (1..100usize, 1..8usize),
        ) {
            let local: Vec<_> = spans.iter().map(|&(at, _, len)| Piece::new(at, len)).collect();
            let remote: Vec<_> = spans.iter().map(|&(_, at, len)| Piece::new(at, len)).collect();
            let layout = Layout::Pieces { local: &local, remote: &remote };
            let bytes_of = |span: Span| (0..span.len).map(move |at| (span.local + at, span.remote + at));
            let whole: Vec<_> = layout.spans().flat_map(bytes_of).collect();
            let (mut cursor, mut cut) = (Cursor::default(), Vec::new());
            while cursor.bytes < whole.len() {
                let mut fragment = Vec::new();
                let bytes = cursor.cut(layout, limits, |span| fragment.push(span));
                prop_assert!((1..=limits.0).contains(&bytes) && fragment.len() <= limits.1);
                cut.extend(fragment.into_iter().flat_map(bytes_of));
            }
            prop_assert_eq!(cut, whole);
        }

        #[test]
        fn so_do_slices(
            spans in prop::collection::vec((0..1000u32, 0..1000u32, 0..40usize), 1..30),
            limits in (1..100usize, 1..8usize),
        ) {
            let (here, there): (Vec<_>, Vec<_>) = spans.iter().map(|it| (it.0, it.1)).unzip();
            let local: Vec<_> = spans.iter().map(|it| Piece::new(it.0 as usize, it.2)).collect();
            let remote: Vec<_> = spans.iter().map(|it| Piece::new(it.1 as usize, it.2)).collect();
            let side = |indices| Indexed { base: 3, stride: 50, indices };
            let bytes_of = |span: Span| (0..span.len).map(move |at| (span.local + at, span.remote + at));
            for layout in [
                Layout::Pieces { local: &local, remote: &remote },
                Layout::Blocks { size: spans[0].2, local: side(&here), remote: side(&there) },
                Layout::Range(Span { local: 1, remote: 2, len: spans[0].0 as usize }),
            ] {
                let (mut cursor, mut cut) = (Cursor::default(), Vec::new());
                while cursor.bytes < layout.bytes() {
                    let (slice, bytes) = cursor.slice(layout, limits);
                    prop_assert!(bytes == slice.bytes() && bytes <= limits.0);
                    prop_assert!((1..=limits.1).contains(&slice.count()));
                    cut.extend(slice.spans().flat_map(bytes_of));
                }
                prop_assert_eq!(cut, Vec::from_iter(layout.spans().flat_map(bytes_of)));
            }
        }
    }
}
