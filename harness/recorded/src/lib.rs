//! For the `wire_format` modules, which pin the wire format by recorded bytes.
//!
//! A record is a list of byte strings, one for each field or group of fields.

use serde::{Serialize, de::DeserializeOwned};

/// Checks that the bytes are the record's. A failure shows both as byte strings.
#[track_caller]
pub fn assert_recorded(bytes: &[u8], record: &[&[u8]]) {
    let (found, record) = (bytes.escape_ascii(), record.concat());
    assert!(
        bytes == record,
        "the wire format has changed\n   found b\"{found}\"\nrecorded b\"{}\"",
        record.escape_ascii()
    );
}

/// Checks that postcard writes the value as recorded, and reads the same value from the record,
/// also when a later release has added a field at its end.
#[track_caller]
pub fn pin<T: Serialize + DeserializeOwned>(value: &T, record: &[&[u8]]) {
    let encode = |value| postcard::to_stdvec(value).expect("it serializes");
    assert_recorded(&encode(value), record);
    let read = postcard::from_bytes(&[&record.concat(), &b"later"[..]].concat());
    assert_recorded(&encode(&read.expect("the record is read")), record);
}

/// Calls `check` with each sample of an enum and its record. It does not compile unless every
/// variant has a sample.
#[macro_export]
macro_rules! each_variant {
    ($check:expr, $enum:ident {
        $($variant:ident $(($($tuple:tt)*))? $({$($fields:tt)*})? => $record:expr,)+
    }) => {{
        #[allow(unreachable_patterns)]
        let _ = |any: $enum| match any { $($enum::$variant { .. } => {})+ };
        $($check(&$enum::$variant $(($($tuple)*))? $({$($fields)*})?, $record);)+
    }};
}
