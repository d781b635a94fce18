"""Sends each HTTP request to the broker and to RabbitMQ, whose response is the expected one."""

from urllib.parse import quote
from uuid import uuid4

import pytest
from amqpstorm import AMQPConnectionError
from conftest import GUEST_CREDENTIALS, wait_until

# Fields whose values differ between servers or implementations. Only their types are compared.
VARIABLE_FIELDS = {
    *("reason", "node", "cluster_state", "password_hash", "memory", "rate", "connected_at"),
    *("peer_port", "port", "recv_oct", "send_oct", "connection_name", "explanation"),
    *("product_name", "product_version", "rabbit_version", "rabbitmq_version", "protocols"),
    *("ports", "consumer_tag"),
}
# Fields that the broker returns and RabbitMQ 4.2 does not.
EXTRA_FIELDS = {"global_prefetch_count"}
RESTRICTED_USER, MONITORING_USER, UNTAGGED_USER = [
    (f"mgmt-{name}", "pw") for name in ("limited", "monitor", "untagged")
]
MESSAGE = {"routing_key": "q", "payload": "héllo", "payload_encoding": "string", "properties": {}}
GET_OPTIONS = {"count": 5, "ackmode": "ack_requeue_true", "encoding": "auto"}
FULL_PERMISSIONS = {"configure": ".*", "write": ".*", "read": ".*"}


def assert_matches(actual, expected, context, variable_fields=VARIABLE_FIELDS):
    """Asserts that every field of `actual` is in `expected`, RabbitMQ's, with the same value."""
    if isinstance(actual, dict) and (actual or expected != []):
        for key, value in actual.items():
            if key in variable_fields:
                assert key == "reason" or type(value) is type(expected[key]), (context, key)
            elif key not in EXTRA_FIELDS:
                assert key in expected, (context, key)
                assert_matches(value, expected[key], f"{context} {key}", variable_fields)
    elif isinstance(actual, list):
        assert len(actual) == len(expected), (context, actual, expected)
        for actual_item, expected_item in zip(
            sorted(actual, key=get_sort_key), sorted(expected, key=get_sort_key), strict=True
        ):
            assert_matches(actual_item, expected_item, context, variable_fields)
    else:
        assert actual == expected or (actual, expected) == ({}, []), context


def get_sort_key(item):
    names = ("name", "user", "source", "destination", "routing_key", "arguments")
    return [str(item.get(name)) for name in names] if isinstance(item, dict) else [str(item)]


@pytest.fixture
def assert_parity(broker, rabbitmq):
    """Creates the vhost `mgmt`, and returns a function that compares both servers' responses."""

    def compare_responses(
        method,
        path,
        body=None,
        credentials=GUEST_CREDENTIALS,
        expected_status=None,
        variable_fields=VARIABLE_FIELDS,
    ):
        actual, expected = (
            server.send_request(method, path, body, credentials) for server in (broker, rabbitmq)
        )
        context = f"{method} {path} {body} as {credentials}: "
        context += f"{actual.text[:300]} / {expected.text[:300]}"
        assert (
            actual.status_code == expected.status_code == (expected_status or expected.status_code)
        ), context
        assert actual.headers.get("location") == expected.headers.get("location"), context
        if expected.content:
            assert_matches(actual.json(), expected.json(), context, variable_fields)
        return actual

    compare_responses(
        "PUT", "vhosts/mgmt", {"description": "parity", "tags": "a,b"}, expected_status=201
    )
    return compare_responses


def test_vhost_user_and_permission_responses_match(assert_parity):
    assert_parity(
        "GET", "vhosts/mgmt?columns=name,description,tags,metadata,default_queue_type,tracing"
    )
    assert_parity("PUT", "vhosts/mgmt", expected_status=204)
    assert_parity("GET", "vhosts/mgmt/permissions")
    assert_parity("GET", "whoami")
    for body in (
        {"password": "pw"},
        {"password": "pw", "password_hash": "x", "tags": ""},
        {"password": "pw", "tags": "management, monitoring"},
        {"password_hash": "", "tags": ["policymaker"]},
    ):
        assert_parity("PUT", "users/mgmt-u", body)
        assert_parity("GET", "users/mgmt-u")
    for path in ("mgmt/mgmt-u", "mgmt/mgmt-u", "mgmt/nobody", "nowhere/mgmt-u"):
        assert_parity("PUT", f"permissions/{path}", FULL_PERMISSIONS)
        assert_parity("GET", f"permissions/{path}")
    assert_parity("PUT", "permissions/mgmt/mgmt-u", {"configure": ".*"}, expected_status=400)
    assert_parity(
        "PUT", "permissions/mgmt/mgmt-u", {**FULL_PERMISSIONS, "read": "("}, expected_status=400
    )
    for path in ("users/mgmt-u", "users/nobody", "vhosts/nowhere"):
        assert_parity("GET", f"{path}/permissions")
    for path in ("permissions/mgmt/mgmt-u", "users/mgmt-u", "vhosts/mgmt"):
        assert_parity("DELETE", path, expected_status=204)
        assert_parity("DELETE", path, expected_status=404)
    assert_parity("POST", "users/bulk-delete", {"users": ["mgmt-u"]})


