//! Puts, gets and atomics.

use ferrolane::{AtomicOp, Word};

use super::*;
use crate::{request::Outcome, rkey::Rkey, span::Span};

/// An endpoint, a remote address and its key.
type Remote<'a> = (&'a Ep, u64, *const Rkey);

#[inline(always)]
unsafe fn start_copy<const GETS: bool>(
    (ep, address, rkey): Remote<'_>,
    span: Span,
) -> Result<ferrolane::Request> {
    if span.len() == 0 {
        return Ok(ferrolane::Request::all([])?);
    }
    required(rkey.as_ref(), "a remote key")?.access(ep, address, |endpoint, remote| {
        span.lend(ep.worker(), |local| {
            if GETS { endpoint.get(local, remote) } else { endpoint.put(local, remote) }
        })
    })
}

#[inline(always)]
fn follow<T: 'static>(
    (ep, call): (&Ep, Call),
    operation: ferrolane::Request<T>,
    then: impl FnOnce(&Worker, T) -> Result + 'static,
) -> ucs_status_ptr_t {
    let worker = ep.worker();
    if operation.is_done() {
        let result = operation.wait().map_err(|error| ep.blame(error));
        return call.end(worker, result.and_then(|value| then(worker, value)).into());
    }
    ep.note_posted();
    let in_flight = ep.begin(false);
    call.follow_later(worker, operation, |worker, result| {
        Outcome::from(in_flight.end(result).and_then(|value| then(worker, value)))
    })
}

#[inline(always)]
unsafe fn copy<const GETS: bool>(
    ep: *const Ep,
    local: Typed,
    address: u64,
    rkey: *const Rkey,
    param: Param,
) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| match local.contiguous() {
        Some(span) => {
            Ok(follow((ep, call), start_copy::<GETS>((ep, address, rkey), span)?, |_, ()| Ok(())))
        }
        None => copy_scattered::<GETS>((ep, address, rkey), local, call),
    })
}

#[inline(never)]
unsafe fn copy_scattered<const GETS: bool>(
    (ep, mut address, rkey): Remote<'_>,
    local: Typed,
    call: Call,
) -> Result<ucs_status_ptr_t> {
    let Some(pieces) = local.pieces() else {
        let data = if GETS { local.target(ep.worker()) } else { local.source(ep.worker()) }?;
        let (len, operation) =
            (data.span.len(), start_copy::<GETS>((ep, address, rkey), data.span)?);
        return Ok(follow((ep, call), operation, move |worker, ()| data.unpack(worker, len)));
    };
    // If a piece is refused, the request still waits for those that have been started.
    let (mut started, mut result) = (Vec::new(), Ok(()));
    for piece in pieces {
        result = start_copy::<GETS>((ep, address, rkey), piece).map(|it| started.push(it));
        if result.is_err() {
            break;
        }
        address = address.wrapping_add(piece.len() as u64);
    }
    Ok(follow((ep, call), ferrolane::Request::all(started)?, move |_, ()| result))
}

/// The status of an operation that has no request. The next flush waits for it, and has its error.
#[inline(always)]
fn leave<T>(ep: &Ep, started: Result<ferrolane::Request<T>>) -> ucs_status_t {
    match started {
        Ok(operation) if !operation.is_done() => {
            ep.note_posted();
            UCS_INPROGRESS
        }
        _ => status_of(started.and_then(|it| it.wait().map(drop).map_err(|error| ep.blame(error)))),
    }
}

