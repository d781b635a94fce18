//! Checks that parsing a URL never panics, and that `Debug` output never contains the password.
#![no_main]

libfuzzer_sys::fuzz_target!(|parts: (&str, &str, &str, &str)| {
    let (arbitrary_url, user, password, host_and_path) = parts;
    drop(leveret::Connection::builder(arbitrary_url).host(host_and_path));
    // Generated at run time, so that the fuzzer cannot learn it and insert it in another URL part.
    let secret =
        format!("s{}t", std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
    let builder =
        leveret::Connection::builder(format!("amqp://{user}:{password}{secret}@{host_and_path}"));
    assert!(!format!("{builder:?}").contains(&secret), "{builder:?}");
});
