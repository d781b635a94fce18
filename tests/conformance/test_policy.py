"""Tests policies and operator policies, which are set through the management API."""

import base64
import json
import os
import time
import uuid
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from client import wait_until

pytestmark = pytest.mark.skipif(
    "MANAGEMENT_URL" not in os.environ, reason="requires MANAGEMENT_URL"
)
CLASSIC, QUORUM, STREAM = ({"x-queue-type": kind} for kind in ("classic", "quorum", "stream"))
for_classic_and_quorum = pytest.mark.parametrize(
    "queue_type",
    [
        pytest.param(CLASSIC, id="classic"),
        pytest.param(QUORUM, id="quorum", marks=pytest.mark.quorum),
    ],
)


class PolicyClient:
    """Sets and clears the policies in one `collection` of the management API."""

    def __init__(self, broker, collection):
        self.broker, self.collection, self.names = broker, collection, set()

    def send_request(self, method, name, body=None):
        """Sends a request for the policy `name`, and returns the response's status."""
        credentials = base64.b64encode(f"{self.broker.user}:{self.broker.password}".encode())
        vhost = quote(self.broker.vhost, safe="")
        request = Request(
            f"{os.environ['MANAGEMENT_URL']}/api/{self.collection}/{vhost}/{name}",
            body and json.dumps(body).encode(),
            {"authorization": f"Basic {credentials.decode()}", "content-type": "application/json"},
            method=method,
        )
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return response.status
        except HTTPError as error:
            return error.code

    def set_policy(self, pattern, definition, priority=0, apply_to="all", name=None):
        name = name or f"p-{uuid.uuid4().hex[:12]}"
        body = {"pattern": pattern, "definition": definition, "priority": priority}
        assert self.send_request("PUT", name, body | {"apply-to": apply_to}) in (201, 204)
        self.names.add(name)
        return name

    def clear_policy(self, name):
        assert self.send_request("DELETE", name) == 204
        self.names.remove(name)


def yield_policy_client(broker, collection):
    client = PolicyClient(broker, collection)
    yield client
    for name in list(client.names):
        client.clear_policy(name)


@pytest.fixture
def policies(broker):
    yield from yield_policy_client(broker, "policies")


@pytest.fixture
def operator_policies(broker):
    yield from yield_policy_client(broker, "operator-policies")


@pytest.fixture
def queue(broker):
    """The name of a queue that is not declared yet."""
    return broker.generate_name()


def publish_confirmed(channel, queue, bodies):
    """Publishes `bodies` one at a time on a new channel. Returns whether each was acked."""
    publisher = channel.connection.open_channel()
    publisher.call_method("Confirm.Select")
    results = []
    for tag, body in enumerate(bodies, 1):
        publisher.publish(queue, body)
        results += publisher.receive_confirms(1, tag)
    return results


def get_retained_bodies(channel, queue, arguments=None):
    """Declares `queue`, publishes five messages, and returns the bodies that it retained."""
    channel.declare_queue(arguments, name=queue)
    publish_confirmed(channel, queue, "abcde")
    return "".join(channel.drain_queue(queue))


def build_dead_letter_keys(target_queue):
    return {"dead-letter-exchange": "", "dead-letter-routing-key": target_queue}


@for_classic_and_quorum
@pytest.mark.parametrize("key", ["max-length", "max-length-bytes"])
@pytest.mark.parametrize(("policy_limit", "argument_limit"), [(2, 4), (4, 2)])
def test_lower_length_limit_applies(
    channel, policies, queue, queue_type, key, policy_limit, argument_limit
):
    policies.set_policy(queue, {key: policy_limit})
    assert get_retained_bodies(channel, queue, queue_type | {f"x-{key}": argument_limit}) == "de"


def test_only_the_highest_priority_applies(channel, policies, queue):
    policies.set_policy(queue, {"max-length": 1}, priority=-1)
    name = policies.set_policy(queue[3:-1], {"max-length-bytes": 3}, priority=2)
    policies.set_policy(f"^{queue[1:]}", {"max-length": 2}, priority=3)
    assert get_retained_bodies(channel, queue) == "cde"
    policies.clear_policy(name)
    assert get_retained_bodies(channel, queue) == "e"


@for_classic_and_quorum
def test_apply_to_selects_the_queue_type(channel, policies, queue, queue_type):
    for limit, apply_to in enumerate(
        ["classic_queues", "quorum_queues", "streams", "exchanges"], 1
    ):
        policies.set_policy(queue, {"max-length-bytes": limit}, limit, apply_to)
    expected = "e" if queue_type == CLASSIC else "de"
    assert get_retained_bodies(channel, queue, queue_type) == expected


