#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ferrolane_net::fuzz::segments(data));