/// Defines the four functions that put, or the four that get.
macro_rules! copies {
    ($gets:literal: $nbx:ident, $nb:ident, $nbi:ident, $blocking:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbx(
            ep: *const Ep,
            buffer: Pointer,
            count: usize,
            address: u64,
            rkey: *const Rkey,
            param: Param,
        ) -> ucs_status_ptr_t {
            copy::<$gets>(ep, typed(buffer, count, param), address, rkey, param)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nb(
            ep: *const Ep,
            buffer: Pointer,
            len: usize,
            address: u64,
            rkey: *const Rkey,
            cb: AnyCallback,
        ) -> ucs_status_ptr_t {
            $nbx(ep, buffer, len, address, rkey, &param(BYTES, cb, 0))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbi(
            ep: *const Ep,
            buffer: *mut u8,
            len: usize,
            address: u64,
            rkey: *const Rkey,
        ) -> ucs_status_t {
            let (_worker, span) = (enter(ep), Span::new(buffer, len, Hint::None));
            leave(&*ep, start_copy::<$gets>((&*ep, address, rkey), span))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            ep: *const Ep,
            buffer: Pointer,
            len: usize,
            address: u64,
            rkey: *const Rkey,
        ) -> ucs_status_t {
            wait((*ep).worker(), $nb(ep, buffer, len, address, rkey, None))
        }
    };
}

copies!(false: ucp_put_nbx, ucp_put_nb, ucp_put_nbi, ucp_put);
copies!(true: ucp_get_nbx, ucp_get_nb, ucp_get_nbi, ucp_get);

/// A word of host or GPU memory.
trait Stored:
    Word + Default + zerocopy::IntoBytes + zerocopy::FromBytes + zerocopy::Immutable + 'static
{
    fn read(worker: &Worker, span: Span) -> Result<Self> {
        let mut word = Self::default();
        span.read(worker, word.as_mut_bytes())?;
        Ok(word)
    }
}

impl Stored for u32 {}
impl Stored for u64 {}

/// Compare-and-swap finds its new value in `reply`, which then gets the old one.
#[inline]
unsafe fn start_atomic<W: Stored>(
    (ep, address, rkey): Remote<'_>,
    (opcode, operand): (c_uint, W),
    reply: Option<Span>,
) -> Result<ferrolane::Request<W>> {
    let op = match opcode {
        UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
        UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
        UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
        UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
        UCP_ATOMIC_OP_SWAP => AtomicOp::Swap(operand),
        UCP_ATOMIC_OP_CSWAP => {
            let new = W::read(ep.worker(), required(reply, "a compare-and-swap's reply buffer")?)?;
            AtomicOp::CompareSwap { expected: operand, new }
        }
        _ => return Err(Failure::invalid(format_args!("{opcode} is no atomic operation"))),
    };
    required(rkey.as_ref(), "a remote key")?
        .access(ep, address, |endpoint, remote| endpoint.atomic(remote, op))
}

#[inline]
unsafe fn atomic<W: Stored>(
    remote: Remote<'_>,
    call: Call,
    (opcode, operand): (c_uint, Span),
    reply: Option<Span>,
) -> Result<ucs_status_ptr_t> {
    let operation = start_atomic(remote, (opcode, W::read(remote.0.worker(), operand)?), reply)?;
    Ok(follow((remote.0, call), operation, move |worker, old| {
        Ok(reply.map_or(Ok(()), |reply| reply.write(worker, old.as_bytes()))?)
    }))
}

fn no_word() -> Failure {
    Failure::invalid("an atomic takes one contiguous element of 4 or 8 bytes")
}

unsafe fn atomic_on(
    ep: *const Ep,
    (opcode, operand): (c_uint, Option<Span>),
    (address, rkey): (u64, *const Rkey),
    param: Param,
) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| {
        let operand = operand.ok_or_else(no_word)?;
        let reply = option!(param.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER);
        let reply = reply.map(|it| Span::new(it.cast(), operand.len(), Hint::None));
        match operand.len() {
            4 => atomic::<u32>((ep, address, rkey), call, (opcode, operand), reply),
            8 => atomic::<u64>((ep, address, rkey), call, (opcode, operand), reply),
            _ => Err(no_word()),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: *const Ep,
    opcode: c_uint,
    buffer: Pointer,
    count: usize,
    address: u64,
    rkey: *const Rkey,
    param: Param,
) -> ucs_status_ptr_t {
    let operand = typed(buffer, count, param).contiguous().filter(|_| count == 1);
    atomic_on(ep, (opcode, operand), (address, rkey), param)
}

/// Its opcodes are those of `ucp_atomic_op_nbx`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: *const Ep,
    opcode: c_uint,
    value: u64,
    result: Pointer,
    size: usize,
    address: u64,
    rkey: *const Rkey,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    let (mut value, mut param) = (value.to_le_bytes(), param(BYTES, cb, 0));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = result;
    let operand = (size <= value.len()).then(|| Span::new(value.as_mut_ptr(), size, Hint::Host));
    atomic_on(ep, (opcode, operand), (address, rkey), &param)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_post(
    ep: *const Ep,
    opcode: c_uint,
    value: u64,
    size: usize,
    address: u64,
    rkey: *const Rkey,
) -> ucs_status_t {
    let (_worker, remote) = (enter(ep), (&*ep, address, rkey));
    let opcode = match opcode {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => return Failure::invalid(format_args!("{opcode} is no atomic operation to post")).0,
    };
    let status = match size {
        4 => leave(&*ep, start_atomic(remote, (opcode, value as u32), None)),
        8 => leave(&*ep, start_atomic(remote, (opcode, value), None)),
        _ => no_word().0,
    };
    status.min(UCS_OK)
}

/// Defines the oldest atomics, which block, for one size of word.
macro_rules! blocking_atomics {
    ($word:ty: $add:ident, $fadd:ident, $swap:ident, $cswap:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $add(
            ep: *const Ep,
            value: $word,
            address: u64,
            rkey: *const Rkey,
        ) -> ucs_status_t {
            ucp_atomic_post(
                ep,
                UCP_ATOMIC_POST_OP_ADD,
                value.into(),
                size_of::<$word>(),
                address,
                rkey,
            )
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $fadd(
            ep: *const Ep,
            value: $word,
            address: u64,
            rkey: *const Rkey,
            old: *mut $word,
        ) -> ucs_status_t {
            fetch((&*ep, address, rkey), (UCP_ATOMIC_OP_ADD, value), old)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $swap(
            ep: *const Ep,
            value: $word,
            address: u64,
            rkey: *const Rkey,
            old: *mut $word,
        ) -> ucs_status_t {
            fetch((&*ep, address, rkey), (UCP_ATOMIC_OP_SWAP, value), old)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $cswap(
            ep: *const Ep,
            expected: $word,
            new: $word,
            address: u64,
            rkey: *const Rkey,
            old: *mut $word,
        ) -> ucs_status_t {
            *old = new;
            fetch((&*ep, address, rkey), (UCP_ATOMIC_OP_CSWAP, expected), old)
        }
    };
}

unsafe fn fetch<W: Stored>(
    (ep, address, rkey): Remote<'_>,
    (opcode, value): (c_uint, W),
    old: *mut W,
) -> ucs_status_t {
    let started = ucp_atomic_fetch_nb(
        ep,
        opcode,
        value.into(),
        old.cast(),
        size_of::<W>(),
        address,
        rkey,
        None,
    );
    wait(ep.worker(), started)
}

blocking_atomics!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
blocking_atomics!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
