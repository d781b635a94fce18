"""Tests what RabbitMQ 4.3 and 4.4 changed. Cases with `since` follow those releases' source."""

import time

import pytest

from client import RELEASE, expect_channel_error, expect_connection_error, get_texts
from wire import BODY, encode_frame, encode_header_frame, encode_method_frame

QUORUM = {"x-queue-type": "quorum"}
STREAM = {"x-queue-type": "stream"}
since_4_3 = pytest.mark.since(4, 3)
since_4_4 = pytest.mark.since(4, 4)


def get_counts(message):
    """Returns the `x-acquired-count` and `x-delivery-count` headers of `message`."""
    headers = message.headers or {}
    return headers.get("x-acquired-count"), headers.get("x-delivery-count")


def test_cancel_ok_is_accepted_only_if_advertised(broker, channel):
    capabilities = broker.open_socket().send_protocol_header().server_properties["capabilities"]
    assert ("accept_consumer_cancel_ok" in capabilities) == (RELEASE >= (4, 3))
    channel.send_method("Basic.CancelOk", consumer_tag="unknown")
    if RELEASE >= (4, 3):
        channel.synchronize()
    else:
        with expect_connection_error(503):
            channel.synchronize()


@since_4_3
@pytest.mark.parametrize("is_consumer_argument", [False, True])
def test_ack_timeout_requeues_and_cancels_the_consumer(channel, is_consumer_argument):
    timeout = {"x-consumer-timeout": 50}
    queue = channel.declare_queue_with_messages(
        "a", QUORUM if is_consumer_argument else QUORUM | timeout
    )
    tag = channel.start_consumer(queue, timeout if is_consumer_argument else None)
    channel.receive_delivery()
    assert channel.expect_method("Basic.Cancel").consumer_tag == tag
    assert channel.get_queue_status(queue).consumer_count == 1
    channel.send_method("Basic.CancelOk", consumer_tag=tag)
    channel.wait_for_consumer_count(queue, 0)
    message = channel.get_message(queue, no_ack=True)
    assert (message.redelivered, get_counts(message)) == (True, (1, None))


@since_4_3
def test_ack_timeout_activates_the_standby_consumer(channel, other_channel):
    queue = channel.declare_queue_with_messages("a", QUORUM | {"x-single-active-consumer": True})
    channel.start_consumer(queue, {"x-consumer-timeout": 50})
    other_channel.start_consumer(queue)
    assert other_channel.receive_delivery().redelivered


@since_4_3
def test_ack_timeout_closes_the_channel_of_a_client_without_cancel_notify(broker, other_channel):
    channel = broker.connect(capabilities={}).open_channel()
    queue = channel.declare_queue_with_messages("a", QUORUM | {"x-consumer-timeout": 50})
    channel.start_consumer(queue)
    channel.receive_delivery()
    with expect_channel_error(406, "timed out. This timeout value"):
        channel.receive_method()
    assert get_counts(other_channel.wait_for_message(queue)) == (1, None)


@since_4_3
def test_only_reject_and_a_closed_channel_count_as_failed_deliveries(channel, other_channel):
    queue = channel.declare_queue_with_messages("a", QUORUM | {"x-delivery-limit": 2})
    for _ in range(5):
        channel.nack(channel.wait_for_message(queue).delivery_tag, requeue=True)
    message = channel.wait_for_message(queue)
    assert get_counts(message) == (5, None)
    channel.reject(message.delivery_tag, requeue=True)
    assert get_counts(channel.wait_for_message(queue)) == (6, 1)
    channel.close()
    assert get_counts(other_channel.wait_for_message(queue)) == (7, 2)


@pytest.mark.parametrize(("settlement", "expected_count"), [("reject", 2), ("nack", 1)])
def test_dead_letter_keeps_its_delivery_count_from_4_3(channel, settlement, expected_count):
    target_queue = channel.declare_queue(QUORUM)
    queue = channel.declare_queue_with_messages(
        "a", QUORUM | {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target_queue}
    )
    channel.reject(channel.get_message(queue).delivery_tag, requeue=True)
    getattr(channel, settlement)(channel.wait_for_message(queue).delivery_tag, requeue=False)
    message = channel.wait_for_message(target_queue)
    if RELEASE >= (4, 3):
        assert (message.redelivered, get_counts(message)[1]) == (True, expected_count)
    else:
        assert get_counts(message)[0] is None


@since_4_3
def test_global_prefetch_applies_to_each_consumer(channel):
    channel.set_prefetch(1, global_=True)
    channel.start_consumer(channel.declare_queue_with_messages("ab"))
    channel.start_consumer(channel.declare_queue_with_messages("cd", QUORUM))
    assert sorted(get_texts(channel.receive_deliveries(2))) == ["a", "c"]
    channel.assert_no_pending_methods()


@since_4_3
def test_quorum_priorities_are_strict_from_0_to_31_with_a_default_of_4(channel):
    queue = channel.declare_queue(QUORUM)
    channel.publish(queue, "a")
    for body, priority in zip("bcdefg", [3, 5, 31, 200, 4, 9], strict=True):
        channel.publish(queue, body, priority=priority)
    channel.wait_for_ready_count(queue, 7)
    assert channel.drain_queue(queue) == list("degcafb")


