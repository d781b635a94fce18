"""Tests the HTTP API and metrics with rabbitmqadmin, AMQPStorm and the Prometheus parser."""

import json
import shlex
import subprocess

import pytest
import requests
from amqpstorm.management import ApiError, ManagementApi
from conftest import GUEST_CREDENTIALS
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture
def run_rabbitmqadmin(broker, tmp_path):
    def run_command(command_line, expect_success=True):
        connection_flags = [
            "--host",
            "127.0.0.1",
            "--port",
            str(broker.http_port),
            "--non-interactive",
        ]
        command = ["rabbitmqadmin", *connection_flags, *shlex.split(command_line)]
        result = subprocess.run(
            command, check=False, capture_output=True, text=True, cwd=tmp_path, timeout=30
        )
        assert (result.returncode == 0) == expect_success, (
            command_line,
            result.stdout,
            result.stderr,
        )
        return result.stdout + result.stderr

    return run_command


def test_rabbitmqadmin_manages_users_and_vhosts(run_rabbitmqadmin, broker):
    run_rabbitmqadmin("vhosts declare --name shop --description Shop --default-queue-type quorum")
    run_rabbitmqadmin("users declare --name ann --password secret --tags management")
    run_rabbitmqadmin(
        "-V shop declare permissions --user ann --configure '^a' --write '.*' --read '.*'"
    )
    assert broker.send_request("GET", "queues/shop", credentials=("ann", "secret")).ok
    assert "quorum" in run_rabbitmqadmin("vhosts list")
    assert "ann" in run_rabbitmqadmin("users list")
    assert "^a" in run_rabbitmqadmin("list permissions")
    run_rabbitmqadmin("-V shop delete permissions --user ann")
    run_rabbitmqadmin("users delete --name ann")
    run_rabbitmqadmin("vhosts delete --name shop")
    run_rabbitmqadmin("vhosts delete --name shop", expect_success=False)
    assert [user["name"] for user in broker.get_json("users")] == ["guest"]


def test_rabbitmqadmin_manages_topology_and_messages(run_rabbitmqadmin, broker, tmp_path):
    run_rabbitmqadmin("exchanges declare --name events --type topic --durable true")
    run_rabbitmqadmin("queues declare --name audit --type quorum --durable true")
    binding = (
        "--source events --destination-type queue --destination audit --routing-key 'a.#' "
        """--arguments '{"note": 1}'"""
    )
    run_rabbitmqadmin(f"bindings declare {binding}")
    for _ in range(2):
        run_rabbitmqadmin("publish message --exchange events --routing-key a.b --payload hello")
    assert "hello" in run_rabbitmqadmin("get messages --queue audit --ack-mode ack_requeue_false")
    assert "audit" in run_rabbitmqadmin("queues list")
    assert "audit" in run_rabbitmqadmin("queues show --name audit")
    assert "events" in run_rabbitmqadmin("exchanges list")
    assert "a.#" in run_rabbitmqadmin("bindings list")
    run_rabbitmqadmin("queues purge --name audit")
    assert broker.get_json("queues/%2F/audit")["messages"] == 0

    run_rabbitmqadmin("definitions export --file all.json")
    run_rabbitmqadmin("definitions export_from_vhost --file one.json")
    expected_bindings = broker.get_json("bindings")
    assert json.loads((tmp_path / "all.json").read_text())["queues"][0]["name"] == "audit"
    for import_command in ("import --file all.json", "import_into_vhost --file one.json"):
        run_rabbitmqadmin(f"bindings delete {binding}")
        assert len(broker.get_json("bindings")) == 1
        run_rabbitmqadmin("queues delete --name audit")
        run_rabbitmqadmin("exchanges delete --name events")
        run_rabbitmqadmin(f"definitions {import_command}")
        assert broker.get_json("bindings") == expected_bindings


