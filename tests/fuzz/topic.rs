//! Checks the broker's topic trie against a reference implementation of pattern matching.
#![no_main]

use leveret_broker::{Binding, Broker, Destination, QueueDefinition};

fn decode_words(word_indexes: &[u8]) -> Vec<&'static str> {
    let words = word_indexes
        .iter()
        .take(12)
        .map(|index| ["a", "b", "*", "#", "", "a*"][*index as usize % 6]);
    // An empty routing key has zero words, not one empty word.
    Some(words.collect()).filter(|words| *words != [""]).unwrap_or_default()
}

fn matches_pattern(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", "#", ..], _) => matches_pattern(&pattern[1..], key),
        (["#", rest @ ..], _) => (0..=key.len()).any(|skip| matches_pattern(rest, &key[skip..])),
        ([word, rest @ ..], [first, key_rest @ ..]) => {
            (*word == "*" || word == first) && matches_pattern(rest, key_rest)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

libfuzzer_sys::fuzz_target!(|input: (Vec<u8>, Vec<(bool, Vec<u8>)>)| support::run(async {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let (key, mut bound_patterns) = (decode_words(&input.0), std::collections::BTreeSet::new());
    for (should_bind, word_indexes) in &input.1 {
        let pattern = decode_words(word_indexes);
        let binding = Binding::new("amq.topic", Destination::Queue("q".into()), pattern.join("."));
        if *should_bind {
            broker.bind(&binding).unwrap();
            bound_patterns.insert(pattern);
        } else {
            broker.unbind(&binding).unwrap();
            bound_patterns.remove(&pattern);
        }
        let is_routed = !broker.route("amq.topic", &key.join(".")).unwrap().queues.is_empty();
        assert_eq!(
            is_routed,
            bound_patterns.iter().any(|pattern| matches_pattern(pattern, &key)),
            "{bound_patterns:?} {key:?}"
        );
    }
}));
