//! Records the topology that this connection has declared and not deleted, to replay it after a
//! reconnect.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{effects::Notification, request::MethodRequest};
use crate::model::{Binding, Destination, ExchangeSpec, QueueSpec, Safeguard};

/// The declared exchanges, queues and bindings. A server-named queue gets a new name after each
/// reconnect, but its key remains its first name.
#[derive(Default)]
pub(crate) struct TopologyRegistry {
    exchanges: BTreeMap<String, ExchangeSpec>,
    queues: BTreeMap<String, QueueSpec>,
    bindings: BTreeMap<Destination, BTreeSet<Binding>>,
    /// The number of bindings that have each exchange as their source.
    binding_counts: HashMap<String, usize>,
    /// The number of consumers that this connection has on each queue.
    consumer_counts: HashMap<String, usize>,
    current_names: HashMap<String, String>,
    keys_by_name: HashMap<String, String>,
    /// The changes of `current_names` that the handles have not seen yet.
    pub(super) renames: Vec<Notification>,
    /// Whether the vhost's default queue type has refused `x-delivery-limit` since the last
    /// connect.
    pub(super) default_type_refuses_delivery_limit: bool,
}

impl TopologyRegistry {
    pub(crate) fn current_name<'a>(&'a self, key: &'a str) -> &'a str {
        self.current_names.get(key).map_or(key, String::as_str)
    }

    /// Returns the key of the queue whose first or current name is `name`.
    pub(crate) fn resolve_key(&self, name: &str) -> String {
        self.keys_by_name.get(name).map_or(name, String::as_str).to_owned()
    }

    pub(crate) fn queue(&self, key: &str) -> Option<&QueueSpec> {
        self.queues.get(key)
    }

    pub(super) fn add_exchange(&mut self, spec: &ExchangeSpec) {
        self.exchanges.insert(spec.name.clone(), spec.clone());
    }

    pub(super) fn add_queue(&mut self, key: &str, spec: &QueueSpec, safeguard: Option<Safeguard>) {
        let mut spec = spec.clone();
        spec.metadata.accepted_safeguard = safeguard;
        self.queues.insert(key.to_owned(), spec);
    }

    pub(super) fn rename_queue(&mut self, key: &str, name: &str) {
        if let Some(old_name) = self.current_names.insert(key.to_owned(), name.to_owned()) {
            self.keys_by_name.remove(&old_name);
        }
        self.renames
            .push(Notification::QueueRenamed { key: key.to_owned(), name: Some(name.to_owned()) });
        self.keys_by_name.insert(name.to_owned(), key.to_owned());
    }

    pub(super) fn add_binding(&mut self, binding: &Binding) {
        if self.bindings.entry(binding.destination.clone()).or_default().insert(binding.clone()) {
            *self.binding_counts.entry(binding.source.clone()).or_default() += 1;
        }
    }

    pub(super) fn remove_binding(&mut self, binding: &Binding) {
        let Some(bindings) = self.bindings.get_mut(&binding.destination) else { return };
        if bindings.remove(binding) {
            if bindings.is_empty() {
                self.bindings.remove(&binding.destination);
            }
            self.release_source(&binding.source);
        }
    }

