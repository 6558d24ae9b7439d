//! Files that buffers are read from and written to.

use std::{
    ffi::{c_char, OsStr},
    os::unix::ffi::OsStrExt,
};

use ferrolane::{
    uct::Direction::{self, Get, Put},
    File, FileOptions,
};

use super::{transfer::stride_of, *};
use crate::{
    arguments::{array, c_str, check_flags, memory_type_of, pieces},
    boundary::{create, free, guard, named, report, required},
    order::{in_order, Options},
    pending::start,
};

/// An open file. Any offset and length work, with host and GPU memory.
pub struct fl_file(File);

/// For `fl_file_open`: allows writing too.
pub const FL_FILE_WRITE: u64 = 1;
/// Allows writing, and creates the file if it is missing.
pub const FL_FILE_CREATE: u64 = 2;
/// Allows writing, creates the file, and fails if it exists.
pub const FL_FILE_CREATE_NEW: u64 = 4;
/// Bypasses the page cache.
pub const FL_FILE_DIRECT: u64 = 8;

/// Opens a regular file or a block device. With no flags it is only read, and none truncates it.
#[no_mangle]
pub unsafe extern "C" fn fl_file_open(
    worker: Option<&fl_worker>,
    path: *const c_char,
    flags: u64,
    file: Option<&mut *mut fl_file>,
) -> fl_status {
    create(named!(file), || {
        // SAFETY: the caller lends the text.
        let path = OsStr::from_bytes(unsafe { c_str(named!(path)) }?.to_bytes());
        check_flags(flags, FL_FILE_WRITE | FL_FILE_CREATE | FL_FILE_CREATE_NEW | FL_FILE_DIRECT)?;
        let options = FileOptions::new()
            .write(flags & FL_FILE_WRITE != 0)
            .create(flags & FL_FILE_CREATE != 0)
            .create_new(flags & FL_FILE_CREATE_NEW != 0)
            .direct(flags & FL_FILE_DIRECT != 0);
        required!(worker).0.open_with(path, options).map(fl_file)
    })
}

/// Takes no more operations, and ends when the writes and syncs in flight have. It fails with the
/// first of their errors that nobody has read. The handle must still be freed.
#[no_mangle]
pub extern "C" fn fl_file_close(
    file: Option<&fl_file>,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    start(request, || Ok(required!(file).0.clone().close()))
}

/// Operations in flight keep it open. A write's error that nobody reads becomes a warning.
#[no_mangle]
pub extern "C" fn fl_file_free(file: Option<Box<fl_file>>) {
    free(file);
}

/// Its length, now.
#[no_mangle]
pub extern "C" fn fl_file_size(file: Option<&fl_file>, size: Option<&mut usize>) -> fl_status {
    guard(|| {
        *required!(size) = required!(file).0.size()?;
        Ok(())
    })
}

/// Fills a range of a buffer from the file. A range past the file's end is an error.
#[no_mangle]
pub unsafe extern "C" fn fl_file_read(
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    offset: usize,
    len: usize,
    file_offset: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe { move_range(Get, file, buffer, offset, len, file_offset, options, request) }
}

/// Copies a range of a buffer to the file, and extends that if need be.
#[no_mangle]
pub unsafe extern "C" fn fl_file_write(
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    offset: usize,
    len: usize,
    file_offset: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe { move_range(Put, file, buffer, offset, len, file_offset, options, request) }
}

/// Fills each local piece from the file's piece at the same place in its list.
#[no_mangle]
pub unsafe extern "C" fn fl_file_read_list(
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    local_pieces: *const fl_piece,
    file_pieces: *const fl_piece,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe { move_list(Get, file, buffer, local_pieces, file_pieces, count, options, request) }
}

/// Copies each local piece to the file's piece at the same place in its list.
#[no_mangle]
pub unsafe extern "C" fn fl_file_write_list(
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    local_pieces: *const fl_piece,
    file_pieces: *const fl_piece,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe { move_list(Put, file, buffer, local_pieces, file_pieces, count, options, request) }
}

/// Fills local block `indices[n]` from block `file_indices[n]` of those that `stride` places in the
/// file.
#[no_mangle]
pub unsafe extern "C" fn fl_file_read_blocks(
    file: Option<&fl_file>,
    blocks: Option<&fl_blocks>,
    indices: *const u32,
    stride: *const fl_stride,
    file_indices: *const u32,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe {
        move_blocks(Get, file, blocks, indices, stride, file_indices, count, options, request)
    }
}

/// Copies local block `indices[n]` to block `file_indices[n]` of those that `stride` places in the
/// file.
#[no_mangle]
pub unsafe extern "C" fn fl_file_write_blocks(
    file: Option<&fl_file>,
    blocks: Option<&fl_blocks>,
    indices: *const u32,
    stride: *const fl_stride,
    file_indices: *const u32,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps to the header.
    unsafe {
        move_blocks(Put, file, blocks, indices, stride, file_indices, count, options, request)
    }
}

/// Ends when all earlier writes have, and they and a new file's name are on the disk.
#[no_mangle]
pub extern "C" fn fl_file_sync(
    file: Option<&fl_file>,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    start(request, || Ok(required!(file).0.sync()))
}

/// Tells the backend and mode that this type of memory takes, and why not the others.
#[no_mangle]
pub extern "C" fn fl_file_explain(
    file: Option<&fl_file>,
    memory_type: fl_memory_type,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || required!(file).0.explain(memory_type_of(memory_type)?))
}

#[inline(always)]
unsafe fn move_range(
    direction: Direction,
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    offset: usize,
    len: usize,
    file_offset: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the options.
    start(request, || unsafe {
        let (file, order) = (&required!(file).0, Options::read(options)?.only_order()?);
        let ours = required!(buffer).0.slice(offset, len);
        in_order!(order, file, |it| match direction {
            Put => it.write(ours, file_offset),
            Get => it.read(ours, file_offset),
        })
    })
}

#[inline(always)]
unsafe fn move_list(
    direction: Direction,
    file: Option<&fl_file>,
    buffer: Option<&fl_buffer>,
    local_pieces: *const fl_piece,
    file_pieces: *const fl_piece,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the lists and the options.
    start(request, || unsafe {
        let (file, order) = (&required!(file).0, Options::read(options)?.only_order()?);
        let (buffer, ours) = (&required!(buffer).0, pieces(named!(local_pieces), count)?);
        let theirs = pieces(named!(file_pieces), count)?;
        in_order!(order, file, |it| match direction {
            Put => it.write_list(buffer, ours, theirs),
            Get => it.read_list(buffer, ours, theirs),
        })
    })
}

#[inline(always)]
unsafe fn move_blocks(
    direction: Direction,
    file: Option<&fl_file>,
    blocks: Option<&fl_blocks>,
    indices: *const u32,
    stride: *const fl_stride,
    file_indices: *const u32,
    count: usize,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the lists and the structs.
    start(request, || unsafe {
        let (file, order) = (&required!(file).0, Options::read(options)?.only_order()?);
        let (local, ours) = (&required!(blocks).0, array(named!(indices), count)?);
        let (stride, theirs) = (stride_of(stride)?, array(named!(file_indices), count)?);
        in_order!(order, file, |it| match direction {
            Put => it.write_blocks(local, ours, stride, theirs),
            Get => it.read_blocks(local, ours, stride, theirs),
        })
    })
}
