//! The fuzz target. `run`, beside this file, builds it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coordination_service::internal::exercise_decoders(bytes));
