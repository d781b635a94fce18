//! Exports a topology as an AsyncAPI document.

use serde_json::{Map, Value, json};

use super::format_selector;
use crate::model::{
    message::descriptor::MessageDescriptor,
    topology::{
        Topology,
        exchange::{ExchangeKind, ExchangeSpec},
        queue::QueueSpec,
    },
};

const BINDING_VERSION: &str = "0.3.0";

/// The sections of an AsyncAPI document under construction.
#[derive(Default)]
struct Document {
    channels: Map<String, Value>,
    operations: Map<String, Value>,
    messages: Map<String, Value>,
}

/// Returns `prefix` followed by the escaped `name`. The key is valid in AsyncAPI and in a JSON
/// pointer, and different names produce different keys.
fn create_key(prefix: &str, name: &str) -> String {
    let is_safe =
        |character: char| character.is_ascii_alphanumeric() || character == '.' || character == '-';
    let name: String = name
        .chars()
        .map(|character| {
            if is_safe(character) {
                character.to_string()
            } else {
                format!("_{:x}_", u32::from(character))
            }
        })
        .collect();
    format!("{prefix}{name}")
}

fn create_reference(path: &str, key: &str) -> Value {
    json!({ "$ref": format!("#/{path}/{key}") })
}

/// Sets the `description` member of `object`, unless `description` is blank.
fn add_description(mut object: Value, description: &str) -> Value {
    if !description.trim().is_empty() {
        object["description"] = description.trim().into();
    }
    object
}

/// Creates the AMQP channel binding object for `spec`, or for the default exchange if `spec` is
/// `None`.
fn create_exchange_binding(spec: Option<&ExchangeSpec>) -> Value {
    let mut exchange = json!({ "name": "", "type": "default" });
    if let Some(spec) = spec {
        exchange =
            json!({ "name": spec.name, "durable": spec.durable, "autoDelete": spec.auto_delete });
        if !matches!(spec.kind, ExchangeKind::Plugin(_)) {
            exchange["type"] = spec.kind.as_str().into();
        }
    }
    json!({ "amqp": { "is": "routingKey", "exchange": exchange, "bindingVersion": BINDING_VERSION } })
}

impl Document {
    fn add_operation(&mut self, action: &str, channel: &str) {
        let operation =
            json!({ "action": action, "channel": create_reference("channels", channel) });
        self.operations.insert(format!("{action}.{channel}"), operation);
    }

    /// Adds the message `descriptor` and the channel that it is sent on. Returns the message's key.
    fn add_message(
        &mut self,
        descriptor: &MessageDescriptor,
        exchange: Option<&ExchangeSpec>,
    ) -> String {
        let key = create_key("", descriptor.name);
        let message = json!({ "name": descriptor.name, "contentType": descriptor.content_type });
        self.messages.insert(key.clone(), add_description(message, descriptor.description));

        let fields = descriptor.key.split('{').skip(1).filter_map(|rest| rest.split_once('}'));
        let parameters: Value = fields.map(|(field, _)| (field, json!({}))).collect();
        let mut channel = json!({
            "address": descriptor.key,
            "messages": { &key: create_reference("components/messages", &key) },
            "bindings": create_exchange_binding(exchange),
        });
        if descriptor.key.contains('{') {
            channel["parameters"] = parameters;
        }
        let channel_key =
            create_key("message.", &format!("{}.{}", descriptor.name, descriptor.key));
        self.channels.insert(channel_key.clone(), add_description(channel, descriptor.description));
        self.add_operation("send", &channel_key);
        key
    }

    /// Adds the channel `key` for the queue `spec`, which carries `messages`.
    fn add_queue(&mut self, spec: &QueueSpec, key: &str, messages: Value) {
        let queue = json!({
            "name": spec.name,
            "durable": spec.durable,
            "exclusive": spec.exclusive,
            "autoDelete": spec.auto_delete,
        });
        let bindings: String = spec
            .sources
            .iter()
            .map(|(source, selector)| {
                format!("\n\nBound to `{source}` by `{}`.", format_selector(selector))
            })
            .collect();
        // AsyncAPI would parse braces in an address as parameters.
        let address =
            Some(&spec.name).filter(|name| !name.is_empty() && !name.contains(['{', '#', '?']));
        let channel = json!({
            "address": address,
            "messages": messages,
            "bindings": { "amqp": { "is": "queue", "queue": queue, "bindingVersion": BINDING_VERSION } },
        });
        self.channels.insert(
            key.to_owned(),
            add_description(channel, &format!("{}{bindings}", spec.metadata.description)),
        );
    }
}

impl Topology {
    /// Returns an AsyncAPI 3 document in JSON. The document has a channel for each exchange, queue
    /// and message type, and no payload schemas.
    pub fn to_asyncapi(&self, title: &str, version: &str) -> String {
        let mut document = Document::default();
        for spec in self.exchanges() {
            let channel =
                json!({ "address": null, "bindings": create_exchange_binding(Some(spec)) });
            document.channels.insert(
                create_key("exchange.", &spec.name),
                add_description(channel, &spec.metadata.description),
            );
        }
        for (index, spec) in self.queues().enumerate() {
            let mut messages = Map::new();
            for descriptor in spec
                .metadata
                .descriptor
                .iter()
                .flat_map(MessageDescriptor::collect_leaves)
                .filter(|descriptor| !descriptor.name.is_empty())
            {
                let key = document.add_message(descriptor, self.find_exchange(descriptor));
                messages.insert(key.clone(), create_reference("components/messages", &key));
            }
            let key = if spec.name.is_empty() {
                format!("server-named.{index}")
            } else {
                create_key("queue.", &spec.name)
            };
            if !messages.is_empty() || !spec.sources.is_empty() {
                document.add_operation("receive", &key);
            }
            document.add_queue(spec, &key, messages.into());
        }
        let Document { channels, operations, messages } = document;
        let document = json!({
            "asyncapi": "3.0.0",
            "info": { "title": title, "version": version },
            "channels": channels,
            "operations": operations,
            "components": { "messages": messages },
        });
        format!("{document:#}\n")
    }
}
