//! Version 1 of the types that every layer puts on the wire.

use ferrolane_recorded::{each_variant, pin};

use crate::{Access, Error, ErrorKind, MemoryType, MemoryTypes, Reason, Refusal};

#[test]
fn memory_types_and_rights() {
    each_variant!(pin, MemoryType {
        Host => &[b"\0"],
        Cuda => &[b"\x01"],
        CudaManaged => &[b"\x02"],
    });
    each_variant!(pin, Access {
        ReadOnly => &[b"\0"],
        ReadWrite => &[b"\x01"],
    });
    pin(&(MemoryTypes::HOST | MemoryTypes::CUDA_MANAGED), &[b"\x05"]);
}

#[test]
fn refusals() {
    let pin_named = |&reason: &Reason, name: &str| {
        let refusal = Refusal::new(reason, "why").with_remedy("how");
        pin(&refusal, &[&[name.len() as u8], name.as_bytes(), b"\x03why", b"\x01\x03how"]);
    };
    each_variant!(pin_named, Reason {
        Disabled => "disabled",
        Unsupported => "unsupported",
        NoHostMemory => "no_host_memory",
        NoDevice => "no_device",
        OtherHost => "other_host",
        OtherProcess => "other_process",
        NotOnPeer => "not_on_peer",
        NoUnixSocket => "no_unix_socket",
        PermissionDenied => "permission_denied",
        NoPeerAccess => "no_peer_access",
        NotExportable => "not_exportable",
        NotPinned => "not_pinned",
        DeviceNotInUse => "device_not_in_use",
        NoCopier => "no_copier",
        Failed => "failed",
        Slower => "slower",
        NotAPlugin => "not_a_plugin",
        WrongVersion => "wrong_version",
        DuplicateName => "duplicate_name",
        NoLibrary => "no_library",
        CompatMode => "compat_mode",
        FileRefused => "file_refused",
        DriverBlocked => "driver_blocked",
        Unencrypted => "unencrypted",
    });
}

#[test]
fn errors() {
    let pin_named = |&kind: &ErrorKind, name: &str| {
        pin(&Error::new(kind, "why"), &[&[name.len() as u8], name.as_bytes(), b"\x03why", b"\0"]);
    };
    each_variant!(pin_named, ErrorKind {
        Config => "Config",
        InvalidArgument => "InvalidArgument",
        OutOfRange => "OutOfRange",
        PermissionDenied => "PermissionDenied",
        StaleKey => "StaleKey",
        OutOfResources => "OutOfResources",
        NoPath => "NoPath",
        Unreachable => "Unreachable",
        PeerFailed => "PeerFailed",
        Closed => "Closed",
        Timeout => "Timeout",
        Cancelled => "Cancelled",
        Truncated => "Truncated",
        Rejected => "Rejected",
        Protocol => "Protocol",
        Device => "Device",
        Io => "Io",
    });
    let refused = Error::from(Refusal::new(Reason::Slower, "why"));
    pin(&refused, &[b"\x06NoPath", b"\x0cwhy [slower]", b"\x01\x06slower\x03why\0"]);
}

#[test]
fn a_later_releases_kind_and_reason_keep_their_words() {
    let error: Error = postcard::from_bytes(b"\x05Novel\x04what\x01\x05novel\x03why\0").unwrap();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Io, "what"));
    assert_eq!(error.refusal(), Some(&Refusal::new(Reason::Failed, "why")));
}
