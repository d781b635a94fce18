//! Creation and deletion of bindings.

use std::sync::Arc;

use super::{
    Exchange, REPLY_TO, Topology, Vhost, check_not_default, check_short_string, strip_line_breaks,
};
use crate::{
    engine::{
        access::{PermissionKind, Principal},
        queue::Queue,
        routing::{self, ActiveBinding, BindingSet},
    },
    model::{
        arguments,
        definition::{Binding, Destination, ExchangeKind},
        error::{Refusal, Resource},
    },
    storage::{Definition, DefinitionChange},
};

impl Topology {
    /// Returns the bindings to `destination` and whether it is durable, or `None` if it does not
    /// exist.
    fn find_incoming_bindings(
        &mut self,
        destination: &Destination,
    ) -> Option<(&mut BindingSet, bool)> {
        let name = destination.name().as_bytes();
        match destination {
            Destination::Queue(_) => self
                .queues
                .get_mut(name)
                .map(|target| (&mut target.incoming_bindings, target.queue.definition.durable)),
            Destination::Exchange(_) => self
                .exchanges
                .get_mut(name)
                .map(|target| (&mut target.incoming_bindings, target.definition.durable)),
        }
    }

    fn find_destination_queue(&self, active_binding: &ActiveBinding) -> Option<&Arc<Queue>> {
        let Destination::Queue(name) = &active_binding.destination else { return None };
        self.find_queue(name)
    }
}

fn check_hash_wildcard_count(binding_key: &str, max_count: usize) -> Result<(), Refusal> {
    let count = binding_key.split('.').filter(|word| *word == "#").count();
    if count > max_count {
        return Err(Refusal::precondition(format!(
            "Topic binding key '{binding_key}' uses {count} '#' wildcards, at most {max_count} are \
             allowed"
        )));
    }
    Ok(())
}

/// Checks the key of `binding` against the topic permissions of `principal` for `source`.
fn check_binding_key(
    principal: &Principal,
    source: &Exchange,
    binding: &Binding,
) -> Result<(), Refusal> {
    let list_keys = || [binding.routing_key.as_bytes()];
    principal.check_topic_permission(PermissionKind::Read, &source.definition, list_keys)
}

impl Vhost {
    /// Adds `binding`, and returns whether it is new.
    pub(crate) fn add_binding(
        &self,
        principal: &Principal,
        binding: &Binding,
    ) -> Result<bool, Refusal> {
        let mut active_binding = self.authorize_binding(principal, binding)?;
        let mut topology = self.lock_topology_for_update()?;
        let source_not_found_error =
            || self.exchange_resource(&active_binding.source).not_found_error();
        let source = topology
            .exchanges
            .get(active_binding.source.as_bytes())
            .ok_or_else(source_not_found_error)?;
        check_binding_key(principal, source, binding)?;
        let (kind, is_source_durable) = (source.definition.kind, source.definition.durable);
        active_binding.queue = topology.find_destination_queue(&active_binding).cloned();
        let Some((incoming_bindings, is_destination_durable)) =
            topology.find_incoming_bindings(&active_binding.destination)
        else {
            return Err(self.destination_resource(&active_binding.destination).not_found_error());
        };
        match kind {
            ExchangeKind::Headers => routing::check_headers_binding(&binding.arguments)?,
            ExchangeKind::ConsistentHash => {
                routing::parse_binding_weight(&binding.routing_key)?;
            }
            ExchangeKind::Topic => {
                let max_count = self.context.config.rules.behavior().max_hash_wildcards;
                check_hash_wildcard_count(&binding.routing_key, max_count)?;
            }
            ExchangeKind::Direct | ExchangeKind::Fanout => {}
        }
        if let Some(queue) = &active_binding.queue {
            queue.check_exclusive_access(principal)?;
        }

        let active_binding = Arc::new(active_binding);
        incoming_bindings.insert(active_binding.clone());
        let source = topology.exchanges.get_mut(active_binding.source.as_bytes());
        let is_new = source.is_some_and(|source| source.router.insert(&active_binding));
        if is_new && is_source_durable && is_destination_durable {
            self.context.save_definition_change(|| {
                DefinitionChange::Put(self.build_binding_record(&active_binding))
            });
        }
        Ok(is_new)
    }