def test_rabbitmqadmin_monitors_the_node(run_rabbitmqadmin, broker):
    connection = broker.connect()
    channel = connection.channel()
    channel.queue.declare("jobs", durable=True)
    channel.basic.consume(queue="jobs", consumer_tag="worker-1")
    name = broker.get_json("connections")[0]["name"]
    assert "Leveret" in run_rabbitmqadmin("show overview")
    assert "leveret@localhost" in run_rabbitmqadmin("nodes list")
    assert name in run_rabbitmqadmin("connections list")
    assert name in run_rabbitmqadmin("connections list_of_user --username guest")
    assert name in run_rabbitmqadmin("channels list")
    assert "worker-1" in run_rabbitmqadmin("list consumers")
    run_rabbitmqadmin("policies list")
    for check_name in ("local_alarms", "cluster_wide_alarms", "node_is_quorum_critical"):
        run_rabbitmqadmin(f"health_check {check_name}")
    run_rabbitmqadmin(f"health_check port_listener --port {broker.amqp_port}")
    run_rabbitmqadmin("health_check protocol_listener --protocol amqp")
    run_rabbitmqadmin("health_check port_listener --port 1", expect_success=False)
    run_rabbitmqadmin(f"connections close --name '{name}'")
    broker.wait_for_response("connections", lambda connections: connections == [])


def test_amqpstorm_management_client_manages_the_broker(broker):
    api = ManagementApi(broker.url, *GUEST_CREDENTIALS)
    assert api.aliveness_test("/") == api.healthchecks.get() == {"status": "ok"}
    assert api.whoami()["name"] == "guest"
    assert api.overview()["node"] == api.nodes()[0]["name"]
    api.virtual_host.create("shop")
    api.user.create("ann", "secret", tags="monitoring")
    api.user.set_permission("ann", "shop")
    assert api.user.get_permission("ann", "shop")["read"] == ".*"

    api.exchange.declare("events", "topic", "shop", durable=True)
    for index in range(120):
        api.queue.declare(f"q{index}", "shop", durable=True)
    assert len(api.queue.list("shop", page_size=50)) == 120
    api.queue.bind("q7", "events", "a.*", "shop")
    assert api.basic.publish("hello", "a.b", "events", "shop") == {"routed": True}
    assert api.queue.get("q7", "shop")["messages"] == 1
    assert [message.body for message in api.basic.get("q7", "shop", requeue=True)] == ["hello"]
    api.queue.purge("q7", "shop")
    api.queue.unbind("q7", "events", "a.*", "shop")
    assert api.exchange.bindings("events", "shop") == []

    connection = broker.connect("shop", ("ann", "secret"))
    connection.channel()
    assert api.channel.list()[0]["user"] == "ann"
    api.connection.close(api.connection.list()[0]["name"])
    broker.wait_for_response("connections", lambda connections: connections == [])
    api.queue.delete("q7", "shop")
    with pytest.raises(ApiError) as error:
        api.queue.get("q7", "shop")
    assert error.value.error_code == 404


def test_prometheus_client_parses_the_metrics(broker):
    name = 'a"} 1\\b'
    broker.request_json("POST", "definitions", {"queues": [{"name": name}]})
    message = {"routing_key": name, "payload": "", "payload_encoding": "string"}
    broker.request_json("POST", "exchanges/%2F/amq.default/publish", message)

    def fetch_samples(path, credentials):
        text = requests.get(broker.url + path, auth=credentials, timeout=30).text
        return {
            sample.name: sample
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    totals = fetch_samples("/metrics", None)
    assert totals["rabbitmq_queue_messages_ready"].value == 1
    assert totals["rabbitmq_global_messages_received_total"].value == 1
    assert not any(sample.labels for sample in totals.values())
    queue_sample = fetch_samples("/metrics/per-object", GUEST_CREDENTIALS)[
        "rabbitmq_queue_messages_ready"
    ]
    assert (queue_sample.labels, queue_sample.value) == ({"vhost": "/", "queue": name}, 1)
