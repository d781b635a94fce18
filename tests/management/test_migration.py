"""Tests that exported definitions and passwords migrate between the broker and RabbitMQ."""

import json

APP_CREDENTIALS = ("mgmt-app", "pässword")
TOPOLOGY_SECTIONS = ("exchanges", "queues", "bindings")
MIGRATED_SECTIONS = (*TOPOLOGY_SECTIONS, "policies", "parameters")


def create_definitions(server):
    server.request_json("PUT", "vhosts/mgmt", {"default_queue_type": "quorum"})
    server.request_json(
        "PUT", "users/mgmt-app", {"password": APP_CREDENTIALS[1], "tags": "management"}
    )
    server.request_json(
        "PUT", "permissions/mgmt/mgmt-app", {"configure": "", "write": ".*", "read": "^a"}
    )
    server.request_json("PUT", "exchanges/mgmt/x", {"type": "headers", "durable": True})
    server.request_json(
        "PUT", "queues/mgmt/a", {"durable": True, "arguments": {"x-delivery-limit": 3}}
    )
    server.request_json("POST", "bindings/mgmt/e/x/q/a", {"arguments": {"x-match": "any", "n": 7}})
    for collection in ("policies", "operator-policies"):
        policy = {"pattern": "^a", "definition": {"max-length": 9}, "apply-to": "queues"}
        server.request_json("PUT", f"{collection}/mgmt/short", policy)


def assert_migrated(source, target):
    expected, actual = (server.get_json("definitions/mgmt") for server in (source, target))
    assert [actual[section] for section in MIGRATED_SECTIONS] == [
        expected[section] for section in MIGRATED_SECTIONS
    ]
    with target.connect("mgmt", APP_CREDENTIALS) as connection:
        channel = connection.channel()
        channel.confirm_deliveries()
        assert channel.basic.publish("moved", "", "x", {"headers": {"n": 7}}, mandatory=True)
        assert channel.basic.get("a").body == "moved"


def remove_guest(definitions):
    return {
        **definitions,
        "users": [user for user in definitions["users"] if user["name"] != "guest"],
    }


def test_definitions_migrate_from_rabbitmq(rabbitmq, start_broker, tmp_path):
    create_definitions(rabbitmq)
    exported = rabbitmq.get_json("definitions")
    (tmp_path / "file.json").write_text(json.dumps(exported))
    broker = start_broker("--data-dir", tmp_path / "data", "--definitions", tmp_path / "file.json")
    assert_migrated(rabbitmq, broker)


def test_definitions_with_sha256_hashes_migrate_to_rabbitmq(rabbitmq, start_broker, tmp_path):
    broker = start_broker("--data-dir", tmp_path, "--password-hashing", "sha256")
    create_definitions(broker)
    rabbitmq.request_json("POST", "definitions", remove_guest(broker.get_json("definitions")))
    assert_migrated(broker, rabbitmq)


def test_migration_to_rabbitmq_with_argon2_hashes_requires_new_passwords(
    rabbitmq, start_broker, tmp_path
):
    broker = start_broker("--data-dir", tmp_path)
    create_definitions(broker)
    exported = broker.get_json("definitions")
    assert exported["explanation"].endswith("need a new password: mgmt-app")
    rabbitmq.request_json("POST", "definitions", remove_guest(exported))
    assert not rabbitmq.send_request("GET", "whoami", credentials=APP_CREDENTIALS).ok
    rabbitmq.request_json(
        "PUT", "users/mgmt-app", {"password": APP_CREDENTIALS[1], "tags": "management"}
    )
    assert_migrated(broker, rabbitmq)


def test_rabbitmq_ignores_the_typed_arguments_of_an_export(rabbitmq, broker):
    create_definitions(broker)
    # AMQPStorm encodes these integers in fewer than 64 bits.
    with broker.connect("mgmt") as connection:
        channel = connection.channel()
        channel.exchange.declare("y", "headers", durable=True, arguments={"n": 7})
        channel.queue.declare("b", durable=True, arguments={"x-message-ttl": 60000})
        channel.queue.bind("b", "y", arguments={"n": 7})
    exported = remove_guest(broker.get_json("definitions"))
    rabbitmq.request_json("POST", "definitions", exported)
    imported = rabbitmq.get_json("definitions/mgmt")
    for section in TOPOLOGY_SECTIONS:
        [typed_item] = [item for item in exported[section] if "leveret_arguments" in item]
        assert typed_item["arguments"] in [item["arguments"] for item in imported[section]]
