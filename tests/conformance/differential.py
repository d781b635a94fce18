"""Executes the same random methods on two brokers, and reports where they differ.

    ./run --differential REFERENCE_URL CANDIDATE_URL [--first SEED] [--seeds N] [--steps N]

After each method it compares the methods that the brokers sent and every queue's counts. After the
last method it compares the messages that remain in the queues.
"""

import argparse
import random
import re
import sys
import time
import uuid
from collections import defaultdict
from contextlib import suppress

from client import Broker, ChannelClosed, ConnectionClosed, Disconnected
from method_generator import MethodGenerator

CONNECTION_COUNT = 2
# A channel key is (connection index, channel number).
CHANNEL_KEYS = [(0, 1), (0, 2), (1, 1)]
OBSERVER_CHANNEL_NUMBER = 9
# For each attempt at a seed, the seconds to wait for the two observations to become equal. RabbitMQ
# has races, so a difference is reported only if it occurs in every attempt.
ATTEMPT_TIMEOUTS = [0.1, 0.3, 1.5]
GENERATED_NAME_PATTERN = re.compile(r"(amq\.rabbitmq\.reply-to\.|amq\.ctag-)[\w+/=.-]+")


class BrokerSession:
    """The connections to one broker, and the methods received since the last executed one."""

    def __init__(self, url, generator):
        self.broker, self.generator = Broker(url), generator
        for name in [*generator.queues, generator.dead_letter_queue]:
            self.broker.track_resource("queue", name)
        for name in generator.exchanges:
            self.broker.track_resource("exchange", name)
        self.connections, self.channels = {}, {}
        self.received = defaultdict(list)
        self.unacked_tags, self.consumers = defaultdict(set), defaultdict(list)
        self.unconfirmed, self.publish_counts, self.queue_reservations = {}, {}, {}

    def get_channel(self, channel_key):
        """Returns the channel for `channel_key`, and opens it and its connection if necessary."""
        if channel_key[0] not in self.connections:
            self.connections[channel_key[0]] = self.broker.connect()
        if channel_key not in self.channels:
            self.channels[channel_key] = self.connections[channel_key[0]].open_channel(
                channel_key[1]
            )
        return self.channels[channel_key]

    def remove_channel_state(self, channel_key):
        for channel_state in (
            self.channels,
            self.unacked_tags,
            self.consumers,
            self.unconfirmed,
            self.queue_reservations,
        ):
            channel_state.pop(channel_key, None)

    def close_connection(self, connection_index):
        self.connections.pop(connection_index).close_socket()
        for channel_key in [
            channel_key for channel_key in self.channels if channel_key[0] == connection_index
        ]:
            self.remove_channel_state(channel_key)

    def reserve_queue(self, channel_key, name, arguments):
        """Returns whether the method `name` may receive from its queue, and records that it does.
        When a connection closes, RabbitMQ redelivers a quorum queue's messages among its closing
        consumers in nondeterministic order. So each connection is limited to one consumer of a
        queue, or to Basic.Get on one channel."""
        if name not in ("Basic.Consume", "Basic.Get"):
            return True
        queue = arguments["queue"]
        reservations = [
            (holder_key, methods_by_queue[queue])
            for holder_key, methods_by_queue in self.queue_reservations.items()
            if holder_key[0] == channel_key[0] and queue in methods_by_queue
        ]
        if queue and (
            not reservations
            or reservations == [(channel_key, "Basic.Get")] == [(channel_key, name)]
        ):
            self.queue_reservations.setdefault(channel_key, {})[queue] = name
            return True
        return False

    def execute_method(self, channel_key, name, arguments):
        self.received.clear()
        channel = self.get_channel(channel_key)
        if name == "Connection.Close":
            channel.connection.close()
            self.close_connection(channel_key[0])
        elif name == "Channel.Close":
            channel.close()
            self.remove_channel_state(channel_key)
        elif name == "Basic.Publish":
            channel.publish(**arguments)
            if channel_key in self.unconfirmed:
                self.publish_counts[channel_key] += 1
                self.unconfirmed[channel_key].add(self.publish_counts[channel_key])
        else:
            channel.send_method(name, **arguments)
            if name == "Tx.Commit":  # Sending a method before Tx.CommitOk is an error.
                self.receive_methods_until(channel_key, final_method_name="Tx.CommitOk")
        if tag := arguments.get("delivery_tag"):
            self.unacked_tags[channel_key] -= set(
                range(0 if arguments.get("multiple") else tag, tag + 1)
            )

    def receive_methods_until(self, channel_key, final_method_name="Channel.FlowOk"):
        """Records methods until `final_method_name`. By default, Channel.Flow is the barrier."""
        channel = self.channels[channel_key]
        try:
            if final_method_name == "Channel.FlowOk":
                channel.send_method("Channel.Flow", active=True)
            while (method := channel.receive_method()).name != final_method_name:
                self.record_method(channel_key, method)
        except ChannelClosed as closed:
            self.record_method(channel_key, closed.args[0])
            self.remove_channel_state(channel_key)
        except ConnectionClosed as closed:
            self.record_method(channel_key[0], closed.args[0])
            self.close_connection(channel_key[0])

    def record_method(self, channel_key, method):
        if method.name in ("Basic.Ack", "Basic.Nack"):
            pending_tags, last_tag = self.unconfirmed[channel_key], method.delivery_tag
            confirmed_tags = (
                {tag for tag in pending_tags if tag <= last_tag} if method.multiple else {last_tag}
            )
            pending_tags -= confirmed_tags
            self.received[channel_key, "confirms"] += [(tag, method.name) for tag in confirmed_tags]
            self.received[channel_key, "confirms"].sort()
            return
        if method.name == "Confirm.SelectOk" and channel_key not in self.unconfirmed:
            self.unconfirmed[channel_key], self.publish_counts[channel_key] = set(), 0
        if method.name == "Queue.DeclareOk" and method.queue in self.generator.streams:
            method.message_count = None  # RabbitMQ updates this count only periodically.
        if method.name == "Basic.ConsumeOk":
            self.consumers[channel_key].append(method.consumer_tag)
        if method.name in ("Basic.Deliver", "Basic.GetOk"):
            self.unacked_tags[channel_key].add(method.delivery_tag)
        # Order is deterministic only among the methods of one consumer.
        consumer_tag = (
            method.consumer_tag if method.name in ("Basic.Deliver", "Basic.Cancel") else ""
        )
        self.received[channel_key, consumer_tag].append(describe_method(method))

    def collect_observation(self, first_channel_key):
        """Returns the methods received since the last executed one, and each queue's counts."""
        for channel_key in [first_channel_key, *CHANNEL_KEYS]:
            if channel_key in self.channels:
                self.receive_methods_until(channel_key)
        counts = {
            name: self.get_queue_counts(name)
            for name in [*self.generator.queues, self.generator.dead_letter_queue]
        }
        for channel_key in CHANNEL_KEYS:
            if channel_key in self.channels:
                self.receive_methods_until(channel_key)
        return dict(self.received) | counts

    def run_query(self, query):
        """Runs `query` on each connection until one has access, as a queue may be exclusive."""
        for connection_index in range(CONNECTION_COUNT):
            try:
                return query(self.get_channel((connection_index, OBSERVER_CHANNEL_NUMBER)))
            except ChannelClosed as closed:
                self.remove_channel_state((connection_index, OBSERVER_CHANNEL_NUMBER))
                if closed.args[0].reply_code != 405:
                    break
            except ConnectionClosed:
                self.close_connection(connection_index)
                break
        return None

    def get_queue_counts(self, queue):
        status = self.run_query(lambda channel: channel.get_queue_status(queue))
        if status and queue in self.generator.streams:
            return "exists"
        return status and (status.message_count, status.consumer_count)

    def drain_messages(self, queue):
        def get_all_messages(channel):
            return [
                describe_method(message)
                for message in iter(lambda: channel.get_message(queue, True), None)
            ]

        messages = self.run_query(get_all_messages)
        for message in messages or []:
            del message["delivery_tag"], message["message_count"]
        # Dead letters from different queues arrive in any order.
        return (
            sorted(messages, key=repr)
            if messages and queue == self.generator.dead_letter_queue
            else messages
        )