    /// Deletes `binding`, and returns whether it existed.
    pub(crate) fn delete_binding(
        &self,
        principal: &Principal,
        binding: &Binding,
    ) -> Result<bool, Refusal> {
        let active_binding = self.authorize_binding(principal, binding)?;
        let mut topology = self.lock_topology_for_update()?;
        let source = topology.exchanges.get(active_binding.source.as_bytes());
        source.map_or(Ok(()), |source| check_binding_key(principal, source, binding))?;
        if !source.is_some_and(|source| source.router.bindings().contains(&active_binding)) {
            return Ok(false);
        }
        if let Some(queue) = topology.find_destination_queue(&active_binding) {
            queue.check_exclusive_access(principal)?;
        }
        let _transaction = self.context.begin_transaction();
        let mut unused_exchanges = Vec::new();
        self.remove_binding(&mut topology, &active_binding, &mut unused_exchanges);
        self.remove_exchanges(&mut topology, unused_exchanges);
        Ok(true)
    }

    /// Removes `active_binding`. Appends the source exchange to `unused_exchanges` if that exchange
    /// is auto-delete and has no bindings left.
    pub(super) fn remove_binding(
        &self,
        topology: &mut Topology,
        active_binding: &ActiveBinding,
        unused_exchanges: &mut Vec<String>,
    ) {
        let Some((incoming_bindings, is_destination_durable)) =
            topology.find_incoming_bindings(&active_binding.destination)
        else {
            return;
        };
        incoming_bindings.remove(active_binding);
        let Some(source) = topology.exchanges.get_mut(active_binding.source.as_bytes()) else {
            return;
        };
        source.router.remove(active_binding);
        if is_destination_durable && source.definition.durable {
            self.context.save_definition_change(|| {
                DefinitionChange::Remove(self.build_binding_record(active_binding))
            });
        }
        if source.definition.auto_delete && source.router.bindings().is_empty() {
            unused_exchanges.push(active_binding.source.clone());
        }
    }

    /// Checks the names in `binding` and the permissions of `principal`. Returns the normalized
    /// binding, whose `queue` is not resolved yet.
    fn authorize_binding(
        &self,
        principal: &Principal,
        binding: &Binding,
    ) -> Result<ActiveBinding, Refusal> {
        let source = strip_line_breaks(&binding.source).into_owned();
        let destination = match &binding.destination {
            Destination::Queue(name) => Destination::Queue(strip_line_breaks(name).into_owned()),
            Destination::Exchange(name) => {
                Destination::Exchange(strip_line_breaks(name).into_owned())
            }
        };
        if self.context.config.rules.behavior().refuses_reply_queue_bindings
            && let Destination::Queue(name) = &destination
            && name.strip_prefix(REPLY_TO).is_some_and(|suffix| suffix.starts_with('.'))
        {
            let reason = "cannot bind or unbind to a volatile (direct reply-to) queue";
            return Err(Refusal::access_refused(reason));
        }
        principal
            .check_permission(PermissionKind::Write, self.destination_resource(&destination))?;
        check_not_default(self.destination_resource(&destination))?;
        check_not_default(self.exchange_resource(&source))?;
        principal.check_permission(PermissionKind::Read, self.exchange_resource(&source))?;
        check_short_string("routing key", &binding.routing_key)?;
        let (key, arguments) =
            (binding.routing_key.clone(), arguments::encode_table(&binding.arguments)?);
        Ok(ActiveBinding { source, destination, key, arguments, queue: None })
    }

    fn destination_resource<'a>(&'a self, destination: &'a Destination) -> Resource<'a> {
        Resource { kind: destination.kind(), name: destination.name(), vhost: &self.name }
    }

    fn build_binding_record(&self, active_binding: &ActiveBinding) -> Definition {
        Definition::Binding { vhost: self.name.clone(), binding: active_binding.to_binding() }
    }
}
