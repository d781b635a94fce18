"""Generates random AMQP methods for the differential test. Most are valid, and some are not."""

from wire import Field

ROUTING_KEYS = ["", "a", "b", "a.b", "a.b.c", "b.a", ".", "a..b"]
BINDING_PATTERNS = [*ROUTING_KEYS, "#", "*", "a.*", "*.b", "a.#", "#.b", "#.#", "*.#.*", "#.b.#"]
EXCHANGE_TYPES = ["direct", "fanout", "topic", "headers"]
# Small positive numbers are excluded: as a TTL, their expiry would race with the next method.
UNUSUAL_VALUES = [0, -1, 700_000, 2**40, "", "text", True, 1.5, None, Field("b", -3), Field("T", 5)]
HEADER_VALUES = [1, Field("b", 1), 2, "v", b"v", True, None, 1.5, Field("f", 1.5), [1], {"k": 1}]
QUEUE_ARGUMENTS = {
    "x-expires": [600_000],
    "x-message-ttl": [0, 600_000],
    "x-max-length": [0, 1, 2, 5],
    "x-max-length-bytes": [0, 8, 30],
    "x-overflow": ["drop-head", "reject-publish", "reject-publish-dlx"],
    "x-single-active-consumer": [True, False],
    "x-max-priority": [0, 2, 10],
    "x-queue-mode": ["lazy", "default"],
    "x-queue-version": [2],
    "x-queue-leader-locator": ["balanced", "client-local"],
    "x-delivery-limit": [0, 1, 2, -1],
    "x-dead-letter-strategy": ["at-most-once"],
    "x-quorum-initial-group-size": [1, 3],
    "x-max-age": ["1h", "7D"],
    "x-stream-max-segment-size-bytes": [1_000_000],
    "x-initial-cluster-size": [1],
    "x-unknown": [1],
}
COMMON_ARGUMENTS = [
    "x-message-ttl",
    "x-max-length",
    "x-max-length-bytes",
    "x-overflow",
    "x-expires",
]
ARGUMENTS_BY_QUEUE_TYPE = {
    "classic": [*COMMON_ARGUMENTS, "x-max-priority", "x-single-active-consumer"],
    "quorum": [*COMMON_ARGUMENTS, "x-delivery-limit", "x-single-active-consumer"],
    "stream": ["x-max-age"],
}


