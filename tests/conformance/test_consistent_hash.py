"""Tests the x-consistent-hash exchange. RabbitMQ needs rabbitmq_consistent_hash_exchange for it.

The brokers use different hash functions, so no case depends on which queue receives a given value.
"""

import pytest

from client import expect_channel_error
from wire import Field

EXCHANGE_TYPE = "x-consistent-hash"
KEYS = [f"key-{index}" for index in range(40)]


def declare_partitions(channel, weights=(1, 1, 1), arguments=None):
    """Declares an exchange, and binds one queue for each weight. Returns their names."""
    exchange = channel.declare_exchange(EXCHANGE_TYPE, arguments)
    return exchange, [channel.declare_bound_queue(exchange, str(weight)) for weight in weights]


def route_messages(channel, exchange, queues, messages):
    """Publishes `messages`, which are keyword arguments of `publish`, and returns the queue that
    received each one. Asserts that exactly one of `queues` did."""
    for index, message in enumerate(messages):
        channel.publish(**{"routing_key": "", **message}, body=str(index), exchange=exchange)
    received = sorted((int(body), queue) for queue in queues for body in channel.drain_queue(queue))
    assert [index for index, _ in received] == list(range(len(messages)))
    return [queue for _, queue in received]


def route_keys(channel, exchange, queues, keys=KEYS):
    return route_messages(channel, exchange, queues, [{"routing_key": key} for key in keys])


def test_a_routing_key_always_reaches_the_same_queue(channel):
    exchange, queues = declare_partitions(channel)
    targets = route_keys(channel, exchange, queues)
    assert len(set(targets)) > 1
    assert route_keys(channel, exchange, queues) == targets


def test_cc_and_bcc_keys_are_ignored(channel):
    exchange, queues = declare_partitions(channel)
    messages = [{"routing_key": key, "headers": {"CC": ["a"], "BCC": ["b"]}} for key in KEYS]
    expected = route_keys(channel, exchange, queues)
    assert route_messages(channel, exchange, queues, messages) == expected


def test_keys_are_distributed_in_proportion_to_the_weights(channel):
    exchange, queues = declare_partitions(channel, weights=(1, 4))
    targets = route_keys(channel, exchange, queues, [str(index) for index in range(400)])
    # The mean is 80, and the standard deviation is 8.
    assert 30 < targets.count(queues[0]) < 130


def test_a_new_binding_moves_keys_only_to_its_own_queue(channel):
    exchange, queues = declare_partitions(channel)
    initial_targets = route_keys(channel, exchange, queues)
    new_queue = channel.declare_bound_queue(exchange, "3")
    targets = route_keys(channel, exchange, [*queues, new_queue])
    assert {new for old, new in zip(initial_targets, targets, strict=True) if old != new} == {
        new_queue
    }
    channel.unbind_queue(new_queue, exchange, "3")
    assert route_keys(channel, exchange, queues) == initial_targets


def test_the_keys_of_a_deleted_queue_move_to_the_other_queues(channel):
    exchange, (deleted_queue, *queues) = declare_partitions(channel, weights=(10, 1, 1))
    channel.call_method("Queue.Delete", queue=deleted_queue)
    assert set(route_keys(channel, exchange, queues)) == set(queues)


def test_the_weights_of_several_bindings_to_one_queue_are_not_added(channel):
    exchange, queues = declare_partitions(channel, weights=(5, 5))
    initial_targets = route_keys(channel, exchange, queues)
    for weight in "1234":
        channel.bind_queue(queues[0], exchange, weight)
    assert route_keys(channel, exchange, queues) == initial_targets


def test_an_exchange_can_be_a_destination(channel):
    exchange, queues = declare_partitions(channel, weights=[1])
    fanout_exchange = channel.declare_exchange("fanout")
    queues.append(channel.declare_bound_queue(fanout_exchange))
    channel.bind_exchange(exchange, fanout_exchange, "1")
    assert set(route_keys(channel, exchange, queues)) == set(queues)


def test_a_message_is_unroutable_without_bindings(channel):
    channel.publish("k", "a", channel.declare_exchange(EXCHANGE_TYPE), mandatory=True)
    assert channel.expect_method("Basic.Return").reply_code == 312
    alternate_exchange = channel.declare_exchange("fanout")
    queue = channel.declare_bound_queue(alternate_exchange)
    arguments = {"alternate-exchange": alternate_exchange}
    channel.publish("k", "b", channel.declare_exchange(EXCHANGE_TYPE, arguments))
    assert channel.drain_queue(queue) == ["b"]


