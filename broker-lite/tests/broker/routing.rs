//! Compares the indexed routers with reference implementations, under random binds and unbinds.

use leveret_broker::{Binding, Broker, Destination, Publication};

use crate::client::{declare_queue, integer_value, string_value};

fn topic_matches(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        ([], key) => key.is_empty(),
        (["#", rest @ ..], key) => {
            (0..=key.len()).any(|word_count| topic_matches(rest, &key[word_count..]))
        }
        ([word, rest @ ..], [first, others @ ..]) => {
            (*word == "*" || word == first) && topic_matches(rest, others)
        }
        _ => false,
    }
}

fn split_words(key: &str) -> Vec<&str> {
    key.split('.').filter(|_| !key.is_empty()).collect()
}

fn generate_key(rng: &mut fastrand::Rng, words: &[&str]) -> String {
    (0..rng.usize(..5)).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(".")
}

/// Binds or unbinds at random, and compares each route with the bindings that `matches` accepts.
async fn assert_routes_match_reference(
    generate_binding: impl Fn(&mut fastrand::Rng, Destination) -> Binding,
    generate_message: impl Fn(&mut fastrand::Rng) -> Publication,
    matches: impl Fn(&Binding, &Publication) -> bool,
) {
    let (broker, mut rng) = (Broker::start().await.unwrap(), fastrand::Rng::with_seed(1));
    (0..20).for_each(|queue| declare_queue(&broker, &queue.to_string(), []));
    let mut match_count = 0;
    for _ in 0..1500 {
        let bindings = broker.bindings();
        if rng.usize(..60) < bindings.len() {
            assert!(broker.unbind(&bindings[rng.usize(..bindings.len())]).unwrap());
        } else {
            let destination = Destination::Queue(rng.u8(..20).to_string());
            broker.bind(&generate_binding(&mut rng, destination)).unwrap();
        }
        let (message, mut expected) = (generate_message(&mut rng), broker.bindings());
        expected.retain(|binding| matches(binding, &message));
        assert_eq!(broker.route_of(&message).unwrap().bindings, expected, "{message:?}");
        match_count += expected.len();
    }
    assert!(match_count > 1500);
}

#[tokio::test]
async fn the_topic_trie_finds_exactly_the_matching_patterns() {
    assert_routes_match_reference(
        |rng, destination| {
            Binding::new("amq.topic", destination, generate_key(rng, &["a", "b", "", "*", "#"]))
        },
        |rng| Publication::new("amq.topic", generate_key(rng, &["a", "b", "", "*"]), ""),
        |binding, message| {
            topic_matches(&split_words(&binding.routing_key), &split_words(&message.routing_key))
        },
    )
    .await;
}

#[tokio::test]
async fn the_headers_index_finds_exactly_the_matching_bindings() {
    const NAMES: [&str; 3] = ["a", "b", "c"];
    assert_routes_match_reference(
        |rng, destination| {
            let mut binding = Binding::new("amq.headers", destination, "");
            binding
                .arguments
                .insert("x-match".into(), string_value(["all", "any"][rng.usize(..2)]));
            for name in NAMES {
                match rng.i64(-3..3) {
                    -1 => binding
                        .arguments
                        .insert(name.into(), leveret_broker::types::AMQPValue::Void),
                    value @ 0.. => binding.arguments.insert(name.into(), integer_value(value)),
                    _ => continue,
                };
            }
            binding
        },
        |rng| {
            let mut message = Publication::new("amq.headers", "", "");
            for (name, value) in NAMES.map(|name| (name, rng.i8(-1..3))) {
                if value >= 0 {
                    message.properties.set_header(name.as_bytes(), value).unwrap();
                }
            }
            message
        },
        |binding, message| {
            let (table, headers) = (binding.arguments.inner(), message.properties.view().headers());
            let mut header_matches = NAMES.iter().filter_map(|name| {
                let (expected, actual) = (table.get(*name)?.as_long_long_int(), headers.get(name));
                Some(actual.is_some_and(|actual| expected.is_none() || expected == actual.as_i64()))
            });
            if table["x-match"] == string_value("any") {
                header_matches.any(|is_match| is_match)
            } else {
                header_matches.all(|is_match| is_match)
            }
        },
    )
    .await;
}