    pub(super) fn remove_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        if self.binding_counts.remove(name).is_some() {
            self.bindings.retain(|_, bindings| {
                bindings.retain(|binding| binding.source != name);
                !bindings.is_empty()
            });
        }
        self.remove_bindings_to(&Destination::Exchange(name.to_owned()));
    }

    pub(super) fn remove_queue(&mut self, key: &str) {
        self.queues.remove(key);
        if let Some(name) = self.current_names.remove(key) {
            self.keys_by_name.remove(&name);
            self.renames.push(Notification::QueueRenamed { key: key.to_owned(), name: None });
        }
        self.remove_bindings_to(&Destination::Queue(key.to_owned()));
    }

    pub(super) fn add_consumer(&mut self, key: &str) {
        *self.consumer_counts.entry(key.to_owned()).or_default() += 1;
    }

    /// Decrements the consumer count of the queue `key`. The broker deletes an auto-delete queue
    /// with its last consumer, so recovery must not redeclare that queue.
    pub(super) fn remove_consumer(&mut self, key: &str) {
        if decrement_count(&mut self.consumer_counts, key)
            && self.queue(key).is_some_and(|spec| spec.auto_delete)
        {
            self.remove_queue(key);
        }
    }

    fn remove_bindings_to(&mut self, destination: &Destination) {
        for binding in self.bindings.remove(destination).unwrap_or_default() {
            self.release_source(&binding.source);
        }
    }

    /// Decrements the binding count of the exchange `name`, and removes an auto-delete exchange
    /// that has no bindings left.
    fn release_source(&mut self, name: &str) {
        let auto_delete = self.exchanges.get(name).is_some_and(|spec| spec.auto_delete);
        if decrement_count(&mut self.binding_counts, name) && auto_delete {
            self.remove_exchange(name);
        }
    }

    /// Returns the requests that restore the whole topology after a reconnect.
    pub(super) fn build_full_replay(&self) -> Vec<MethodRequest> {
        let exchanges = self.exchanges.values().cloned().map(MethodRequest::DeclareExchange);
        let queues = self.queues.iter().map(|(key, spec)| match spec.exclusive {
            true => build_redeclare_request(key, spec),
            false => build_ensure_request(key, spec),
        });
        let bindings = self.bindings.values().flatten().cloned().map(MethodRequest::Bind);
        let auto_delete_sources = self
            .exchanges
            .values()
            .filter(|spec| spec.auto_delete && self.binding_counts.contains_key(&spec.name));
        let checks =
            auto_delete_sources.map(|spec| MethodRequest::CheckExchange(spec.name.clone()));
        exchanges.chain(queues).chain(bindings).chain(checks).collect()
    }

    /// Returns the requests that restore the auto-delete exchange `name` after its check failed.
    /// RabbitMQ can accept a binding while it removes the exchange for losing the previous
    /// connection's bindings, and that binding routes nothing until it is unbound and bound again.
    pub(super) fn build_source_replay(&self, name: &str) -> Vec<MethodRequest> {
        let declare_exchange =
            || self.exchanges.get(name).cloned().map(MethodRequest::DeclareExchange);
        let bindings =
            || self.bindings.values().flatten().filter(|binding| binding.source == name).cloned();
        let unbind_requests =
            declare_exchange().into_iter().chain(bindings().map(MethodRequest::Unbind));
        unbind_requests
            .chain(declare_exchange())
            .chain(bindings().map(MethodRequest::Bind))
            .collect()
    }

    /// Returns the requests that restore `destination`, its bindings and their source exchanges.
    pub(super) fn build_destination_replay(&self, destination: &Destination) -> Vec<MethodRequest> {
        let declare_exchange =
            |name: &String| self.exchanges.get(name).cloned().map(MethodRequest::DeclareExchange);
        let bindings = self.bindings.get(destination).into_iter().flatten();
        let source_names: BTreeSet<&String> =
            bindings.clone().map(|binding| &binding.source).collect();
        let declaration = match destination {
            Destination::Queue(key) => self.queue(key).map(|spec| build_ensure_request(key, spec)),
            Destination::Exchange(name) => declare_exchange(name),
        };
        let source_declarations = source_names.into_iter().filter_map(declare_exchange);
        source_declarations
            .chain(declaration)
            .chain(bindings.cloned().map(MethodRequest::Bind))
            .collect()
    }
}

pub(super) fn build_redeclare_request(key: &str, spec: &QueueSpec) -> MethodRequest {
    MethodRequest::declare_queue(spec.clone(), spec.name.is_empty().then(|| key.to_owned()))
}

/// Returns the request that ensures that the queue `key` exists. Declaring a server-named queue
/// always creates a new queue, so the existing queue is checked first.
fn build_ensure_request(key: &str, spec: &QueueSpec) -> MethodRequest {
    if spec.name.is_empty() {
        MethodRequest::CheckQueue(key.to_owned())
    } else {
        build_redeclare_request(key, spec)
    }
}

/// Decrements the count of `key`. Returns true if the count reached zero.
fn decrement_count(counts: &mut HashMap<String, usize>, key: &str) -> bool {
    let Some(count) = counts.get_mut(key) else { return false };
    *count -= 1;
    *count == 0 && counts.remove(key).is_some()
}