@pytest.mark.parametrize(
    ("queue_type", "key", "value"),
    [
        (CLASSIC, "delivery-limit", 5),
        (CLASSIC, "dead-letter-strategy", "at-most-once"),
        (CLASSIC, "max-age", "1D"),
        pytest.param(QUORUM, "queue-mode", "lazy", marks=pytest.mark.quorum),
        pytest.param(QUORUM, "max-age", "1D", marks=pytest.mark.quorum),
    ],
)
def test_policy_with_an_unsupported_key_does_not_match(
    channel, policies, queue, queue_type, key, value
):
    policies.set_policy(queue, {"max-length": 1, key: value}, priority=1)
    policies.set_policy(queue, {"max-length": 3})
    assert get_retained_bodies(channel, queue, queue_type) == "cde"


@for_classic_and_quorum
def test_overflow_precedence_depends_on_the_queue_type(channel, policies, queue, queue_type):
    policies.set_policy(queue, {"max-length": 2, "overflow": "drop-head"})
    bodies = get_retained_bodies(channel, queue, queue_type | {"x-overflow": "reject-publish"})
    assert bodies == ("ab" if queue_type == CLASSIC else "de")


@for_classic_and_quorum
def test_dead_letter_arguments_have_precedence_per_key(channel, policies, queue, queue_type):
    exchange = channel.declare_exchange()
    target_queue = channel.declare_bound_queue(exchange, "from-policy")
    policies.set_policy(queue, build_dead_letter_keys("from-policy") | {"message-ttl": 10})
    arguments = {"x-dead-letter-exchange": exchange, "x-message-ttl": 600_000}
    channel.declare_queue(queue_type | arguments, name=queue)
    channel.publish(queue, "a")
    assert channel.wait_for_message(target_queue).text == "a"


@for_classic_and_quorum
def test_new_length_limit_dead_letters_existing_messages(channel, policies, queue_type):
    queue = channel.declare_queue_with_messages("abcde", queue_type)
    target_queue = channel.declare_queue()
    policies.set_policy(queue, build_dead_letter_keys(target_queue) | {"max-length": 2})
    channel.wait_for_ready_count(target_queue, 3)
    assert channel.drain_queue(target_queue) == ["a", "b", "c"]
    assert channel.drain_queue(queue) == ["d", "e"]


@for_classic_and_quorum
def test_new_limit_with_reject_publish_evicts_only_from_a_classic_queue(
    channel, policies, queue_type
):
    queue = channel.declare_queue_with_messages("abcde", queue_type)
    policies.set_policy(queue, {"max-length": 2, "overflow": "reject-publish"})
    assert "".join(channel.drain_queue(queue)) == ("de" if queue_type == CLASSIC else "abcde")


@for_classic_and_quorum
def test_clearing_a_policy_lets_a_full_queue_accept_messages(channel, policies, queue, queue_type):
    name = policies.set_policy(queue, {"max-length": 1, "overflow": "reject-publish"})
    channel.declare_queue(queue_type, name=queue)
    wait_until(lambda: publish_confirmed(channel, queue, "a"), [False])
    policies.clear_policy(name)
    wait_until(lambda: publish_confirmed(channel, queue, "bc"), [True, True])


@for_classic_and_quorum
def test_existing_messages_keep_their_expiry_times(channel, policies, queue_type):
    queue = channel.declare_queue_with_messages("a", queue_type)
    name = policies.set_policy(queue, {"message-ttl": 20})
    publish_confirmed(channel, queue, "b")
    policies.clear_policy(name)
    publish_confirmed(channel, queue, "c")
    time.sleep(0.05)
    assert channel.drain_queue(queue) == ["a", "c"]


@for_classic_and_quorum
def test_expires_deletes_an_existing_queue(channel, policies, queue_type):
    queue = channel.declare_queue(queue_type)
    policies.set_policy(queue, {"expires": 20})

    def is_publish_returned():
        channel.publish(queue, mandatory=True)
        channel.synchronize()
        return bool(channel.received_methods)

    wait_until(is_publish_returned)


def test_policy_does_not_affect_redeclaration(channel, policies, queue):
    channel.declare_queue({"x-max-length": 4}, name=queue)
    policies.set_policy(queue, {"max-length": 2, "message-ttl": 600_000})
    assert get_retained_bodies(channel, queue, {"x-max-length": 4}) == "de"


