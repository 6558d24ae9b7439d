//! One rank's arguments to an operation, and their checks.

use ferrolane::{Buffer, Error, ErrorKind, Piece, Result, Slice, Stream};

use crate::{error::invalid, exchange::Exchange};

/// The scratch memory of an operation. All ranks make the same choice.
///
/// A `&Buffer` or a [`Slice`] converts to [`Workspace::Buffer`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Workspace<'a> {
    /// The group's own, which grows when an operation needs it to. On a GPU such operations run one
    /// after another on a stream of the group, and cannot be captured.
    Auto,
    /// Memory of the same kind as the data, which overlaps neither input nor output. Operations
    /// that share no memory can run side by side on different streams.
    Buffer(Slice<'a>),
}

impl<'a, T: Into<Slice<'a>>> From<T> for Workspace<'a> {
    fn from(memory: T) -> Self {
        Self::Buffer(memory.into())
    }
}

/// As the caller gave them.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    pub input: Slice<'a>,
    pub output: Slice<'a>,
    pub workspace: Workspace<'a>,
    pub stream: Option<Stream>,
}

impl<'a> Arguments<'a> {
    pub(crate) fn new(
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        workspace: impl Into<Workspace<'a>>,
        stream: Option<Stream>,
    ) -> Self {
        Self { input: input.into(), output: output.into(), workspace: workspace.into(), stream }
    }
}

pub(crate) fn address(buffer: &Buffer) -> usize {
    buffer.as_ptr() as usize
}

/// The bytes of a buffer that an operation uses.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    pub len: usize,
}

impl<'a> Span<'a> {
    pub(crate) fn whole(buffer: &'a Buffer) -> Self {
        Self { buffer, offset: 0, len: buffer.len() }
    }

    fn of(name: &str, slice: Slice<'a>, needed: usize) -> Result<Self> {
        let buffer = slice.buffer().ok_or_else(|| invalid(format!("the {name} is no buffer")))?;
        if !buffer.is_contiguous() {
            return Err(invalid(format!(
                "the {name} is not C-contiguous; copy it, or describe its gaps and its order of \
                 axes with a field's padding and layout, or with pieces"
            )));
        }
        let Piece { offset, len } = slice.piece();
        let message = if offset.checked_add(len).is_none_or(|end| end > buffer.len()) {
            format!("the {name}, {len} bytes at offset {offset}, leaves its {buffer:?}")
        } else if len < needed {
            format!("the {name} is too small: it has {len} bytes, and needs {needed}")
        } else {
            return Ok(Self { buffer, offset, len: needed });
        };
        Err(Error::new(ErrorKind::OutOfRange, message))
    }

    fn writable(self) -> Result<Self> {
        self.buffer.write(0, &[]).map(|()| self)
    }

    pub(crate) fn address(self) -> usize {
        address(self.buffer) + self.offset
    }

    pub(crate) fn slice(self, offset: usize, len: usize) -> Slice<'a> {
        self.buffer.slice(self.offset + offset, len)
    }

    pub(crate) fn to_vec(self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.buffer.read(self.offset, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.address() + span.len;
        self.address().max(other.address()) < end(self).min(end(other))
    }
}

/// One of an operation's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Input,
    Output,
    Workspace,
}

#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    pub input: Span<'a>,
    pub output: Span<'a>,
    /// `None` until the automatic one has been filled in, which it is only if it is long enough.
    pub workspace: Option<Span<'a>>,
}

