"""Tests the examples standalone, and against pika as RabbitMQ's tutorials use it.

EXAMPLES is the directory of built examples. The tests purge the tutorial queues at AMQP_URL.
"""

import os
import signal
import subprocess
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import pika
import pytest

EXAMPLES_DIRECTORY = Path(os.environ["EXAMPLES"])
QUORUM = {"x-queue-type": "quorum"}
EXPECTED_OUTPUT = {
    "hello": ["Received 'Hello World!'"],
    "work_queues": ["[A] Done", "[B] Done", "'five.'"],
    "pubsub": ["[screen] info: Hello World!", "[disk] info: Hello World!"],
    "routing": ["[disk] error:", "[screen] info:", "[screen] error:"],
    "topics": ["[Q1] quick.orange.fox", "[Q2] lazy.orange.male.rabbit"],
    "rpc": ["fib(30) = 832040"],
    "orders": ["order 2, attempt 2: Ok", "order 6, attempt 1: Ok", "because the card is stolen"],
}


@pytest.fixture
def channel():
    with pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for queue in ["hello", "task_queue", "rpc_queue"]:
            channel.queue_declare(queue, durable=True, arguments=QUORUM)
            channel.queue_purge(queue)
        yield channel


def run_example(name, *arguments, **options):
    """Runs the example `name` to completion, and returns its standard output."""
    command = [EXAMPLES_DIRECTORY / name, *arguments]
    return subprocess.run(command, capture_output=True, check=True, **options).stdout.decode()


@contextmanager
def start_receiver(name, *arguments):
    """Yields the example `name` in receive mode, then asserts that SIGTERM ends it with status
    0."""
    command = [EXAMPLES_DIRECTORY / name, "receive", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def receive_message(channel, queue):
    message = next(channel.consume(queue, auto_ack=True))
    channel.cancel()
    return message


@pytest.mark.parametrize("use_embedded_broker", [True, False])
@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
def test_example_runs_as_sender_and_receiver(channel, name, use_embedded_broker):
    output = run_example(name, env={} if use_embedded_broker else None)
    assert [line for line in EXPECTED_OUTPUT[name] if line not in output] == []


def test_hello_interoperates_in_both_directions(channel):
    run_example("hello", "send")
    assert receive_message(channel, "hello")[2] == b"Hello World!"
    channel.basic_publish("", "hello", b"from pika")
    with start_receiver("hello") as receiver:
        assert b"from pika" in receiver.stdout.readline()


def test_work_queues_deliver_each_line_unchanged(channel):
    lines = [b"first", b"", b"\xff not text", *(b"%d" % index for index in range(200))]
    run_example("work_queues", "send", input=b"\xef\xbb\xbf" + b"\r\n".join(lines))
    with start_receiver("work_queues") as receiver:
        assert [receiver.stdout.readline()[:-1] for _ in lines] == lines


def test_work_queues_send_fails_without_a_broker():
    # Nothing listens on port 1.
    with pytest.raises(subprocess.CalledProcessError):
        run_example("work_queues", "send", input=b"task", env={"AMQP_URL": "amqp://127.0.0.1:1"})


@pytest.mark.parametrize(
    ("name", "exchange", "exchange_type", "binding_keys", "routing_keys"),
    [
        ("pubsub", "logs", "fanout", [], []),
        ("routing", "direct_logs", "direct", ["error"], ["error"]),
        ("topics", "topic_logs", "topic", ["kern.*"], ["kern.critical"]),
    ],
)
def test_log_examples_interoperate_in_both_directions(
    channel, name, exchange, exchange_type, binding_keys, routing_keys
):
    channel.exchange_declare(exchange, exchange_type)
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(queue, exchange, "".join(binding_keys))
    run_example(name, "send", *routing_keys, "from", "Rust")
    assert receive_message(channel, queue)[2] == b"from Rust"
    with start_receiver(name, *binding_keys) as receiver:
        assert b"Waiting" in receiver.stderr.readline()
        channel.basic_publish(exchange, "".join(routing_keys), b"from pika")
        assert b"from pika" in receiver.stdout.readline()


@pytest.mark.parametrize("use_direct_reply_to", [True, False])
def test_pika_rpc_client_calls_leveret_server(channel, use_direct_reply_to):
    replies = []
    address = "amq.rabbitmq.reply-to"
    if not use_direct_reply_to:
        address = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_consume(address, lambda *reply: replies.append(reply[2:]), auto_ack=True)
    request = pika.BasicProperties(reply_to=address, correlation_id=str(uuid.uuid4()))
    with start_receiver("rpc"):
        channel.basic_publish("", "rpc_queue", b"30", request)
        while not replies:
            channel.connection.process_data_events(None)
    [(properties, body)] = replies
    assert (properties.correlation_id, body) == (request.correlation_id, b"832040")


def test_leveret_rpc_client_calls_pika_server(channel):
    outputs = []
    caller = threading.Thread(target=lambda: outputs.append(run_example("rpc", "send", "12")))
    caller.start()
    _, request, body = receive_message(channel, "rpc_queue")
    reply = pika.BasicProperties(correlation_id=request.correlation_id)
    channel.basic_publish("", request.reply_to, str(int(body) ** 2), reply)
    caller.join()
    assert "fib(12) = 144" in outputs[0]
