//! Exports a broker's definitions as JSON.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{
    admin::{Admin, VhostAdmin},
    management::{
        PRODUCT, RABBITMQ_VERSION, VERSION,
        json::{is_empty_value, merge_objects},
        limit_representation::{VHOST_LIMITS_COMPONENT, serialize_limits},
        representation,
    },
    model::{
        definition::Destination,
        error::Refusal,
        limit::LimitKind,
        password::{Hashing, PasswordHash},
        user::User,
    },
};

#[derive(Default)]
struct Topology {
    exchanges: Vec<Value>,
    queues: Vec<Value>,
    bindings: Vec<Value>,
    policies: Vec<Value>,
    parameters: Vec<Value>,
}

impl Topology {
    /// Adds the topology of `vhost`, except what cannot be redeclared: built-in exchanges,
    /// exclusive queues and server-named queues.
    fn add(&mut self, vhost: &VhostAdmin) {
        let name = vhost.vhost_name();
        let is_reserved = |name: &str| name.is_empty() || name.starts_with("amq.");
        super::policies::export_policies(vhost, &mut self.policies, &mut self.parameters);
        let limits =
            serialize_limits(&Admin { node: vhost.node.clone() }, LimitKind::VHOST_KINDS, name);
        if !is_empty_value(&limits) {
            self.parameters.push(json!({
                "vhost": name,
                "component": VHOST_LIMITS_COMPONENT,
                "name": "limits",
                "value": limits,
            }));
        }
        let mut exported = HashSet::new();
        for exchange in vhost.exchanges() {
            if !is_reserved(&exchange.name) {
                let item = representation::serialize_exchange(name, &exchange);
                self.exchanges.push(representation::add_typed_arguments(item, &exchange.arguments));
            }
            exported.insert(Destination::Exchange(exchange.name));
        }
        for queue in vhost.queues() {
            if queue.owner.is_none() && !is_reserved(&queue.definition.name) {
                let item = representation::serialize_queue(name, &queue.definition);
                self.queues
                    .push(representation::add_typed_arguments(item, &queue.definition.arguments));
                exported.insert(Destination::Queue(queue.definition.name));
            }
        }
        for binding in vhost.bindings() {
            let source = Destination::Exchange(binding.source.clone());
            if exported.contains(&source) && exported.contains(&binding.destination) {
                let item = representation::serialize_binding(name, &binding);
                self.bindings.push(representation::add_typed_arguments(item, &binding.arguments));
            }
        }
    }

    fn into_file(self, format: &str) -> Value {
        json!({
            "rabbit_version": RABBITMQ_VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "product_name": PRODUCT,
            "product_version": VERSION,
            "rabbitmq_definition_format": format,
            "parameters": self.parameters,
            "policies": self.policies,
            "exchanges": self.exchanges,
            "queues": self.queues,
            "bindings": self.bindings,
        })
    }
}

fn build_explanation(users: &[User]) -> String {
    let is_argon2 =
        |user: &&User| user.password.as_ref().map(PasswordHash::hashing) == Some(Hashing::Argon2);
    let names: Vec<_> = users.iter().filter(is_argon2).map(|user| user.name.as_str()).collect();
    let mut text = String::from("Definitions of a Leveret broker.");
    if !names.is_empty() {
        text += " RabbitMQ cannot check Argon2 hashes, so there these users need a new password: ";
        text += &names.join(", ");
    }
    text
}

impl Admin {
    /// Returns the definitions of the whole broker, including password hashes, as JSON that
    /// RabbitMQ can import. The `explanation` field lists the users whose hashes RabbitMQ cannot
    /// verify.
    pub fn export_definitions(&self) -> String {
        format!("{:#}\n", self.export_all())
    }

    pub(in crate::management) fn export_all(&self) -> Value {
        let (vhosts, users, mut topology) = (self.vhosts(), self.users(), Topology::default());
        self.list_vhost_admins().iter().for_each(|vhost| topology.add(vhost));
        let access = json!({
            "explanation": build_explanation(&users),
            "vhosts": vhosts.iter().map(representation::serialize_vhost).collect::<Value>(),
            "users": users.iter().map(|user| representation::serialize_user(self, user)).collect::<Value>(),
            "permissions": self.permissions().iter().map(representation::serialize_grant).collect::<Value>(),
            "topic_permissions": self.topic_permissions().iter().map(representation::serialize_topic_grant).collect::<Value>(),
            "global_parameters": [],
        });
        merge_objects(topology.into_file("cluster"), access)
    }

    pub(in crate::management) fn export_vhost(&self, name: &str) -> Result<Value, Refusal> {
        let mut topology = Topology::default();
        topology.add(&self.vhost(name)?);
        let Topology { exchanges, queues, bindings, policies, parameters } = &mut topology;
        for item in [exchanges, queues, bindings, policies, parameters].into_iter().flatten() {
            item.as_object_mut().map(|item| item.remove("vhost"));
        }
        let settings = self
            .vhosts()
            .iter()
            .find(|vhost| vhost.name == name)
            .map(representation::serialize_vhost);
        let settings = settings.unwrap_or_default();
        let origin = json!({
            "original_vhost_name": name,
            "description": settings["description"],
            "metadata": settings["metadata"],
            "limits": serialize_limits(self, LimitKind::VHOST_KINDS, name),
        });
        Ok(merge_objects(topology.into_file("single_virtual_host"), origin))
    }
}