impl<'a> Buffers<'a> {
    /// An input and an output with no workspace, each of just the length that is given with it. One
    /// whose length is 0 is ignored, unless both are.
    pub(crate) fn exact(input: (Slice<'a>, usize), output: (Slice<'a>, usize)) -> Result<Self> {
        let span = |name, (slice, needed): (Slice<'a>, usize)| match slice.piece().len {
            len if len > needed && needed > 0 => {
                Err(invalid(format!("the {name} has {len} bytes, but must have {needed}")))
            }
            _ => Span::of(name, slice, needed),
        };
        let (input, output) = match (input.1, output.1) {
            (0, 1..) => {
                let output = span("output", output)?.writable()?;
                (Span { len: 0, ..output }, output)
            }
            (0, 0) if input.0.buffer().is_none() => {
                (span("output", output)?, span("output", output)?)
            }
            (_, 0) => span("input", input).map(|input| (input, Span { len: 0, ..input }))?,
            _ => (span("input", input)?, span("output", output)?.writable()?),
        };
        Ok(Self { input, output, workspace: None })
    }

    /// Like [`Self::exact`], but each may be longer than the length that is given with it.
    pub(crate) fn at_least(input: (Slice<'a>, usize), output: (Slice<'a>, usize)) -> Result<Self> {
        let input = Span::of("input", input.0, input.1)?;
        let output = Span::of("output", output.0, output.1)?.writable()?;
        Ok(Self { input, output, workspace: None })
    }

    /// With their names. One that no byte is needed of may be of any memory type, and is left out.
    pub(crate) fn in_use(self) -> impl Iterator<Item = (&'static str, Span<'a>)> {
        let workspace = self.workspace.map(|span| ("workspace", span));
        let all = [("input", self.input), ("output", self.output)].into_iter().chain(workspace);
        all.filter(|(_, span)| span.len > 0)
    }

    pub(crate) fn slice(self, range: Option<(Place, Piece)>) -> Slice<'a> {
        let Some((place, piece)) = range else { return Slice::EMPTY };
        let span = match place {
            Place::Input => self.input,
            Place::Output => self.output,
            Place::Workspace => self.workspace.expect("a plan that uses a workspace has one"),
        };
        span.slice(piece.offset, piece.len)
    }

    /// Whether they are on a GPU; `None` if none is in use.
    pub(crate) fn check_memory(
        self,
        element_size: usize,
        stream: Option<Stream>,
    ) -> Result<Option<bool>> {
        let Some((first_name, first)) = self.in_use().next() else { return Ok(None) };
        let one = first.buffer.memory_type();
        for (name, span) in self.in_use() {
            let other = span.buffer.memory_type();
            if other.is_host() != one.is_host() {
                return Err(invalid(format!(
                    "the {first_name} is {one} memory, but the {name} is {other} memory"
                )));
            }
            if !one.is_host() && !span.address().is_multiple_of(element_size) {
                let message =
                    format!("the {name} is not aligned to its {element_size}-byte elements");
                return Err(invalid(message));
            }
        }
        if one.is_host() && stream.is_some() {
            return Err(invalid("a stream was given, but the buffers are host memory"));
        }
        Ok(Some(!one.is_host()))
    }
}

/// An exchange on buffers that have been checked to suit it.
pub(crate) struct Job<'a> {
    pub exchange: Exchange,
    pub buffers: Buffers<'a>,
    /// What is received must wait in the workspace until all has been sent.
    pub in_place: bool,
    /// `None` if this rank has nothing to send or receive.
    pub on_gpu: Option<bool>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(exchange: Exchange, arguments: Arguments<'a>) -> Result<Self> {
        let Buffers { input, output, .. } = Buffers::at_least(
            (arguments.input, exchange.input_len),
            (arguments.output, exchange.output_len),
        )?;
        let workspace = match arguments.workspace {
            Workspace::Auto => None,
            Workspace::Buffer(slice) => {
                Some(Span::of("workspace", slice, exchange.workspace_len)?.writable()?)
            }
        };
        if workspace.is_some_and(|span| span.overlaps(input) || span.overlaps(output)) {
            return Err(invalid("the workspace overlaps the input or the output"));
        }
        let buffers = Buffers { input, output, workspace };
        let on_gpu = buffers.check_memory(exchange.element_size, arguments.stream)?;
        let in_place = exchange.may_overwrite_input && input.overlaps(output);
        Ok(Self { exchange, buffers, in_place, on_gpu })
    }
}
