//! Checks that parsing a definitions file never panics. Seed the corpus with a RabbitMQ export.
#![no_main]

libfuzzer_sys::fuzz_target!(|json: &[u8]| drop(leveret_broker::Definitions::parse(json)));