def describe_method(method):
    """Returns the fields of `method` as text, with timestamps and generated names normalized."""
    fields = vars(method).copy()
    if fields.pop("raw_properties", None):
        fields["properties"] = method.properties
        if "headers" in method.properties:
            fields["properties"]["headers"] = re.sub(
                r"'T', value=\d{10}", "now", repr(method.typed_headers)
            )
    return {name: GENERATED_NAME_PATTERN.sub(r"\1", str(value)) for name, value in fields.items()}


def strip_delivery_tags(observation):
    return re.sub(r"'delivery_tag': '\d+'", "", repr(sorted(observation.items(), key=repr)))


def run_seed(urls, seed, step_count, timeout):
    """Returns the number of executed methods, and a report if the brokers differed."""
    rng = random.Random(seed)
    generator = MethodGenerator(rng, f"d{uuid.uuid4().hex[:6]}", Broker(urls[0]).user)
    reference, candidate = sessions = [BrokerSession(url, generator) for url in urls]
    setup_methods, log = list(generator.generate_setup_methods()), []

    def build_report(expected, actual):
        keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
        lines = [
            f"{key}\n  reference {expected.get(key)}\n  candidate {actual.get(key)}" for key in keys
        ]
        return len(log), "\n".join(log + lines)

    try:
        for _ in range(step_count):
            channel_key = rng.choice(CHANNEL_KEYS)
            name, arguments = (
                setup_methods.pop(0)
                if setup_methods
                else generator.generate_method(candidate.unacked_tags[channel_key])
            )
            if name == "Basic.Cancel":
                arguments = {
                    "consumer_tag": rng.choice([*candidate.consumers[channel_key][-2:], "none"])
                }
            if "quorum" in generator.queue_types and not candidate.reserve_queue(
                channel_key, name, arguments
            ):
                continue
            log.append(f"{channel_key} {name} {arguments}")
            for session in sessions:
                session.execute_method(channel_key, name, arguments)
            deadline = time.monotonic() + timeout
            while (expected := reference.collect_observation(channel_key)) != (
                actual := candidate.collect_observation(channel_key)
            ):
                if "'reply_text': 'INTERNAL_ERROR'" in repr(expected):
                    return len(log), None  # The reference crashed, so there is no result.
                if strip_delivery_tags(expected) == strip_delivery_tags(actual):
                    return len(log), None  # Deliveries from two queues raced for tags.
                if time.monotonic() > deadline:
                    return build_report(expected, actual)
                time.sleep(0.005)
        queues = [*generator.queues, generator.dead_letter_queue]
        expected, actual = (
            {name: session.drain_messages(name) for name in queues} for session in sessions
        )
        return (len(log), None) if expected == actual else build_report(expected, actual)
    except (Disconnected, TimeoutError) as error:
        return len(log), "\n".join([*log, repr(error)])
    finally:
        for session in sessions:
            with suppress(Disconnected, TimeoutError):
                session.broker.delete_resources()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("urls", nargs=2, metavar="URL", help="reference and candidate URLs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=120, help="the number of methods per seed")
    options = parser.parse_args()
    total_method_count, failed_seeds = 0, []
    for seed in range(options.first, options.first + options.seeds):
        for timeout in ATTEMPT_TIMEOUTS:
            method_count, difference = run_seed(options.urls, seed, options.steps, timeout)
            if not difference:
                break
        else:
            failed_seeds.append(seed)
            print(f"== seed {seed} differs\n{difference}", flush=True)
        total_method_count += method_count
    summary = f"{total_method_count} methods in {options.seeds} seeds"
    print(f"{summary}; seeds that differ: {failed_seeds or 'none'}")
    return bool(failed_seeds)


if __name__ == "__main__":
    sys.exit(main())