def test_an_old_definitions_file_implies_md5_hashes(assert_parity):
    user = {"name": "mgmt-u", "password_hash": "c2FsdNQqD3Qv/Bvk4cwIRcJCnJc=", "tags": "management"}
    assert_parity("POST", "definitions", {"rabbit_version": "3.5.7", "users": [user]})
    assert_parity("GET", "users/mgmt-u")
    for password, status in (("secret", 200), ("other", 401)):
        assert_parity("GET", "whoami", credentials=("mgmt-u", password), expected_status=status)


@pytest.mark.parametrize("path", ["vhost-limits/mgmt", "user-limits/mgmt-u"])
def test_limit_responses_match(assert_parity, path):
    assert_parity("PUT", "users/mgmt-u", {"password": "pw", "tags": "management"})
    limit_path = f"{path}/max-connections"
    for value, status in ((3, 204), ("many", 400), (1.5, 400)):
        assert_parity("PUT", limit_path, {"value": value}, expected_status=status)
    assert_parity("PUT", f"{path}/max-other", {"value": 1}, expected_status=400)
    assert_parity("PUT", limit_path, {"value": 9}, ("mgmt-u", "pw"), expected_status=401)
    assert_parity("PUT", "users/mgmt-u", {"password": "pw", "tags": "management"})
    for listing in (path, path.split("/")[0], "users/mgmt-u"):
        assert_parity("GET", listing, expected_status=200)
    assert_parity("DELETE", limit_path, expected_status=204)
    assert_parity("GET", path)


def test_topic_permission_responses_match(assert_parity):
    path, grant = "topic-permissions/mgmt/mgmt-u", {"exchange": "x", "write": "^a", "read": ""}
    assert_parity("PUT", "users/mgmt-u", {"password": "pw", "tags": "management"})
    assert_parity("GET", path, expected_status=404)
    for body in (grant, grant, {**grant, "read": "("}, {"exchange": "x"}):
        assert_parity("PUT", path, body)
    for scope in ("mgmt/nobody", "nowhere/mgmt-u"):
        assert_parity("PUT", f"topic-permissions/{scope}", grant, expected_status=400)
    for scope in ("users/mgmt-u", "users/nobody", "vhosts/mgmt", "vhosts/nowhere"):
        assert_parity("GET", f"{scope}/topic-permissions")
    for method, body in (("GET", None), ("PUT", grant), ("DELETE", None)):
        assert_parity(method, path, body, ("mgmt-u", "pw"), expected_status=401)
    assert_parity("PUT", path, {**grant, "exchange": "y"})
    for suffix in ("/x", "/x", "", ""):
        assert_parity("DELETE", path + suffix)
        assert_parity("GET", path)