@since_4_3
def test_delayed_retry_withholds_a_requeued_message(channel):
    queue = channel.declare_queue_with_messages(
        "a", QUORUM | {"x-delayed-retry-type": "all", "x-delayed-retry-min": 60_000}
    )
    channel.nack(channel.get_message(queue).delivery_tag, requeue=True)
    assert channel.get_message(queue) is None
    assert channel.get_queue_status(queue).message_count == 0


@since_4_3
def test_transient_queue_must_be_exclusive(channel):
    channel.declare_queue(durable=False, exclusive=True)
    with expect_connection_error(541, "transient_nonexcl_queues", failing_method="Queue.Declare"):
        channel.declare_queue(durable=False)


@since_4_3
def test_topic_binding_may_have_two_hash_wildcards(channel):
    queue = channel.declare_bound_queue("amq.topic", "#.a#.#")
    with expect_channel_error(406, "uses 3 '#' wildcards, at most 2", failing_method="Queue.Bind"):
        channel.bind_queue(queue, "amq.topic", "#.a.#.b.#")


@since_4_3
def test_binding_to_a_reply_queue_is_refused(channel):
    with expect_channel_error(403, "volatile (direct reply-to) queue"):
        channel.bind_queue("amq.rabbitmq.reply-to.x", "amq.direct")


@since_4_3
def test_empty_body_frame_is_a_frame_error(connection, channel):
    connection.write(
        encode_method_frame(1, "Basic.Publish"), encode_header_frame(1, 1), encode_frame(BODY, 1)
    )
    with expect_connection_error(501, "empty content body frame"):
        connection.wait_for_close()


@since_4_3
def test_routing_header_may_have_64_items(channel):
    channel.publish("unbound", headers={"CC": ["unbound"] * 64})
    channel.synchronize()
    channel.publish("unbound", headers={"BCC": ["unbound"] * 65})
    with expect_channel_error(406, "header 'BCC' has 65 entries, the limit is 64"):
        channel.synchronize()


@since_4_3
def test_transaction_may_have_10000_publishes(connection, channel):
    frames = encode_method_frame(1, "Basic.Publish") + encode_header_frame(1, 0)
    channel.call_method("Tx.Select")
    connection.write(frames * 10_000)
    channel.synchronize()
    connection.write(frames)
    with expect_channel_error(406, "maximum of 10000 uncommitted publishes"):
        channel.synchronize()


@since_4_3
@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"x-consumer-timeout": 1}, "of queue type rabbit_classic_queue"),
        ({"x-delayed-retry-min": 1}, "of queue type rabbit_classic_queue"),
        ({"x-queue-version": 1}, "unsupported queue version"),
        (QUORUM | {"x-consumer-timeout": -1}, "value_negative"),
        (STREAM | {"x-stream-max-segment-size-bytes": 4095}, "below the minimum of 4096"),
    ],
)
def test_invalid_queue_argument_is_refused(channel, arguments, expected_text):
    with expect_channel_error(406, expected_text, failing_method="Queue.Declare"):
        channel.declare_queue(arguments)


@since_4_3
def test_redeclare_compares_max_age_as_a_duration(channel):
    queue = channel.declare_queue(STREAM | {"x-max-age": "1D"})
    channel.declare_queue(STREAM | {"x-max-age": "24h"}, name=queue)
    with expect_channel_error(406, "inequivalent arg 'x-max-age'"):
        channel.declare_queue(STREAM | {"x-max-age": "25h"}, name=queue)


def test_stream_starts_at_its_initial_offset_from_4_4(channel):
    queue = channel.declare_queue(STREAM | {"x-stream-initial-offset": 1000})
    channel.set_prefetch(1)
    channel.start_consumer(queue, {"x-stream-offset": "first"})
    channel.publish(queue, "a")
    expected_offset = 1000 if RELEASE >= (4, 4) else 0
    assert channel.receive_delivery().headers["x-stream-offset"] == expected_offset


def test_name_prefix_applies_to_a_server_named_queue_from_4_4(channel):
    reply = channel.call_method("Queue.Declare", exclusive=True, arguments={"x-name-prefix": "app"})
    assert reply.queue.startswith("app-" if RELEASE >= (4, 4) else "amq.gen-")


@since_4_4
def test_name_prefix_may_have_64_bytes(channel):
    with expect_channel_error(406, "exceeds the 64-byte limit"):
        channel.call_method("Queue.Declare", exclusive=True, arguments={"x-name-prefix": "p" * 65})


def test_delivery_time_delays_a_message_from_4_4(channel):
    queue = channel.declare_queue(QUORUM)
    channel.start_consumer(queue)
    channel.publish(queue, "a", headers={"x-opt-delivery-time": int(time.time() * 1000) + 1000})
    channel.publish(queue, "b")
    assert get_texts(channel.receive_deliveries(2)) == list("ba" if RELEASE >= (4, 4) else "ab")