@pytest.mark.quorum
@pytest.mark.parametrize(("policy_limit", "argument_limit"), [(1, 3), (3, 1), (-1, 1), (1, -1)])
def test_lower_delivery_limit_applies(channel, policies, queue, policy_limit, argument_limit):
    target_queue = channel.declare_queue()
    policies.set_policy(
        queue, build_dead_letter_keys(target_queue) | {"delivery-limit": policy_limit}
    )
    channel.declare_queue(QUORUM | {"x-delivery-limit": argument_limit}, name=queue)
    channel.publish(queue, "a")
    for _ in range(2):
        channel.reject(channel.wait_for_message(queue).delivery_tag, requeue=True)
    assert channel.wait_for_message(target_queue).text == "a"


@pytest.mark.quorum
def test_pending_dead_letter_follows_a_changed_target(broker, channel, policies, queue):
    definition = {"dead-letter-strategy": "at-least-once", "overflow": "reject-publish"}
    name = policies.set_policy(queue, definition | build_dead_letter_keys(broker.generate_name()))
    channel.declare_queue(QUORUM, name=queue)
    channel.publish(queue, "a")
    channel.reject(channel.wait_for_message(queue).delivery_tag, requeue=False)
    target_queue = channel.declare_queue()
    policies.set_policy(queue, definition | build_dead_letter_keys(target_queue), name=name)
    assert channel.wait_for_message(target_queue).text == "a"


@pytest.mark.stream
def test_stream_retention_policy_has_precedence(channel, policies, queue):
    policies.set_policy(queue, {"max-length-bytes": 1000, "stream-max-segment-size-bytes": 500})
    arguments = {"x-max-length-bytes": 10**9, "x-stream-max-segment-size-bytes": 10**8}
    channel.declare_queue(STREAM | arguments, name=queue)
    publish_confirmed(channel, queue, [str(index).ljust(600) for index in range(10)])

    def has_dropped_first_message():
        consumer = channel.connection.open_channel()
        consumer.set_prefetch(1)
        consumer.start_consumer(queue, {"x-stream-offset": "first"})
        return int(consumer.receive_delivery().text) > 0

    wait_until(has_dropped_first_message)


def test_alternate_exchange_applies_unless_the_argument_is_set(channel, policies):
    policy_exchange, argument_exchange = (channel.declare_exchange("fanout") for _ in range(2))
    policy_queue, argument_queue = map(
        channel.declare_bound_queue, (policy_exchange, argument_exchange)
    )
    plain = channel.declare_exchange()
    configured = channel.declare_exchange(arguments={"alternate-exchange": argument_exchange})
    name = policies.set_policy(
        f"^$|{plain}|{configured}", {"alternate-exchange": policy_exchange}, apply_to="exchanges"
    )
    for body, exchange in [("default", ""), ("plain", plain), ("configured", configured)]:
        channel.publish("unbound", body, exchange)
    assert channel.wait_for_message(argument_queue).text == "configured"
    assert channel.drain_queue(policy_queue) == ["plain"]
    policies.clear_policy(name)
    channel.publish("unbound", "a", plain, mandatory=True)
    assert channel.expect_method("Basic.Return").reply_code == 312


@for_classic_and_quorum
@pytest.mark.parametrize(("limit", "operator_limit"), [(2, 4), (4, 2)])
def test_lower_of_policy_and_operator_limit_applies(
    channel, policies, operator_policies, queue, queue_type, limit, operator_limit
):
    policies.set_policy(queue, {"max-length": limit, "overflow": "reject-publish"})
    operator_policies.set_policy(queue, {"max-length": operator_limit, "overflow": "drop-head"})
    assert get_retained_bodies(channel, queue, queue_type) == "de"


@pytest.mark.parametrize(
    "fields",
    [
        {"definition": {}},
        {"definition": {"max-lenght": 1}},
        {"definition": {"max-length": -1}},
        {"definition": {"max-length": "1"}},
        {"definition": {"expires": 0}},
        {"definition": {"overflow": "block"}},
        {"definition": {"max-age": "7"}},
        {"definition": {"dead-letter-exchange": 1}},
        {"definition": {"max-priority": 5}},
        {"definition": {"ha-mode": "all"}},
        {"pattern": "("},
        {"priority": "high"},
        {"apply-to": "bindings"},
    ],
    ids=json.dumps,
)
def test_invalid_policy_is_refused(policies, queue, fields):
    body = {"pattern": queue, "definition": {"max-length": 1}} | fields
    assert policies.send_request("PUT", queue, body) == 400


def test_operator_policy_cannot_set_a_dead_letter_exchange(operator_policies, queue):
    body = {"pattern": queue, "definition": {"dead-letter-exchange": "x"}}
    assert operator_policies.send_request("PUT", queue, body) == 400
