"""Tests topic permissions."""

from client import expect_channel_error


def set_topic_permissions(tenant, write, read, exchange="amq.topic"):
    grant = {"exchange": exchange, "write": write, "read": read}
    tenant.send_request("PUT", f"topic-permissions/{tenant.vhost}/{tenant.user}", grant)


def expect_refusal(tenant, permission, key, failing_method):
    exchange = tenant.describe_resource("exchange", "amq.topic")
    text = f"{permission} access to topic '{key}' in {exchange} refused for user '{tenant.user}'"
    return expect_channel_error(403, text, failing_method=failing_method)


def publish_on_new_channel(connection, key, exchange="amq.topic", **properties):
    channel = connection.open_channel()
    channel.publish(key, key, exchange, **properties)
    channel.synchronize()


def test_write_pattern_restricts_routing_keys_with_cc_and_bcc(tenant):
    set_topic_permissions(tenant, "^eu", ".*")
    connection = tenant.connect()
    channel = connection.open_channel()
    queue = channel.declare_bound_queue("amq.topic", "#")
    for key, headers in (("us", {}), ("eu", {"CC": ["eu", "us"]}), ("eu", {"BCC": ["us"]})):
        with expect_refusal(tenant, "write", "us", "Basic.Publish"):
            publish_on_new_channel(connection, key, headers=headers)
    publish_on_new_channel(connection, "eu.created", headers={"CC": ["eu.copied"]})
    assert channel.wait_for_message(queue).text == "eu.created"


def test_read_pattern_restricts_binds_and_unbinds(tenant):
    set_topic_permissions(tenant, ".*", "^eu")
    connection = tenant.connect()
    queue = connection.open_channel().declare_bound_queue("amq.topic", "eu.#")
    for method in ("Queue.Bind", "Queue.Unbind"):
        with expect_refusal(tenant, "read", "#", method):
            connection.open_channel().bind_queue(queue, "amq.topic", "#", method=method)
    for method in ("Exchange.Bind", "Exchange.Unbind"):
        with expect_refusal(tenant, "read", "#", method):
            connection.open_channel().bind_exchange("amq.topic", "amq.fanout", "#", method=method)
    with expect_refusal(tenant, "read", "#", "Queue.Bind"):
        connection.open_channel().bind_queue("missing", "amq.topic", "#")


def test_variables_expand_to_literal_names(tenant):
    set_topic_permissions(tenant, "^{vhost}-{username}-{other}$", "^{username}$")
    connection, key = tenant.connect(), f"{tenant.vhost}-{tenant.user}-{{other}}"
    publish_on_new_channel(connection, key)
    connection.open_channel().declare_bound_queue("amq.topic", tenant.user)
    for refused_key in (key.replace("u.", "ux"), key.replace("v.", "vx")):
        with expect_refusal(tenant, "write", refused_key, "Basic.Publish"):
            publish_on_new_channel(connection, refused_key)


def test_empty_pattern_matches_only_the_empty_key(tenant):
    set_topic_permissions(tenant, "", "")
    connection = tenant.connect()
    publish_on_new_channel(connection, "")
    with expect_refusal(tenant, "write", "a", "Basic.Publish"):
        publish_on_new_channel(connection, "a")


def test_only_the_named_topic_exchange_is_restricted(tenant):
    for exchange in ("amq.topic", "amq.direct"):
        set_topic_permissions(tenant, "^eu", ".*", exchange)
    connection = tenant.connect()
    channel = connection.open_channel()
    queue, source = channel.declare_bound_queue("amq.topic", "#"), channel.declare_exchange("topic")
    channel.bind_exchange(source, "amq.topic", "#")
    for exchange in ("amq.direct", source):
        publish_on_new_channel(connection, "us", exchange)
    assert channel.wait_for_message(queue).text == "us"


def test_changes_apply_to_an_open_connection(tenant):
    connection = tenant.connect()
    publish_on_new_channel(connection, "us")
    set_topic_permissions(tenant, "^eu", ".*")
    with expect_refusal(tenant, "write", "us", "Basic.Publish"):
        publish_on_new_channel(connection, "us")
    tenant.send_request("DELETE", f"topic-permissions/{tenant.vhost}/{tenant.user}")
    publish_on_new_channel(connection, "us")
