//! Tests the properties of the `x-consistent-hash` exchange that RabbitMQ does not share.

use leveret_broker::{Binding, Broker, Destination, ExchangeDefinition, ExchangeKind, Publication};

use crate::{
    client::{build_table, declare_queue, get_bodies, integer_value},
    durability::{reopen_broker, start_broker},
};

/// The queue of each routing key from 0 to 39, for the weights a=1, b=2 and c=3. It must be the
/// same in every release, because stored queues contain messages that were routed by it.
const EXPECTED_QUEUES: &str = "cabbccbcccccbcccccbcbccbbcbbcacbcbbcabcb";

fn build_binding(queue: &str, weight: &str) -> Binding {
    Binding::new("shards", Destination::Queue(queue.into()), weight)
}

fn declare_partitions(broker: &Broker, weights: &[(&str, &str)]) {
    broker
        .declare_exchange(ExchangeDefinition::new("shards", ExchangeKind::ConsistentHash))
        .unwrap();
    for (queue, weight) in weights {
        declare_queue(broker, queue, []);
        broker.bind(&build_binding(queue, weight)).unwrap();
    }
}

/// Returns the concatenated queue names for the routing keys from 0 to `key_count - 1`.
fn route_keys(broker: &Broker, key_count: usize) -> String {
    (0..key_count)
        .flat_map(|key| broker.route("shards", &key.to_string()).unwrap().queues)
        .collect()
}

#[tokio::test]
async fn binding_order_and_restarts_move_no_key() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_partitions(&broker, &[("c", "3"), ("a", "1"), ("b", "2")]);
    assert_eq!(route_keys(&broker, 40), EXPECTED_QUEUES);
    let broker = reopen_broker(broker, directory.path()).await;
    assert_eq!(route_keys(&broker, 40), EXPECTED_QUEUES);
    broker.publish(&Publication::new("shards", "0", "first")).await.unwrap();
    assert_eq!(get_bodies(&broker, &EXPECTED_QUEUES[..1]), ["first"]);
}

#[tokio::test]
async fn shares_match_the_weights_and_an_unbind_moves_only_its_own_keys() {
    let broker = Broker::start().await.unwrap();
    declare_partitions(&broker, &[("a", "1"), ("b", "2"), ("c", "3")]);
    let initial_queues = route_keys(&broker, 6000);
    for (queue, expected_count) in [('a', 1000), ('b', 2000), ('c', 3000)] {
        let key_count = initial_queues.matches(queue).count();
        assert!(key_count.abs_diff(expected_count) < 120, "{queue}: {key_count}");
    }
    broker.unbind(&build_binding("a", "1")).unwrap();
    let queues = route_keys(&broker, 6000);
    assert_eq!(queues.len(), 6000);
    assert!(
        initial_queues.chars().zip(queues.chars()).all(|(old, new)| (old == 'a') == (old != new))
    );
}

#[tokio::test]
async fn the_highest_existing_weight_of_a_queue_counts() {
    let broker = Broker::start().await.unwrap();
    declare_partitions(&broker, &[("a", "1"), ("a", "10000"), ("b", "2"), ("c", "3")]);
    assert_eq!(route_keys(&broker, 40), "a".repeat(40));
    broker.unbind(&build_binding("a", "10000")).unwrap();
    assert_eq!(route_keys(&broker, 40), EXPECTED_QUEUES);
}

#[tokio::test]
async fn an_excessive_weight_and_an_argument_of_another_type_are_refused() {
    let broker = Broker::start().await.unwrap();
    declare_partitions(&broker, &[("a", "1")]);
    for weight in ["10001", &"9".repeat(30)] {
        let refusal = broker.bind(&build_binding("a", weight)).unwrap_err();
        assert_eq!(refusal.reason(), "The binding key must not exceed 10000");
    }
    for name in ["hash-header", "hash-property"] {
        let mut exchange = ExchangeDefinition::new("invalid", ExchangeKind::ConsistentHash);
        exchange.arguments = build_table([(name, integer_value(1))]);
        let refusal = broker.declare_exchange(exchange).unwrap_err();
        assert_eq!(
            refusal.reason(),
            format!("invalid type 'long' for arg '{name}'; expected longstr")
        );
    }
}
