//! Exports a topology in RabbitMQ's definitions format.

use serde_json::{Value, json};

use crate::{
    error::Result,
    model::topology::{Topology, binding::Sources},
};

impl Topology {
    /// Returns RabbitMQ's definitions JSON for `vhost`, in the format that `rabbitmqctl
    /// import_definitions` reads.
    ///
    /// Exclusive and server-named queues are omitted, because they belong to a connection.
    pub fn to_definitions(&self, vhost: &str) -> Result<String> {
        self.validate()?;
        let (mut exchanges, mut queues, mut bindings) = (Vec::new(), Vec::new(), Vec::new());
        let mut add_bindings = |destination_type: &str, destination: &str, sources: &Sources| {
            bindings.extend(sources.iter().map(|(source, selector)| -> Value {
                json!({
                    "vhost": vhost,
                    "source": source,
                    "destination": destination,
                    "destination_type": destination_type,
                    "routing_key": selector.key,
                    "arguments": selector.arguments.to_json(),
                })
            }));
        };
        for spec in self.exchanges() {
            exchanges.push(json!({
                "vhost": vhost,
                "name": spec.name,
                "type": spec.kind.as_str(),
                "durable": spec.durable,
                "auto_delete": spec.auto_delete,
                "internal": spec.internal,
                "arguments": spec.arguments.to_json(),
            }));
            add_bindings("exchange", &spec.name, &spec.sources);
        }
        for spec in self.queues.values().filter(|spec| !spec.exclusive) {
            queues.push(json!({
                "vhost": vhost,
                "name": spec.name,
                "durable": spec.durable,
                "auto_delete": spec.auto_delete,
                "arguments": spec.build_exported_arguments().to_json(),
            }));
            add_bindings("queue", &spec.name, &spec.sources);
        }
        Ok(format!(
            "{:#}\n",
            json!({ "exchanges": exchanges, "queues": queues, "bindings": bindings })
        ))
    }
}