def test_exchange_queue_and_binding_responses_match(assert_parity):
    for name, body in (
        ("x", {"type": "topic", "durable": True}),
        ("x", {"type": "topic", "durable": "true"}),
        ("x", {"type": "direct"}),
        ("y", {"internal": True, "arguments": {"alternate-exchange": "x"}}),
        ("z", {"type": "no-such-type"}),
        ("z", {"type": "direct", "durable": "not-a-boolean"}),
        ("amq.z", {"type": "direct"}),
    ):
        assert_parity("PUT", f"exchanges/mgmt/{name}", body)
        assert_parity("GET", f"exchanges/mgmt/{name}")
    assert_parity("GET", "exchanges/mgmt/")
    assert_parity("GET", "exchanges/mgmt/amq.default")
    columns_query = "?columns=name,vhost,type,durable,auto_delete,exclusive,arguments"
    for name, body in (
        ("q", {"durable": True}),
        ("q", {"durable": True, "arguments": []}),
        ("q", {}),
        ("a%2Fb%20%2B%C3%A9", None),
        ("quorum", {"durable": True, "arguments": {"x-queue-type": "quorum"}}),
        ("bad", {"arguments": {"x-message-ttl": "not-a-number"}}),
        ("amq.q", {}),
    ):
        assert_parity("PUT", f"queues/mgmt/{name}", body)
        assert_parity("GET", f"queues/mgmt/{name}{columns_query}")
    for query in ("page=1&page_size=2", "page=2&page_size=2", "page=1&name=Q", "page=9"):
        assert_parity("GET", f"queues/mgmt?columns=name&{query}")
    assert_parity("GET", "queues/mgmt?columns=name&page=1&name=%5Eq.&use_regex=true")
    assert_parity("GET", "queues/mgmt?columns=name&page=1&page_size=1&sort=name&sort_reverse=true")
    assert_parity("GET", "queues/mgmt?page=1&page_size=501", expected_status=400)
    for endpoints_path in ("x/q/q", "x/e/y", "x/q/none", "none/q/q", "amq.default/q/q"):
        for body in ({}, {"routing_key": "a.#/ ~_-*é"}):
            assert_parity("POST", f"bindings/mgmt/e/{endpoints_path}", body)
    for path in (
        *("bindings/mgmt", "bindings/mgmt/e/x/q/q", "bindings/mgmt/e/x/q/q/~"),
        *("queues/mgmt/q/bindings", "exchanges/mgmt/x/bindings/source", "definitions/mgmt"),
        *("exchanges/mgmt/y/bindings/destination", "policies/mgmt", "queues/nowhere", "nothing"),
    ):
        assert_parity("GET", path)
    for path in (
        "exchanges/mgmt/x?if-unused=true",
        "exchanges/mgmt/amq.topic",
        *["bindings/mgmt/e/x/q/q/a.%2523%252F%2B%257E_-%252A%25C3%25A9"] * 2,
        *["exchanges/mgmt/x", "queues/mgmt/q/contents", "queues/mgmt/q"] * 2,
    ):
        assert_parity("DELETE", path)
    assert_parity("PATCH", "queues", expected_status=405)


def test_consistent_hash_exchange_responses_match(assert_parity):
    for hash_property, status in (("app_id", 400), ("message_id", 201)):
        body = {"type": "x-consistent-hash", "arguments": {"hash-property": hash_property}}
        assert_parity("PUT", "exchanges/mgmt/x", body, expected_status=status)
    assert_parity("PUT", "queues/mgmt/q", {"durable": True})
    for key, status in (("a", 400), ("0", 400), ("2", 201)):
        assert_parity("POST", "bindings/mgmt/e/x/q/q", {"routing_key": key}, expected_status=status)
    assert_parity("POST", "exchanges/mgmt/x/publish", MESSAGE)
    for path in ("exchanges/mgmt/x?columns=name,type,arguments", "definitions/mgmt"):
        assert_parity("GET", path)


def test_publish_and_get_responses_match(assert_parity):
    assert_parity("PUT", "queues/mgmt/q", {"durable": True})
    full_queue_arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
    assert_parity("PUT", "queues/mgmt/full", {"durable": True, "arguments": full_queue_arguments})
    properties = {
        "headers": {"a": 1, "b": [1.5, {"c": True}], "d": "é"},
        "delivery_mode": 2,
        "priority": 3,
        "timestamp": 5,
        "type": "t",
        "user_id": "guest",
    }
    for overrides in (
        {"properties": properties},
        {"payload": "/w==", "payload_encoding": "base64"},
        {"routing_key": "nowhere"},
        {"routing_key": "full"},
        {"payload_encoding": "no-such-encoding"},
        {"properties": {"user_id": "another"}},
        {"properties": {"expiration": 1}},
    ):
        assert_parity("POST", "exchanges/mgmt/amq.default/publish", {**MESSAGE, **overrides})
    assert_parity("POST", "exchanges/mgmt//publish", MESSAGE, expected_status=200)
    assert_parity("POST", "exchanges/mgmt/none/publish", MESSAGE, expected_status=404)
    assert_parity("POST", "exchanges/mgmt/amq.default/publish", {}, expected_status=400)
    assert_parity("DELETE", "queues/mgmt/q?if-empty=true", expected_status=400)
    assert len(assert_parity("POST", "queues/mgmt/q/get", GET_OPTIONS).json()) == 3
    assert_parity(
        "POST",
        "queues/mgmt/q/get",
        {**GET_OPTIONS, "count": "1", "encoding": "base64", "truncate": 2},
    )
    for mode in ("reject_requeue_true", "reject_requeue_false", "ack_requeue_false"):
        assert_parity("POST", "queues/mgmt/q/get", {**GET_OPTIONS, "count": 1, "ackmode": mode})
    assert len(assert_parity("POST", "queues/mgmt/q/get", GET_OPTIONS).json()) == 1
    assert_parity("POST", "queues/mgmt/q/get", {}, expected_status=400)
    assert_parity("POST", "queues/mgmt/none/get", GET_OPTIONS, expected_status=404)


