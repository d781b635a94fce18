"""Tests the management page in headless Chromium."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=15_000)
MARKUP = "<img src=x onerror=alert(1)>'\"&/#?%"


@pytest.fixture(scope="module")
def browser():
    # Both names simulate third-party sites on loopback. Every other name fails to resolve.
    hosts = (
        "MAP other.test 127.0.0.1, MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[f"--host-resolver-rules={hosts}", "--no-proxy-server"],
        )


@pytest.fixture
def page(browser, broker):
    """Yields a page logged in as guest. A script error, CSP violation or alert fails the test."""
    context = browser.new_context(viewport={"width": 1360, "height": 820}, locale="en-US")
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda alert: (errors.append(alert.message), alert.dismiss()))
    page.expose_function("reportViolation", lambda directive: errors.append(directive))
    page.add_init_script(
        "onsecuritypolicyviolation = event => reportViolation(event.violatedDirective)"
    )
    page.goto(broker.url)
    log_in(page, "guest", "guest")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    yield page
    context.close()
    assert errors == []


def log_in(page, name, password):
    page.get_by_label("User").fill(name)
    page.get_by_label("Password").fill(password)
    click_button(page, "Log in")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def open_link(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def fill_dialog(page, **fields):
    for name, value in fields.items():
        field = page.get_by_role("dialog").locator(f"[name={name}]")
        is_select = field.evaluate("field => field.tagName") == "SELECT"
        field.select_option(value) if is_select else field.fill(value)


def confirm_dialog(page, submit_label):
    click_button(page.get_by_role("dialog"), submit_label)
    expect(page.get_by_role("dialog")).to_have_count(0)


def expect_dialog_error(page, submit_label, expected_error):
    """Submits the open dialog, checks that it shows `expected_error`, and cancels it."""
    dialog = page.get_by_role("dialog")
    click_button(dialog, submit_label)
    expect(dialog.get_by_role("alert")).to_contain_text(expected_error)
    confirm_dialog(page, "Cancel")


def open_dialog(page, button_name, scope=None, **fields):
    click_button(scope or page, button_name)
    expect(page.get_by_role("dialog")).to_be_visible()
    fill_dialog(page, **fields)


def submit_dialog(page, button_name, submit_label, scope=None, **fields):
    open_dialog(page, button_name, scope, **fields)
    confirm_dialog(page, submit_label)


def find_rows(page, text):
    return page.locator("tbody tr").filter(has_text=text)


def save_screenshot(page, name, height=820):
    """Saves `name`.png in the directory that SCREENSHOTS names, if that variable is set."""
    if output_directory := os.environ.get("SCREENSHOTS"):
        page.set_viewport_size({"width": 1360, "height": height})
        page.screenshot(path=f"{output_directory}/{name}.png")


def import_topology(broker, exchanges, queues, bindings):
    definitions = {
        "exchanges": [
            {"name": name, "type": exchange_type, "arguments": arguments}
            for name, exchange_type, arguments in exchanges
        ],
        "queues": [{"name": name, "arguments": arguments} for name, arguments in queues.items()],
        "bindings": [
            {
                "source": source,
                "routing_key": key,
                "destination": destination,
                "destination_type": "queue" if destination in queues else "exchange",
            }
            for source, key, destination in bindings
        ],
    }
    broker.request_json("POST", "definitions", definitions)


def test_login_logout_and_session_revocation(page, broker):
    broker.request_json("PUT", "users/zoë", {"password": "pä:ss", "tags": "management"})
    broker.request_json("PUT", "permissions/%2F/zoë", {"configure": "", "write": "", "read": ""})
    click_button(page, "Log out")
    page.reload()
    log_in(page, "zoë", "wrong")
    expect(page.get_by_role("alert")).to_have_text("Incorrect user name or password.")
    save_screenshot(page, "login")
    log_in(page, "zoë", "pä:ss")
    open_link(page, "Queues")
    expect(page.get_by_role("link", name="Users")).to_have_count(0)
    click_button(page, "Add queue")
    page.get_by_label("Name").fill("mine")
    click_button(page, "Add")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("configure access")
    save_screenshot(page, "dialog")
    broker.request_json("DELETE", "users/zoë")
    expect(page.get_by_role("button", name="Log in")).to_be_visible()


@pytest.mark.parametrize("name", ["orders", MARKUP])
def test_declare_bind_publish_peek_purge_and_delete(page, broker, name):
    path = f"queues/%2F/{quote(name, safe='')}"
    open_link(page, "Queues")
    submit_dialog(page, "Add queue", "Add", name=name, type="quorum")
    open_link(page, "Exchanges")
    submit_dialog(page, "Add exchange", "Add", name=name, type="topic")
    open_link(page, name)
    submit_dialog(page, "Add binding", "Bind", destination=name, routingKey=name)
    submit_dialog(
        page, "Publish", "Publish", routingKey=name, payload=MARKUP, headers='{"<b>": "<i>"}'
    )
    open_link(page, "Topology")
    page.locator(".node.queue").click()
    expect(page.locator(".tile").first).to_have_text("1ready")
    click_button(page, "Peek")
    expect(page.locator(".message pre")).to_have_text(MARKUP)
    expect(page.locator(".message")).to_contain_text("<b>: <i>")
    expect(page.locator("main img, .message b")).to_have_count(0)
    assert broker.get_json(path)["message_stats"]["deliver_get"] == 0

    submit_dialog(page, "Purge", "Purge")
    expect(page.locator(".tile").first).to_have_text("0ready")
    submit_dialog(page, "Unbind", "Unbind")
    assert len(broker.get_json(f"{path}/bindings")) == 1
    submit_dialog(page, "Delete", "Delete")
    expect(page.get_by_text("No queues yet.")).to_be_visible()
    open_link(page, "Exchanges")
    open_link(page, name)
    submit_dialog(page, "Delete", "Delete")
    assert name not in [exchange["name"] for exchange in broker.get_json("exchanges")]


def test_users_vhosts_and_connections_can_be_managed(page, broker):
    open_link(page, "Vhosts")
    submit_dialog(page, "Add vhost", "Add", name="shop", description=MARKUP)
    expect(find_rows(page, "shop")).to_contain_text(MARKUP)
    open_link(page, "Users")
    submit_dialog(page, "Add user", "Add", name="ann", password="secret")
    submit_dialog(page, "Set permissions", "Set", user="ann", vhost="shop")
    submit_dialog(page, "Edit", "Save", scope=find_rows(page, "ann"), tags="monitoring")
    expect(find_rows(page, "ann").first).to_contain_text("monitoring")
    save_screenshot(page, "users")
    _connection = broker.connect("shop", ("ann", "secret"), name=MARKUP)
    open_link(page, "Connections")
    expect(find_rows(page, "ann")).to_contain_text(MARKUP)
    save_screenshot(page, "connections")
    submit_dialog(page, "Close", "Close")
    expect(page.get_by_text("No connections.")).to_be_visible()
    open_link(page, "Users")
    submit_dialog(page, "Delete", "Delete", scope=find_rows(page, "ann"))
    open_link(page, "Vhosts")
    submit_dialog(page, "Delete", "Delete", scope=find_rows(page, "shop"))
    assert [len(broker.get_json(section)) for section in ("users", "vhosts")] == [1, 1]


def test_a_routing_key_highlights_its_queues_and_charts_update(page, broker):
    exchanges = [("orders", "topic", {"alternate-exchange": "unrouted"})]
    exchanges += [(name, "fanout", {}) for name in ("unrouted", "notify", "failed")]
    queues = {name: {} for name in ("audit", "shipping.eu", "shipping.us", "refunds", "email")}
    queues |= {"sms": {}, "unmatched": {}, "parked": {}}
    queues |= {"billing": {"x-dead-letter-exchange": "failed"}}
    bindings = [
        *[("orders", f"order.{region}.*", f"shipping.{region}") for region in ("eu", "us")],
        *[("orders", "order.*.created", "billing"), ("orders", "order.#", "audit")],
        *[("orders", "order.*.cancelled", "refunds"), ("orders", "order.*.created", "notify")],
        *[("notify", "", "email"), ("notify", "", "sms")],
        *[("unrouted", "", "unmatched"), ("failed", "", "parked")],
    ]
    import_topology(broker, exchanges, queues, bindings)
    open_link(page, "Topology")
    highlighted_queues = page.locator(".node.queue.highlighted .name")
    expect(page.get_by_label("Exchange")).to_have_value("orders")
    page.get_by_label("Routing key").press_sequentially("lost")
    expect(highlighted_queues).to_have_text(["unmatched"])
    page.get_by_label("Routing key").fill("order.eu.created")
    expect(highlighted_queues).to_have_text(["audit", "billing", "email", "shipping.eu", "sms"])
    assert broker.get_json("overview")["queue_totals"]["messages"] == 0

    with broker.connect() as connection:
        channel = connection.channel()
        for name in ("audit", "email", "sms", "shipping.eu", "shipping.us"):
            channel.basic.consume(queue=name, no_ack=True)
        for batch in range(1, 3):
            for _ in range(120):
                channel.basic.publish('{"id": 7}', "order.eu.created", "orders")
            expect(page.locator(".node", has_text="billing")).to_contain_text(f"{batch * 120} msg")
        save_screenshot(page, "topology", height=640)
        page.locator(".node", has_text="billing").click()
        expect(page.locator(".legend-entry.ready")).to_have_text("ready 240")
        for _ in range(60):
            channel.basic.publish('{"id": 8}', "order.us.created", "orders")
        expect(page.locator(".legend-entry.ready")).to_have_text("ready 300")
        expect(page.locator(".legend-entry.published")).not_to_have_text("published 0/s")
        save_screenshot(page, "queue")
        page.emulate_media(color_scheme="dark")
        open_link(page, "Overview")
        expect(find_rows(page, "billing")).to_contain_text("300")
        save_screenshot(page, "overview")


def test_a_consistent_hash_exchange_can_be_declared_bound_and_traced(page, broker):
    broker.request_json("PUT", "queues/%2F/q", {"durable": True})
    open_link(page, "Exchanges")
    submit_dialog(page, "Add exchange", "Add", name="shards", type="x-consistent-hash")
    open_link(page, "shards")
    open_dialog(page, "Add binding", destination="q")
    expect_dialog_error(page, "Bind", "The binding key must be an integer")
    submit_dialog(page, "Add binding", "Bind", destination="q", routingKey="1")
    open_link(page, "Topology")
    page.get_by_label("Routing key").fill("any")
    expect(page.locator(".node.queue.highlighted .name")).to_have_text(["q"])


@pytest.mark.parametrize("noun", ["policy", "operator policy"])
def test_policy_can_be_added_edited_and_deleted(page, broker, noun):
    broker.request_json("PUT", "queues/%2F/jobs", {"durable": True})
    open_link(page, "Policies")
    click_button(page, f"Add {noun}")
    fill_dialog(page, name="<b>", pattern="^j", target="queues", definitionJson='{"ttl": 1}')
    click_button(page, "Save")
    expect(page.get_by_role("dialog")).to_contain_text("not recognised")
    fill_dialog(page, definitionJson='{"max-length": 5}')
    confirm_dialog(page, "Save")
    click_button(page, "Edit")
    fill_dialog(page, priority="3")
    confirm_dialog(page, "Save")
    expect(page.get_by_role("row").filter(has_text="<b>")).to_contain_text("queuesmax-length: 53")
    open_link(page, "Queues")
    open_link(page, "jobs")
    expect(page.get_by_role("main")).to_contain_text(f"{noun}: <b>max-length: 5")
    open_link(page, "Policies")
    click_button(page, "Delete")
    confirm_dialog(page, "Delete")
    assert broker.get_json("queues/%2F/jobs")["effective_policy_definition"] == {}


def test_definitions_can_be_exported_and_imported(page, broker, tmp_path):
    broker.request_json("PUT", "queues/%2F/jobs", {"durable": True})
    with page.expect_download() as download:
        click_button(page, "Export definitions")
    exported = json.loads(download.value.path().read_text())
    broker.request_json("DELETE", "queues/%2F/jobs")
    (tmp_path / "file.json").write_text(json.dumps({**exported, "shovels": [{"name": "ha"}]}))
    click_button(page, "Import definitions")
    page.get_by_label("File").set_input_files(tmp_path / "file.json")
    click_button(page, "Import")
    expect(page.get_by_role("dialog")).to_contain_text("shovels[0] (name 'ha'): not supported")
    assert broker.get_json("queues/%2F/jobs")["durable"]


@pytest.mark.parametrize("number", [2**53 + 1, -(2**63), 1.0, 9 * 1.19])
def test_numbers_keep_their_value_and_type(page, broker, number):
    table_json = json.dumps({"rate": number})
    open_link(page, "Queues")
    submit_dialog(page, "Add queue", "Add", name="q", argumentsJson=table_json)
    expect(find_rows(page, "classic")).to_contain_text(f"rate: {number}")
    open_link(page, "Exchanges")
    submit_dialog(page, "Add exchange", "Add", name="x", type="headers", argumentsJson=table_json)
    open_link(page, "x")
    submit_dialog(page, "Add binding", "Bind", destination="q", argumentsJson=table_json)
    expect(find_rows(page, "queue q")).to_contain_text(f"rate: {number}")
    submit_dialog(page, "Publish", "Publish", headers=table_json)

    open_link(page, "Topology")
    expect(page.locator(".edge title")).to_have_text(f"rate={number}")
    page.get_by_label("Headers").fill(table_json)
    expect(page.locator(".node.queue.highlighted .name")).to_have_text(["q"])
    page.locator(".node.queue").click()
    message = {"routing_key": "q", "payload": "", "payload_encoding": "string"}
    properties = {"timestamp": 2**64 - 1, "headers": {"nested": [{"n": number}]}}
    broker.request_json(
        "POST", "exchanges/%2F/amq.default/publish", {**message, "properties": properties}
    )
    click_button(page, "Peek")
    expect(page.locator(".message").first).to_contain_text(f"rate: {number}")
    expect(page.locator(".message").last).to_contain_text(f"timestamp: {2**64 - 1}")
    expect(page.locator(".message").last).to_contain_text(f'nested: [{{"n":{number}}}]')

    open_link(page, "Overview")
    with page.expect_download() as download:
        click_button(page, "Export definitions")
    exported = json.loads(download.value.path().read_text())
    for section in ("queues", "exchanges", "bindings"):
        assert repr(exported[section][0]["arguments"]["rate"]) == repr(number), section


def test_invalid_arguments_are_refused(page, broker):
    open_link(page, "Queues")
    for table_json, expected_error in (("7", "JSON object"), (f'{{"n": {2**64}}}', "64-bit range")):
        open_dialog(page, "Add queue", name="q", argumentsJson=table_json)
        expect_dialog_error(page, "Add", expected_error)
    assert broker.get_json("queues") == []


def test_set_permissions_opens_with_the_current_patterns(page, broker):
    # A text input strips the line break, which must survive while the pattern is not edited.
    patterns = {"configure": "", "write": "^a\n", "read": "^b"}
    broker.request_json("PUT", "vhosts/shop")
    broker.request_json("PUT", "users/ann", {"password": "pw", "tags": ""})
    broker.request_json("PUT", "permissions/%2F/ann", patterns)
    open_link(page, "Users")
    submit_dialog(page, "Set permissions", "Set")
    assert broker.get_json("permissions/%2F/ann").items() >= patterns.items()

    open_dialog(page, "Set permissions")
    for user, vhost, expected in (("guest", "/", ".*"), ("ann", "/", "^b"), ("ann", "shop", "")):
        fill_dialog(page, user=user, vhost=vhost)
        expect(page.get_by_label("May read")).to_have_value(expected)
    fill_dialog(page, vhost="/", read="^c")
    confirm_dialog(page, "Set")
    assert broker.get_json("permissions/%2F/ann").items() >= {**patterns, "read": "^c"}.items()

    for method, body in (("PUT", {**patterns, "write": ""}), ("DELETE", None)):
        open_dialog(page, "Set permissions", read="^d")
        broker.request_json(method, "permissions/%2F/ann", body)
        expected_permissions = broker.get_json("permissions")
        expect_dialog_error(page, "Set", "changed after this form was opened")
        assert broker.get_json("permissions") == expected_permissions


def test_topic_permissions_are_set_and_cleared(page, broker):
    grant = {"user": "guest", "vhost": "/", "exchange": MARKUP, "write": "^a", "read": "^b"}
    open_link(page, "Users")
    submit_dialog(page, "Set topic permissions", "Set", **grant)
    assert broker.get_json("topic-permissions") == [grant]
    click_button(find_rows(page, MARKUP), "Clear")
    confirm_dialog(page, "Clear")
    assert broker.get_json("topic-permissions") == []


@pytest.mark.parametrize(("owner_key", "owner"), [("user", "guest"), ("vhost", "/")])
def test_a_limit_is_set_and_cleared(page, broker, owner_key, owner):
    open_link(page, f"{owner_key.title()}s")
    submit_dialog(page, "Set limit", "Set", value="7")
    expected_limits = [{owner_key: owner, "value": {"max-connections": 7}}]
    assert broker.get_json(f"{owner_key}-limits") == expected_limits
    click_button(find_rows(page, "max-connections"), "Clear")
    confirm_dialog(page, "Clear")
    assert broker.get_json(f"{owner_key}-limits") == []


def test_edit_user_writes_back_nothing_stale(page, broker):
    broker.request_json("PUT", "users/ann", {"password": "first", "tags": "management"})
    open_link(page, "Users")
    open_dialog(page, "Edit", find_rows(page, "ann"), tags="administrator")
    broker.request_json("PUT", "users/ann", {"password": "second", "tags": "management"})
    confirm_dialog(page, "Save")
    assert broker.send_request("GET", "whoami", credentials=("ann", "second")).json()["tags"] == [
        "administrator"
    ]

    open_dialog(page, "Edit", find_rows(page, "ann"), password="third")
    broker.request_json("PUT", "users/ann", {"password": "second", "tags": "monitoring"})
    confirm_dialog(page, "Save")
    assert broker.send_request("GET", "whoami", credentials=("ann", "third")).json()["tags"] == [
        "monitoring"
    ]

    open_dialog(page, "Edit", find_rows(page, "ann"), tags="monitoring, impersonator")
    broker.request_json("PUT", "users/ann", {"password": "third", "tags": ""})
    expect_dialog_error(page, "Save", "changed after this form was opened")
    assert broker.get_json("users/ann")["tags"] == []

    open_dialog(page, "Edit", find_rows(page, "ann"), password="fourth")
    broker.request_json("DELETE", "users/ann")
    expect_dialog_error(page, "Save", "was deleted")
    assert broker.send_request("GET", "users/ann").status_code == 404


def test_a_change_between_the_read_and_the_write_is_not_overwritten(page, broker):
    def change_before_put(route):
        if route.request.method == "PUT":
            broker.request_json(
                "PUT", "users/ann", {"password": "concurrent", "tags": "management"}
            )
        route.continue_()

    open_link(page, "Users")
    page.route("**/api/users/ann", change_before_put)
    open_dialog(page, "Add user", name="ann", password="first")
    expect_dialog_error(page, "Add", "already exists")
    open_dialog(page, "Edit", find_rows(page, "ann"), password="second")
    expect_dialog_error(page, "Save", "changed or deleted")
    assert broker.send_request("GET", "whoami", credentials=("ann", "concurrent")).ok


def test_the_last_administrator_cannot_be_deleted_or_demoted(page, broker):
    open_link(page, "Users")
    open_dialog(page, "Delete")
    expect_dialog_error(page, "Delete", "last administrator")
    open_dialog(page, "Edit", tags="monitoring")
    expect_dialog_error(page, "Save", "last administrator")
    assert broker.get_json("whoami")["tags"] == ["administrator"]


def test_a_thousand_queues_are_paginated_sorted_and_filtered(page, broker):
    queues = {f"tenant-{index:03}": {} for index in range(1000)}
    import_topology(
        broker, [("tenants", "direct", {})], queues, [("tenants", queue, queue) for queue in queues]
    )
    message = {"routing_key": "tenant-987", "payload": "", "payload_encoding": "string"}
    broker.request_json("POST", "exchanges/%2F/tenants/publish", message)
    open_link(page, "Queues")
    expect(page.get_by_text("1 to 50 of 1,000")).to_be_visible()
    click_button(page, "Next")
    expect(page.locator("tbody tr").first).to_contain_text("tenant-050")
    click_button(page, "Ready")
    expect(page.locator("tbody tr").first).to_contain_text("tenant-987")
    save_screenshot(page, "queues")
    page.get_by_label("Filter").fill("nant-12")
    expect(page.locator("tbody tr")).to_have_count(10)

    open_link(page, "Topology")
    expect(page.get_by_text("881 more nodes are not drawn")).to_be_visible()
    page.get_by_label("Routing key").fill("tenant-987")
    expect(page.locator(".node.queue.highlighted .name")).to_have_text(["tenant-987"])
    expect(page.locator(".node.queue.highlighted")).to_be_in_viewport()
    save_screenshot(page, "thousand")


def test_cross_site_requests_framing_and_dns_rebinding_are_refused(page, broker):
    class BlankPageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    other_site = ThreadingHTTPServer(("127.0.0.1", 0), BlankPageHandler)
    threading.Thread(target=other_site.serve_forever, daemon=True).start()
    # In the worst case the browser has cached Basic credentials, and sends them automatically.
    url_with_credentials = broker.url.replace("//", "//guest:guest@")
    assert page.goto(f"{url_with_credentials}/api/whoami").json()["name"] == "guest"
    post_script = """url => fetch(url, {method: "POST", mode: "no-cors", credentials: "include",
        body: '{"queues": [{"name": "injected"}]}'}).catch(() => {})"""
    iframe_script = """url => new Promise(onload => document.body.append(
        Object.assign(document.createElement("iframe"), {src: url, onload})))"""
    for host in ("other.test", "127.0.0.1"):
        page.goto(f"http://{host}:{other_site.server_port}")
        page.evaluate(post_script, f"{broker.url}/api/definitions")
        page.evaluate(iframe_script, broker.url)
        assert not page.frames[1].url.startswith(broker.url)
    other_site.shutdown()
    assert broker.get_json("queues") == []

    rebinding_url = f"http://guest:guest@rebound.test:{broker.http_port}/api/whoami"
    assert page.goto(rebinding_url).status == 403
