"""Fixtures that start a broker for each test, and connect to the shared RabbitMQ node."""

import os
import subprocess
import time
from urllib.parse import urlsplit

import amqpstorm
import pytest
import requests

GUEST_CREDENTIALS = ("guest", "guest")


def wait_until(predicate):
    """Polls `predicate`, because RabbitMQ updates statistics every 5 s without a notification."""
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline, "the predicate was still false after 60 s"
        time.sleep(0.1)


class Server:
    """An HTTP API client and AMQP connection factory for one broker on loopback."""

    def __init__(self, amqp_port, http_port):
        self.amqp_port, self.http_port = amqp_port, http_port
        self.url = f"http://127.0.0.1:{http_port}"

    def send_request(self, method, path, body=None, credentials=GUEST_CREDENTIALS):
        return requests.request(
            method, f"{self.url}/api/{path}", json=body, auth=credentials, timeout=30
        )

    def request_json(self, method, path, body=None):
        """Sends a request, asserts that it succeeds, and returns the decoded body, if any."""
        response = self.send_request(method, path, body)
        assert response.ok, response.text
        return response.json() if response.content else None

    def get_json(self, path):
        return self.request_json("GET", path)

    def wait_for_response(self, path, predicate):
        wait_until(lambda: predicate(self.get_json(path)))

    def connect(self, vhost="/", credentials=GUEST_CREDENTIALS, name="test"):
        return amqpstorm.Connection(
            "127.0.0.1",
            *credentials,
            port=self.amqp_port,
            virtual_host=vhost,
            client_properties={"connection_name": name},
        )


@pytest.fixture
def start_broker():
    """Yields a function that starts a broker with extra `flags`. Teardown stops each broker."""
    processes = []

    def start_process(*flags):
        command = [os.environ["LEVERET_BROKER"], "serve", "--amqp", "0", "--http", "0", *flags]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return Server(*(int(processes[-1].stdout.readline().rsplit(":", 1)[1]) for _ in range(2)))

    yield start_process
    for process in processes:
        process.terminate()
        assert process.wait(10) == 0


@pytest.fixture
def broker(start_broker):
    return start_broker("--in-memory")


@pytest.fixture
def rabbitmq():
    """Yields the RabbitMQ node. Teardown deletes the vhosts and users named `mgmt*`."""
    port = urlsplit(os.environ["RABBITMQ_URL"]).port
    server = Server(port, port + 10000)
    yield server
    for collection in ("vhosts", "users"):
        for item in server.get_json(collection):
            if item["name"].startswith("mgmt"):
                server.request_json("DELETE", f"{collection}/{item['name']}")
