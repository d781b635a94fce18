"""The pytest plugin that defines the `tenant` fixture, which uses the management API."""

import base64
import json
import os
import uuid
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from client import Broker


class Tenant(Broker):
    """Connects as a user of its own to a vhost of its own, so a test can restrict both."""

    def __init__(self, amqp_url, management_url):
        super().__init__(amqp_url)
        credentials = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        self.headers = {"authorization": f"Basic {credentials}", "content-type": "application/json"}
        self.management_url = management_url
        # The dots test that variable expansion escapes a name.
        self.user, self.vhost = (f"{prefix}.{uuid.uuid4().hex[:12]}" for prefix in "uv")

    def send_request(self, method, path, body=None):
        """Sends a management request as the administrator. Raises HTTPError if it fails."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.management_url}/api/{path}", data, self.headers, method=method)
        build_opener(ProxyHandler({})).open(request).close()


@pytest.fixture
def tenant():
    if "MANAGEMENT_URL" not in os.environ:
        pytest.skip("MANAGEMENT_URL is not set")
    tenant = Tenant(os.environ["AMQP_URL"], os.environ["MANAGEMENT_URL"])
    tenant.send_request("PUT", f"vhosts/{tenant.vhost}", {})
    tenant.send_request("PUT", f"users/{tenant.user}", {"password": tenant.password, "tags": ""})
    permissions = dict.fromkeys(("configure", "write", "read"), ".*")
    tenant.send_request("PUT", f"permissions/{tenant.vhost}/{tenant.user}", permissions)
    yield tenant
    for connection in tenant.connections:
        connection.close_socket()
    tenant.send_request("DELETE", f"vhosts/{tenant.vhost}")
    tenant.send_request("DELETE", f"users/{tenant.user}")