def test_health_check_responses_match(assert_parity):
    for check_name in (
        *("alarms", "local-alarms", "virtual-hosts", "node-is-quorum-critical", "is-in-service"),
        *("ready-to-serve-clients", "port-listener/1", "protocol-listener/amqp"),
        "protocol-listener/stomp",
    ):
        assert_parity("GET", f"health/checks/{check_name}")
    assert_parity("GET", "aliveness-test/mgmt", expected_status=200)
    assert_parity("GET", "aliveness-test/nowhere")


def test_authorization_by_tags_and_permissions_matches(assert_parity):
    for (name, password), tags in (
        (RESTRICTED_USER, "management"),
        (MONITORING_USER, "monitoring"),
        (UNTAGGED_USER, ""),
    ):
        assert_parity("PUT", f"users/{name}", {"password": password, "tags": tags})
    assert_parity(
        "PUT", f"permissions/mgmt/{RESTRICTED_USER[0]}", dict.fromkeys(FULL_PERMISSIONS, "^own")
    )
    assert_parity("PUT", "queues/mgmt/q", {"durable": True})
    assert_parity("PUT", "exchanges/mgmt/x", {"type": "fanout"})
    for credentials in (
        RESTRICTED_USER,
        MONITORING_USER,
        UNTAGGED_USER,
        (RESTRICTED_USER[0], "wrong"),
        None,
    ):
        for path in (
            *("whoami", "users", "users/guest", "vhosts/mgmt", "permissions", "definitions"),
            *("definitions/mgmt", "queues/%2F", "queues?columns=name", "exchanges/mgmt"),
            *("queues/mgmt/q?columns=name", "bindings", "consumers/mgmt", "aliveness-test/mgmt"),
            *("vhosts/mgmt/connections", "nodes?columns=running", "health/checks/alarms"),
        ):
            assert_parity("GET", path, credentials=credentials)
        for method, path, body in (
            ("PUT", "queues/mgmt/own", {"durable": True}),
            ("PUT", "exchanges/mgmt/own", {"type": "fanout"}),
            ("PUT", "queues/mgmt/other", {"durable": True}),
            ("PUT", "exchanges/mgmt/other", {"type": "fanout"}),
            *[
                ("POST", f"bindings/mgmt/e/{endpoints_path}", {})
                for endpoints_path in ("own/q/own", "x/q/own", "own/q/q")
            ],
            *[("POST", f"exchanges/mgmt/{name}/publish", MESSAGE) for name in ("own", "x")],
            *[("POST", f"queues/mgmt/{name}/get", GET_OPTIONS) for name in ("own", "q")],
            *[
                ("DELETE", f"queues/mgmt/{queue_path}", None)
                for queue_path in ("q/contents", "q", "own")
            ],
            ("DELETE", "exchanges/mgmt/x", None),
            ("PUT", f"users/{RESTRICTED_USER[0]}", {"password": "pw", "tags": "administrator"}),
            ("PUT", f"permissions/mgmt/{RESTRICTED_USER[0]}", FULL_PERMISSIONS),
            ("PUT", "vhosts/mgmt-2", {}),
            ("DELETE", "vhosts/mgmt", None),
            ("POST", "definitions", {}),
        ):
            assert_parity(method, path, body, credentials)
    assert_parity("GET", "vhosts?columns=name", credentials=RESTRICTED_USER)


def has_expected_statistics(queue):
    stats = queue.get("message_stats", {})
    counts = queue.get("messages_unacknowledged"), stats.get("publish"), stats.get("deliver_get")
    return counts == (2, 3, 2) and queue["consumer_details"]