HASH_INPUTS = {
    "string header": ({"hash-header": "h"}, lambda index: {"headers": {"h": str(index)}}),
    "integer header": ({"hash-header": "h"}, lambda index: {"headers": {"h": index}}),
    "x-header": ({"hash-header": "x-h"}, lambda index: {"headers": {"x-h": str(index)}}),
    "message_id": ({"hash-property": "message_id"}, lambda index: {"message_id": str(index)}),
    "correlation_id": (
        {"hash-property": "correlation_id"},
        lambda index: {"correlation_id": str(index)},
    ),
    "timestamp": ({"hash-property": "timestamp"}, lambda index: {"timestamp": index + 1}),
}


@pytest.mark.parametrize("case", HASH_INPUTS)
def test_a_header_or_property_is_hashed_instead_of_the_routing_key(channel, case):
    arguments, build_properties = HASH_INPUTS[case]
    exchange, queues = declare_partitions(channel, arguments=arguments)
    messages = [build_properties(index) for index in range(len(KEYS))]
    targets = route_messages(channel, exchange, queues, messages)
    assert len(set(targets)) > 1
    messages = [message | {"routing_key": key} for message, key in zip(messages, KEYS, strict=True)]
    assert route_messages(channel, exchange, queues, messages) == targets
    # All messages without the header or property reach one queue.
    assert len(set(route_keys(channel, exchange, queues))) == 1


EQUIVALENT_VALUES = {
    "integer widths": lambda index: (Field("b", index), Field("l", index)),
    "float widths": lambda index: (Field("f", index + 0.5), Field("d", index + 0.5)),
    "string and bytes": lambda index: (str(index), str(index).encode()),
    "first array element": lambda index: ([index, "a"], [index, "b"]),
    "first table entry": lambda index: ({"a": index, "b": 1}, {"a": index, "b": 2}),
}


@pytest.mark.parametrize("case", EQUIVALENT_VALUES)
def test_equivalent_header_values_reach_the_same_queue(channel, case):
    exchange, queues = declare_partitions(channel, arguments={"hash-header": "h"})
    values = [value for index in range(30) for value in EQUIVALENT_VALUES[case](index)]
    messages = [{"headers": {"h": value}} for value in values]
    targets = route_messages(channel, exchange, queues, messages)
    assert len(set(targets)) > 1
    assert targets[::2] == targets[1::2]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"hash-property": "app_id"}, "Unsupported property: app_id"),
        (
            {"hash-header": "h", "hash-property": "message_id"},
            "hash-header and hash-property are mutually exclusive",
        ),
    ],
)
def test_invalid_exchange_arguments_are_refused(channel, arguments, reason):
    with expect_channel_error(406, reason, failing_method="Exchange.Declare"):
        channel.declare_exchange(EXCHANGE_TYPE, arguments)


def test_a_redeclaration_neither_checks_nor_changes_the_hash_input(channel):
    exchange, queues = declare_partitions(channel)
    initial_targets = route_keys(channel, exchange, queues)
    for arguments in ({"hash-header": "h"}, {"hash-property": "app_id"}):
        channel.declare_exchange(EXCHANGE_TYPE, arguments, name=exchange)
    assert route_keys(channel, exchange, queues) == initial_targets


@pytest.mark.parametrize(
    ("key", "requirement"),
    [
        *[(key, "be greater than 0") for key in ("0", "-1", "-" + "9" * 30)],
        *[(key, f'be an integer: <<"{key}">>') for key in ("a", "1.5", " 1")],
        ("", "be an integer: <<>>"),
    ],
)
def test_a_binding_key_must_be_a_positive_integer(channel, key, requirement):
    exchange, queue = channel.declare_exchange(EXCHANGE_TYPE), channel.declare_queue()
    channel.unbind_queue(queue, exchange, key)
    reason = f"The binding key must {requirement}"
    with expect_channel_error(406, reason, failing_method="Queue.Bind"):
        channel.bind_queue(queue, exchange, key)


def test_a_weight_may_have_a_sign_or_leading_zeros(channel):
    exchange, queues = declare_partitions(channel, weights=("+2", "002"))
    assert set(route_keys(channel, exchange, queues)) == set(queues)
