//! Buffers that are views of other buffers: arrays with gaps, turned axes or negative strides.

use crate::{
    Buffer, Error, ErrorKind, Piece, Result,
    base::check_range,
    memory::Storage,
    uct::{Axis, View},
};

impl Buffer {
    /// Makes a buffer of an N-dimensional array that lies in this one, with no copy.
    ///
    /// The item at index `[i, j, ..]` has `item_size` bytes, and starts at
    /// `offset + i * strides[0] + j * strides[1] + ..`. Strides are in bytes, and may be negative.
    ///
    /// The view's bytes are those of its items in C order, with the last index varying fastest. Its
    /// length, and every offset in it, counts only those. So it serves wherever a buffer does, and no
    /// operation on it touches the gaps. A view whose items overlap, as with a stride of 0, can only
    /// be read. It may have 16 axes, after adjacent ones have been merged. A transfer between two
    /// views of one buffer is refused unless, along some axis, they are apart or interleaved.
    ///
    /// Keep a view that you send often, because the receiver maps each new one again. On a GPU,
    /// [`read`](Self::read) and [`write`](Self::write) call the driver once for each contiguous run,
    /// and so does a copy between two GPUs of one process that have no peer access.
    ///
    /// ```
    /// use ferrolane::Context;
    ///
    /// let matrix = Context::new()?.adopt(b"abcdef".to_vec()); // two rows of three
    /// let transposed = matrix.view(0, 1, &[3, 2], &[1, 3])?;
    /// assert_eq!(transposed.to_vec()?, b"adbecf");
    /// # Ok::<(), ferrolane::Error>(())
    /// ```
    pub fn view(
        &self,
        offset: usize,
        item_size: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Buffer> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidArgument, message));
        if shape.len() != strides.len() {
            let (axes, strides) = (shape.len(), strides.len());
            return invalid(format!("the view has {axes} axes but {strides} strides"));
        } else if self.0.is_view() {
            return invalid(
                "the buffer is a view itself; make views of the buffer under it".into(),
            );
        }
        self.0.require_allocated()?;
        let axes = shape.iter().zip(strides).rev().map(|(&len, &stride)| Axis { len, stride });
        let view = View::new(offset, item_size, axes)?;
        let extent = view.extent();
        check_range("buffer", Piece::new(extent.start, extent.len()), self.len())
            .map_err(|error| error.context("the view's extent"))?;
        Ok(self.with_watched_storage(Storage::view_of(&self.0, view)))
    }

    /// Whether its bytes lie side by side and in order from [`as_ptr`](Self::as_ptr) on. Only a
    /// [view](Self::view) can lack that.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.0.placement().is_none_or(|it| it.view.axes().is_empty())
    }
}
