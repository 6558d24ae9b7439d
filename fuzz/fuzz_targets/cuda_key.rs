#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ferrolane_tl_cuda::fuzz::key(data));
