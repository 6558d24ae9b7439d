//! The header compiles, and what has been released of it stays where it is.

use std::{mem::offset_of, path::Path, process::Command};

use ferrolane::uct::plugin::abi::*;
use ferrolane_harness::{Outcome, Suite, cases};

const UCT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../uct");

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [compiles_as_c_and_cpp, the_first_revision_stays_in_place]);
    cases!(suite, [the_first_revision_keeps_its_constants_and_functions]);
}

fn compiles_as_c_and_cpp() -> Outcome {
    for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")] {
        let status = Command::new(compiler)
            .args([standard, "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-include"])
            .arg(Path::new(UCT).join("include/ferrolane_plugin.h"))
            .args(["-x", language, "/dev/null"])
            .status()?;
        assert!(status.success(), "as {language}");
    }
    Ok(())
}

fn the_first_revision_keeps_its_constants_and_functions() -> Outcome {
    let status = Command::new("cc")
        .args(["-std=c11", "-fsyntax-only", "-I"])
        .arg(Path::new(UCT).join("include"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/c/first_revision.c"))
        .status()?;
    assert!(status.success());
    Ok(())
}

/// Checks each member's offset, and the size: `==` for a fixed struct, `>=` for one that may grow.
macro_rules! layout {
    ($($name:ident $relation:tt $size:literal: $($member:ident $offset:literal),+;)+) => {$(
        assert!(size_of::<$name>() $relation $size, stringify!($name));
        $(assert_eq!(offset_of!($name, $member), $offset, stringify!($name.$member));)+
    )+};
}

/// Checks that a table's functions follow each other from this offset on.
macro_rules! functions {
    ($name:ident from $first:literal: $($member:ident)+) => {
        let offsets = [$(offset_of!($name, $member)),+];
        assert!(offsets.into_iter().eq(($first..).step_by(8).take(offsets.len())), "{offsets:?}");
    };
}

/// Plugins that have been built rely on these numbers. Add to them, and never change one.
fn the_first_revision_stays_in_place() -> Outcome {
    layout! {
        flp_identity == 32: host 0, process 16;
        flp_value == 32: name 0, kind 8, number 16, text 24;
        flp_cost == 24: latency_ns 0, piece_ns 8, gb_s 16;
        flp_device == 24: uuid 0, context 16;
        flp_span == 24: local 0, remote 8, len 16;
        flp_piece == 16: offset 0, len 8;
        flp_pieces == 32: local 0, count 8, remote 16, remote_count 24;
        flp_indexed == 32: base 0, stride 8, indices 16, count 24;
        flp_blocks == 72: size 0, local 8, remote 40;
        flp_layout == 72: range 0, pieces 0, blocks 0;
        flp_host_span == 16: address 0, len 8;
        flp_envelope == 16: header_len 0, payload_len 8;
        flp_allocation == 24: id 0, address 8, len 16;
        flp_peer >= 56: identity 0, address 32, address_len 40, pid 48, shares_descriptors 52;
        flp_setting >= 40: name 0, kind 8, default_value 16, help 24, choices 32;
        flp_environment >= 48: identity 0, values 32, value_count 40;
        flp_link >= 64: operation 0, local 1, remote 2, max_len 8, cost 16, cross_device_cost 40;
        flp_caps >= 56: access 0, allocate 4, registers 8, exports 12, maps 16, device_access 20,
            needs_socket 21, max_payload 24, message_cost 32;
        flp_nic >= 40: name 0, details 8, cost 16;
        flp_device_info >= 40: ordinal 0, uuid 4, name 24, memory 32;
        flp_memory >= 64: address 0, len 8, cookie 16, has_device 24, device 32, memory_type 56,
            backing 57, access 58;
        flp_ticket >= 32: bytes 0, len 8, fds 16, fd_count 24;
        flp_transfer >= 112: operation 0, local 8, remote 16, shape 24, layout 32, token 104;
        flp_atomic >= 32: op 0, width 1, offset 8, operand 16, expected 24;
        flp_caller >= 8: host 0;
        flp_host >= 128: version 0, size 4;
        flp_plugin >= 280: version 0, size 4, name 8;
    }
    functions!(flp_host from 8:
        fail refuse add_alias add_setting set_caps add_link add_nic add_device set_memory add_bytes
        add_fd completed readable log_enabled log);
    functions!(flp_plugin from 16:
        open close probe allocate register_memory export_key import_key release detect
        find_allocation read_device write_device open_iface close_iface address reach export_through
        prepare finish_setup progress wake_fd arm disarm connect close_endpoint transfer atomic
        open_channel close_channel send receive read_payload shared_words);
    Ok(())
}
