//! Declaration and deletion of exchanges.

use super::{
    Topology, Vhost, check_not_default, check_not_reserved, check_short_string, strip_line_breaks,
};
use crate::{
    engine::{
        access::{PermissionKind, Principal},
        routing,
    },
    model::{
        arguments::{self, check_equivalent_argument, check_equivalent_field},
        definition::{ExchangeDefinition, ExchangeKind},
        error::Refusal,
    },
    storage::{Definition, DefinitionChange},
};

pub(super) const ALTERNATE_EXCHANGE_ARGUMENT: &str = "alternate-exchange";

impl Vhost {
    /// Declares the exchange `requested`, and returns whether it is new.
    pub(crate) fn declare_exchange(
        &self,
        principal: &Principal,
        mut requested: ExchangeDefinition,
    ) -> Result<bool, Refusal> {
        requested.name = strip_line_breaks(&requested.name).into_owned();
        let resource = self.exchange_resource(&requested.name);
        check_not_default(resource)?;
        principal.check_permission(PermissionKind::Configure, resource)?;

        let mut topology = self.lock_topology_for_update()?;
        if let Some(exchange) = topology.exchanges.get(requested.name.as_bytes()) {
            let current = &exchange.definition;
            check_equivalent_field(
                "type",
                resource,
                requested.kind.as_str(),
                current.kind.as_str(),
            )?;
            check_equivalent_field("durable", resource, requested.durable, current.durable)?;
            check_equivalent_field(
                "auto_delete",
                resource,
                requested.auto_delete,
                current.auto_delete,
            )?;
            check_equivalent_field("internal", resource, requested.internal, current.internal)?;
            check_equivalent_argument(
                ALTERNATE_EXCHANGE_ARGUMENT,
                resource,
                &requested.arguments,
                &current.arguments,
            )?;
            return Ok(false);
        }
        check_not_reserved(resource)?;
        check_short_string("exchange name", &requested.name)?;
        let alternate_exchange = arguments::get_exchange_name(
            &requested.arguments,
            ALTERNATE_EXCHANGE_ARGUMENT,
            resource,
        )?;
        if let Some(alternate_exchange) = &alternate_exchange {
            principal.check_permission(PermissionKind::Read, resource)?;
            principal.check_permission(
                PermissionKind::Write,
                self.exchange_resource(alternate_exchange),
            )?;
        }
        if requested.kind == ExchangeKind::ConsistentHash {
            routing::check_consistent_hash_arguments(&requested.arguments)?;
        }
        arguments::encode_table(&requested.arguments)?;
        if requested.durable {
            self.context.save_definition_change(|| {
                DefinitionChange::Put(self.build_exchange_record(&requested))
            });
        }
        topology.insert_exchange(requested, alternate_exchange);
        Ok(true)
    }

    /// Performs a passive `exchange.declare`.
    pub(crate) fn check_exchange(&self, principal: &Principal, name: &str) -> Result<(), Refusal> {
        let name = strip_line_breaks(name);
        check_not_default(self.exchange_resource(&name))?;
        self.authorize_passive_declare(principal, self.exchange_resource(&name))?;
        if !self.topology().exchanges.contains_key(name.as_bytes()) {
            return Err(self.exchange_resource(&name).not_found_error());
        }
        Ok(())
    }

    /// Deletes the exchange called `name`, and returns whether it existed.
    pub(crate) fn delete_exchange(
        &self,
        principal: &Principal,
        name: &str,
        if_unused: bool,
    ) -> Result<bool, Refusal> {
        let name = strip_line_breaks(name);
        let resource = self.exchange_resource(&name);
        check_not_default(resource)?;
        if name.starts_with("amq.") {
            let reason = format!("deletion of system {resource} not allowed");
            return Err(Refusal::access_refused(reason));
        }
        principal.check_permission(PermissionKind::Configure, resource)?;

        let mut topology = self.lock_topology_for_update()?;
        let Some(exchange) = topology.exchanges.get(name.as_bytes()) else { return Ok(false) };
        if if_unused && !exchange.router.bindings().is_empty() {
            return Err(Refusal::precondition(format!("{resource} in use")));
        }
        self.remove_exchanges(&mut topology, vec![name.into_owned()]);
        Ok(true)
    }

    pub(super) fn retain_exchanges(
        &self,
        topology: &mut Topology,
        should_retain: impl Fn(&ExchangeDefinition) -> bool,
    ) {
        let definitions = topology.exchanges.values().map(|exchange| &exchange.definition);
        let names_to_remove = definitions
            .filter(|exchange| !should_retain(exchange))
            .map(|exchange| exchange.name.clone());
        let names_to_remove = names_to_remove.collect();
        self.remove_exchanges(topology, names_to_remove);
    }

    /// Removes the exchanges in `names_to_remove` with their bindings, and every auto-delete
    /// exchange that loses its last binding as a result.
    pub(super) fn remove_exchanges(
        &self,
        topology: &mut Topology,
        mut names_to_remove: Vec<String>,
    ) {
        let _transaction = (!names_to_remove.is_empty()).then(|| self.context.begin_transaction());
        while let Some(name) = names_to_remove.pop() {
            let Some(exchange) = topology.exchanges.get(name.as_bytes()) else { continue };
            let bindings: Vec<_> =
                exchange.router.bindings().union(&exchange.incoming_bindings).cloned().collect();
            for binding in bindings {
                self.remove_binding(topology, &binding, &mut names_to_remove);
            }
            if let Some(exchange) = topology.exchanges.remove(name.as_bytes())
                && exchange.definition.durable
            {
                self.context.save_definition_change(|| {
                    DefinitionChange::Remove(self.build_exchange_record(&exchange.definition))
                });
            }
        }
    }

    fn build_exchange_record(&self, exchange: &ExchangeDefinition) -> Definition {
        Definition::Exchange { vhost: self.name.clone(), exchange: exchange.clone() }
    }
}