def test_connection_channel_consumer_and_statistics_responses_match(
    assert_parity, broker, rabbitmq
):
    for (name, password), tags in (
        (RESTRICTED_USER, "management"),
        (MONITORING_USER, "monitoring"),
    ):
        assert_parity("PUT", f"users/{name}", {"password": password, "tags": tags})
    # RabbitMQ retains the statistics of a deleted queue, so the name must be unique.
    queue = uuid4().hex
    assert_parity("PUT", f"queues/mgmt/{queue}", {"durable": True})
    for _ in range(3):
        assert_parity(
            "POST", "exchanges/mgmt/amq.default/publish", {**MESSAGE, "routing_key": queue}
        )
    connections = [server.connect("mgmt") for server in (broker, rabbitmq)]
    for connection in connections:
        channel = connection.channel()
        channel.confirm_deliveries()
        channel.basic.qos(2)
        channel.basic.consume(queue=queue)
    for server in (broker, rabbitmq):
        server.wait_for_response(f"queues/mgmt/{queue}", has_expected_statistics)
        server.wait_for_response(
            "vhosts/mgmt/connections", lambda items: items and items[0].get("channels")
        )
        server.wait_for_response(
            "vhosts/mgmt/channels", lambda items: items and items[0].get("consumer_count")
        )
    for path in ("vhosts/mgmt/connections", "vhosts/mgmt/channels", "consumers/mgmt"):
        assert (
            len(assert_parity("GET", path, variable_fields=VARIABLE_FIELDS | {"name"}).json()) == 1
        )
    assert_parity("GET", f"queues/mgmt/{queue}", variable_fields=VARIABLE_FIELDS | {"name"})
    for path in ("connections", "channels", "consumers"):
        assert assert_parity("GET", path, credentials=RESTRICTED_USER).json() == []

    for path, select_item in (("overview", lambda item: item), ("nodes", lambda items: items[0])):
        actual, expected = (select_item(server.get_json(path)) for server in (broker, rabbitmq))
        assert {key: type(expected[key]) for key in actual} == {
            key: type(actual[key]) for key in actual
        }

    for server in (broker, rabbitmq):
        name = quote(server.get_json("vhosts/mgmt/connections")[0]["name"], safe="")
        path = f"connections/{name}"
        assert (
            server.get_json(f"channels/{name}%20(1)")["consumer_details"][0]["prefetch_count"] == 2
        )
        assert len(server.get_json(f"{path}/channels")) == 1
        attempts = (
            ("GET", RESTRICTED_USER),
            ("GET", MONITORING_USER),
            ("DELETE", MONITORING_USER),
            ("DELETE", GUEST_CREDENTIALS),
        )
        statuses = [
            server.send_request(method, path, credentials=credentials).status_code
            for method, credentials in attempts
        ]
        assert statuses == [401, 200, 401, 204]
    for connection in connections:
        wait_until(lambda connection=connection: connection.exceptions)
        with pytest.raises(AMQPConnectionError, match="Closed via management plugin"):
            connection.check_for_errors()


@pytest.mark.parametrize("collection", ["policies", "operator-policies"])
def test_policies(assert_parity, rabbitmq, collection):
    path = f"{collection}/mgmt/p"
    policy = {"pattern": "^q", "definition": {"max-length": 3}}
    assert_parity("PUT", "exchanges/mgmt/q", {"type": "direct"})
    assert_parity("PUT", "queues/mgmt/q", {"durable": True})
    assert_parity("PUT", path, policy, expected_status=201)
    assert_parity("GET", "exchanges/mgmt/q")
    for body in [{"pattern": "^q"}, {"definition": {"expires": 1}}, policy | {"priority": 2}]:
        assert_parity("PUT", path, body)
    assert_parity("PUT", f"{collection}/nowhere/p", policy)
    queue_path = "queues/mgmt/q?columns=policy,operator_policy,effective_policy_definition"
    rabbitmq.wait_for_response(
        queue_path, lambda queue: queue and queue.get("effective_policy_definition")
    )
    assert_parity("GET", queue_path)
    for tag in ["management", "monitoring", "policymaker", "administrator"]:
        credentials = (f"mgmt-{tag}", "pw")
        assert_parity("PUT", f"users/mgmt-{tag}", {"password": "pw", "tags": [tag]})
        for has_permissions in [False, True]:
            if has_permissions:
                assert_parity("PUT", f"permissions/mgmt/mgmt-{tag}", FULL_PERMISSIONS)
            for read_path in [collection, f"{collection}/mgmt", path]:
                assert_parity("GET", read_path, credentials=credentials)
            assert_parity("PUT", path, policy, credentials)
    assert_parity("DELETE", path, expected_status=204)
    assert_parity("DELETE", path, expected_status=404)