class MethodGenerator:
    """Each `generate_*` method that builds an AMQP method returns its name and its arguments."""

    def __init__(self, rng, prefix, user):
        self.rng, self.user, self.publish_count = rng, user, 0
        self.queues = [f"{prefix}-q{index}" for index in range(3)]
        self.exchanges = [f"{prefix}-x{index}" for index in range(3)]
        # Dead letters use a separate queue, because in RabbitMQ they race with other messages.
        self.dead_letter_queue = f"{prefix}-dead"
        self.declarations, self.streams = {}, set()
        self.queue_types = rng.choice(
            [["classic"]] * 3 + [["quorum"]] * 2 + [list(ARGUMENTS_BY_QUEUE_TYPE)]
        )

    def generate_setup_methods(self):
        """Yields the declarations and bindings with which every seed starts."""
        yield "Queue.Declare", {"queue": self.dead_letter_queue, "durable": True}
        yield from (self.generate_queue_declare(name) for name in self.queues)
        yield from (self.generate_exchange_declare(name) for name in self.exchanges)
        yield from (self.generate_binding_change() for _ in range(5))

    def generate_method(self, unacked_tags):
        """Returns a random method. `unacked_tags` holds the channel's unsettled delivery tags."""
        weights = {
            self.generate_publish: 36,
            lambda: self.generate_settlement(unacked_tags): 24 if unacked_tags else 0.3,
            self.generate_get: 8,
            self.generate_consume: 6,
            self.generate_cancel: 3,
            self.generate_qos: 4,
            self.generate_queue_declare: 5,
            self.generate_exchange_declare: 3,
            self.generate_binding_change: 6,
            self.generate_deletion: 3,
            self.generate_channel_mode: 3,
            self.generate_close: 1.5,
        }
        return self.rng.choices(list(weights), list(weights.values()))[0]()

    def draw_boolean(self, probability):
        """Returns True with the given `probability`."""
        return self.rng.random() < probability

    def choose_value(self, usual_values, unusual_values=()):
        """Chooses from `unusual_values`, if any, with probability 0.03, or else `usual_values`."""
        return self.rng.choice(
            unusual_values if unusual_values and self.draw_boolean(0.03) else usual_values
        )

    def choose_queue(self):
        return self.choose_value(self.queues, ["", "amq.none", self.queues[0] + "\n"])

    def choose_exchange(self):
        return self.choose_value(self.exchanges, ["", "amq.none", self.exchanges[0] + "\r"])

    def generate_headers(self):
        names = self.rng.sample(["k", "h", "x-k"], self.rng.randint(0, 2))
        return {name: self.choose_value(HEADER_VALUES) for name in names}

    def choose_declaration(self, name, new_declaration):
        """Returns the previous declaration of `name` with probability 0.7, or else the new one."""
        if name not in self.declarations or self.draw_boolean(0.3):
            self.declarations[name] = new_declaration
        return self.declarations[name] | {"passive": self.draw_boolean(0.04)}

    def generate_queue_declare(self, name=None):
        name, queue_type = name or self.choose_queue(), self.choose_value(self.queue_types)
        names = [name for name in ARGUMENTS_BY_QUEUE_TYPE[queue_type] if self.draw_boolean(0.22)]
        names += [self.choose_value(list(QUEUE_ARGUMENTS))] * self.draw_boolean(0.1)
        arguments = {
            name: self.choose_value(QUEUE_ARGUMENTS[name], UNUSUAL_VALUES) for name in sorted(names)
        }
        if queue_type == "quorum" and arguments.get("x-overflow") == "reject-publish":
            # The brokers intentionally differ for other limits: see docs/compatibility.md.
            arguments |= {name: 0 for name in arguments if name.startswith("x-max-length")}
        if queue_type != "classic" or self.draw_boolean(0.2):
            arguments["x-queue-type"] = queue_type
        if queue_type != "stream" and self.draw_boolean(0.6):
            arguments["x-dead-letter-exchange"] = self.choose_value([""], [1])
            arguments["x-dead-letter-routing-key"] = self.choose_value(
                [self.dead_letter_queue], [1]
            )
        flag_probability = 0.15 if queue_type == "classic" else 0.02
        flags = {
            "auto_delete": self.draw_boolean(flag_probability),
            "exclusive": self.draw_boolean(flag_probability / 2),
        }
        # A server-named queue would differ between the brokers, and would not be deleted.
        name = name or self.queues[0]
        if queue_type == "stream":
            self.streams.add(name.strip())
        new_declaration = {
            "queue": name,
            "durable": not self.draw_boolean(flag_probability),
            **flags,
        }
        return "Queue.Declare", self.choose_declaration(
            name, new_declaration | {"arguments": dict(sorted(arguments.items()))}
        )

    def generate_exchange_declare(self, name=None):
        name = name or self.choose_exchange()
        alternate = self.choose_value([*self.exchanges, ""], [1])
        new_declaration = {
            "exchange": name,
            "exchange_type": self.choose_value(EXCHANGE_TYPES, ["no-such-type"]),
            "durable": self.draw_boolean(0.5),
            "auto_delete": self.draw_boolean(0.15),
            "internal": self.draw_boolean(0.05),
            "arguments": {"alternate-exchange": alternate} if self.draw_boolean(0.25) else {},
        }
        return "Exchange.Declare", self.choose_declaration("x" + name, new_declaration)

    def generate_binding_change(self):
        previous_bindings = self.declarations.setdefault("bindings", [])
        if previous_bindings and self.draw_boolean(0.3):
            name, arguments = self.choose_value(previous_bindings)
            return name.replace("Bind", "Unbind"), arguments
        table = self.generate_headers() if self.draw_boolean(0.5) else {}
        if self.draw_boolean(0.3):
            table["x-match"] = self.choose_value(
                ["all", "any", "all-with-x", "any-with-x"], ["most", 1]
            )
        common_arguments = {"routing_key": self.choose_value(BINDING_PATTERNS), "arguments": table}
        if self.draw_boolean(0.25):
            endpoints = {"source": self.choose_exchange(), "destination": self.choose_exchange()}
            previous_bindings.append(("Exchange.Bind", endpoints | common_arguments))
        else:
            endpoints = {"exchange": self.choose_exchange(), "queue": self.choose_queue()}
            previous_bindings.append(("Queue.Bind", endpoints | common_arguments))
        return previous_bindings[-1]

    def generate_publish(self):
        uses_default_exchange = self.draw_boolean(0.6)
        keys = self.queues if uses_default_exchange else ROUTING_KEYS
        optional_properties = {
            "delivery_mode": (0.5, [1, 2], [0, 3]),
            "priority": (0.4, [0, 1, 4, 5, 9, 200], []),
            "expiration": (0.15, ["0", "600000", "+600000", "0600000"], ["", "-1", "1x", "9" * 12]),
            "user_id": (0.05, [self.user], ["other-user"]),
            "reply_to": (0.05, ["replies"], ["amq.rabbitmq.reply-to"]),
            "timestamp": (0.05, [0, 1_700_000_000], []),
            "message_type": (0.05, ["kind"], []),
            "app_id": (0.05, ["app"], []),
            "cluster_id": (0.02, ["cluster"], []),
        }
        properties = {
            name: self.choose_value(usual_values, unusual_values)
            for name, (probability, usual_values, unusual_values) in optional_properties.items()
            if self.draw_boolean(probability)
        }
        if properties.get("expiration") == "0":
            properties.pop("priority", None)  # The brokers intentionally differ here too.
        if self.draw_boolean(0.5):
            properties["headers"] = self.generate_headers()
            for name in ("CC", "BCC"):
                if self.draw_boolean(0.12):
                    properties["headers"][name] = self.choose_value(
                        [[self.choose_value(keys)], []], ["a", [1]]
                    )
        self.publish_count += 1
        return "Basic.Publish", {
            "exchange": "" if uses_default_exchange else self.choose_exchange(),
            "routing_key": self.choose_value(keys, ["unbound"]),
            "body": str(self.publish_count) + "." * self.rng.randint(0, 6),
            "mandatory": self.draw_boolean(0.3),
            "immediate": self.draw_boolean(0.001),
            **properties,
        }

    def generate_settlement(self, unacked_tags):
        tag = {"delivery_tag": self.choose_value(sorted(unacked_tags) or [1], [0, 1, 999])}
        multiple, requeue = (
            {"multiple": self.draw_boolean(0.3)},
            {"requeue": self.draw_boolean(0.6)},
        )
        return self.choose_value(
            [
                ("Basic.Ack", tag | multiple),
                ("Basic.Nack", tag | multiple | requeue),
                ("Basic.Reject", tag | requeue),
            ],
            [("Basic.Recover", {"requeue": True}), ("Basic.RecoverAsync", requeue)],
        )

    def generate_get(self):
        return "Basic.Get", {"queue": self.choose_queue(), "no_ack": self.draw_boolean(0.3)}

    def generate_consume(self):
        arguments = {}
        if self.draw_boolean(0.25):
            arguments["x-priority"] = self.choose_value([-1, 0, 5], ["high"])
        elif "stream" in self.queue_types and self.draw_boolean(0.5):
            arguments["x-stream-offset"] = self.choose_value(
                ["first", "next", 0, "1h"], ["invalid"]
            )
        return "Basic.Consume", {
            "queue": self.choose_value([self.choose_queue()], ["amq.rabbitmq.reply-to"]),
            "consumer_tag": f"c{self.rng.randrange(10**6)}",
            "no_ack": self.draw_boolean(0.15),
            "exclusive": self.draw_boolean(0.06),
            "arguments": arguments,
        }

    def generate_cancel(self):
        """The caller adds the `consumer_tag` of one of the channel's consumers."""
        return "Basic.Cancel", {}

    def generate_qos(self):
        return "Basic.Qos", {
            "prefetch_count": self.choose_value([0, 1, 1, 2, 3]),
            "global_": self.draw_boolean(0.1),
        }

    def generate_deletion(self):
        is_conditional = self.draw_boolean(0.2)
        return self.choose_value(
            [
                ("Queue.Purge", {"queue": self.choose_queue()}),
                ("Queue.Delete", {"queue": self.choose_queue(), "if_empty": is_conditional}),
                ("Queue.Delete", {"queue": self.choose_queue(), "if_unused": is_conditional}),
                (
                    "Exchange.Delete",
                    {"exchange": self.choose_exchange(), "if_unused": is_conditional},
                ),
            ]
        )

    def generate_channel_mode(self):
        return self.choose_value(
            ["Confirm.Select"] * 3 + ["Tx.Select", "Tx.Commit", "Tx.Rollback"]
        ), {}

    def generate_close(self):
        return self.choose_value(["Channel.Close"] * 3 + ["Connection.Close"]), {"reply_code": 200}
