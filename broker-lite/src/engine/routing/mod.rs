//! Lookup of the bindings of one exchange that match a message.
//!
//! Invariant: a [`Router`] updates its set of bindings and its index together, and reports each
//! matching binding once per message.

mod consistent_hash;
mod headers;
mod topic;

use std::{
    hash::{Hash, Hasher},
    ptr,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use leveret_wire::Table;
use smallvec::SmallVec;

pub(crate) use self::{
    consistent_hash::{check_consistent_hash_arguments, parse_binding_weight},
    headers::check_headers_binding,
};
use crate::{
    engine::queue::Queue,
    model::{
        definition::{Binding, Destination, ExchangeDefinition, ExchangeKind},
        message::Message,
    },
};

/// A name that is looked up for each message, stored inline. An empty `Box` would hold a dangling
/// pointer, for which `memcmp` takes as long as the rest of a publish on some processors.
pub(crate) type InlineName = SmallVec<[u8; 16]>;

/// A binding in the form in which the topology stores it.
#[derive(Debug)]
pub(crate) struct ActiveBinding {
    pub(crate) source: String,
    pub(crate) destination: Destination,
    pub(crate) key: String,
    /// The argument table, encoded and sorted, so that equal tables have equal bytes.
    pub(crate) arguments: Vec<u8>,
    /// The destination, if it is a queue. This saves a lookup for each message.
    pub(crate) queue: Option<Arc<Queue>>,
}

impl ActiveBinding {
    /// Returns the fields that determine equality, hashing and sort order.
    pub(crate) fn identity(&self) -> (&str, &Destination, &str, &[u8]) {
        (&self.source, &self.destination, &self.key, &self.arguments)
    }

    pub(crate) fn to_binding(&self) -> Binding {
        Binding {
            source: self.source.clone(),
            destination: self.destination.clone(),
            routing_key: self.key.clone(),
            arguments: Table::new(&self.arguments).to_field_table(),
        }
    }
}

impl PartialEq for ActiveBinding {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for ActiveBinding {}

impl Hash for ActiveBinding {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

pub(crate) type BindingSet = HashSet<Arc<ActiveBinding>>;

/// The bindings whose source is one exchange, indexed according to the exchange type.
#[derive(Debug)]
pub(crate) struct Router {
    bindings: BindingSet,
    index: RoutingIndex,
}

#[derive(Debug)]
enum RoutingIndex {
    Fanout,
    Direct(HashMap<InlineName, BindingSet>),
    Topic(Box<topic::TrieNode>),
    Headers(headers::HeadersIndex),
    ConsistentHash(consistent_hash::ConsistentHashIndex),
}

impl Router {
    pub(crate) fn new(exchange: &ExchangeDefinition) -> Self {
        let index = match exchange.kind {
            ExchangeKind::Fanout => RoutingIndex::Fanout,
            ExchangeKind::Direct => RoutingIndex::Direct(HashMap::default()),
            ExchangeKind::Topic => RoutingIndex::Topic(Box::default()),
            ExchangeKind::Headers => RoutingIndex::Headers(headers::HeadersIndex::default()),
            ExchangeKind::ConsistentHash => RoutingIndex::ConsistentHash(
                consistent_hash::ConsistentHashIndex::new(&exchange.arguments),
            ),
        };
        Self { bindings: BindingSet::default(), index }
    }

    pub(crate) fn bindings(&self) -> &BindingSet {
        &self.bindings
    }

    /// Adds `binding`, and returns whether it is new.
    pub(crate) fn insert(&mut self, binding: &Arc<ActiveBinding>) -> bool {
        if !self.bindings.insert(binding.clone()) {
            return false;
        }
        match &mut self.index {
            RoutingIndex::Fanout => {}
            RoutingIndex::Direct(bindings_by_key) => {
                bindings_by_key
                    .entry(binding.key.as_bytes().into())
                    .or_default()
                    .insert(binding.clone());
            }
            RoutingIndex::Topic(root) => root.insert(binding),
            RoutingIndex::Headers(index) => index.insert(binding),
            RoutingIndex::ConsistentHash(index) => index.insert(binding),
        }
        true
    }

    pub(crate) fn remove(&mut self, binding: &ActiveBinding) {
        self.bindings.remove(binding);
        match &mut self.index {
            RoutingIndex::Fanout => {}
            RoutingIndex::Direct(bindings_by_key) => {
                remove_from_group(bindings_by_key, binding.key.as_bytes(), binding)
            }
            RoutingIndex::Topic(root) => root.remove(binding),
            RoutingIndex::Headers(index) => index.remove(binding),
            RoutingIndex::ConsistentHash(index) => index.remove(binding),
        }
    }

    /// Calls `on_match` once for each binding that matches `message`.
    #[inline]
    pub(crate) fn for_each_match<'a>(
        &'a self,
        message: &Message,
        mut on_match: impl FnMut(&'a ActiveBinding),
    ) {
        // Thousands of `CC` keys may match the same binding set, so each set is visited only once.
        let mut visited_sets = message.extra_routing_keys().next().map(|_| HashSet::default());
        let mut visit_binding_set = |bindings: &'a BindingSet| {
            if visited_sets
                .as_mut()
                .is_none_or(|visited_sets| visited_sets.insert(ptr::from_ref(bindings)))
            {
                bindings.iter().for_each(|binding| on_match(binding));
            }
        };
        match &self.index {
            RoutingIndex::Fanout => visit_binding_set(&self.bindings),
            RoutingIndex::Direct(bindings_by_key) => {
                message
                    .routing_keys()
                    .filter_map(|key| bindings_by_key.get(key))
                    .for_each(visit_binding_set);
            }
            RoutingIndex::Topic(root) => message
                .routing_keys()
                .for_each(|key| root.for_each_match(key, &mut visit_binding_set)),
            RoutingIndex::Headers(index) => {
                index.for_each_match(message.properties().headers(), on_match)
            }
            RoutingIndex::ConsistentHash(index) => {
                index.select_binding(message).into_iter().for_each(on_match)
            }
        }
    }
}

/// Removes `binding` from the group at `key`, and removes the group if it becomes empty.
fn remove_from_group<K, Q>(groups: &mut HashMap<K, BindingSet>, key: &Q, binding: &ActiveBinding)
where
    K: std::borrow::Borrow<Q> + Hash + Eq,
    Q: Hash + Eq + ?Sized,
{
    if let Some(group) = groups.get_mut(key)
        && group.remove(binding)
        && group.is_empty()
    {
        groups.remove(key);
    }
}
