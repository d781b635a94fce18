"""Tests the limits of vhosts and users."""

import pytest

from client import ConnectionClosed, expect_channel_error, expect_connection_error, wait_until


def set_limit(tenant, owner_kind, name, value):
    owner = tenant.vhost if owner_kind == "vhost" else tenant.user
    tenant.send_request("PUT", f"{owner_kind}-limits/{owner}/{name}", {"value": value})


def can_open_channel(tenant):
    """Opens and closes a connection and a channel. RabbitMQ counts both asynchronously."""
    try:
        connection = tenant.connect()
        connection.open_channel()
    except ConnectionClosed:
        return False
    connection.close()
    return True


@pytest.mark.parametrize(
    ("owner_kind", "text"),
    [
        ("vhost", "access to vhost '{0.vhost}' refused for user '{0.user}': connection limit"),
        ("user", "connection refused for user '{0.user}': user connection limit"),
    ],
)
def test_connection_limit_counts_open_connections(tenant, owner_kind, text):
    first_connection = tenant.connect()
    set_limit(tenant, owner_kind, "max-connections", 1)
    wait_until(lambda: can_open_channel(tenant), False)
    text = f"{text.format(tenant)} (1) is reached"
    with expect_connection_error(530, text, failing_method="Connection.Open"):
        tenant.connect()
    first_connection.close()
    wait_until(lambda: can_open_channel(tenant))


def test_zero_allows_no_connection_and_a_negative_limit_allows_any(tenant):
    set_limit(tenant, "vhost", "max-connections", 0)
    assert not can_open_channel(tenant)
    set_limit(tenant, "vhost", "max-connections", -1)
    assert can_open_channel(tenant)


def test_channel_limit_counts_the_channels_of_all_connections(tenant):
    first_channel = tenant.connect().open_channel()
    set_limit(tenant, "user", "max-channels", 1)
    wait_until(lambda: can_open_channel(tenant), False)
    # RabbitMQ 4.2 puts the name of its node where the name of the user belongs.
    text = "has reached the maximum allowed user limit of (1)"
    with expect_connection_error(530, text):
        tenant.connect().open_channel()
    first_channel.close()
    wait_until(lambda: can_open_channel(tenant))


def test_queue_limit_refuses_only_new_queues(tenant):
    set_limit(tenant, "vhost", "max-queues", 2)
    connection = tenant.connect()
    channel = connection.open_channel()
    queue = channel.declare_queue()
    channel.declare_queue(exclusive=True)
    text = f"cannot declare queue 'third': queue limit in vhost '{tenant.vhost}' (2) is reached"
    with expect_channel_error(406, text, failing_method="Queue.Declare"):
        connection.open_channel().declare_queue(name="third")
    channel.declare_queue(name=queue)
    channel.call_method("Queue.Delete", queue=queue)
    channel.declare_queue(name="third")
