//! The root of one broker's state: its vhosts, users and connections.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;

use crate::{
    engine::{
        access::{Principal, UserRegistry},
        connection_handle::{ConnectionHandle, ConnectionInfo, ConnectionState},
        context::BrokerContext,
        fault_state::FaultState,
        policy::CompiledPolicy,
        queue::Queue,
        vhost::{Vhost, vhost_not_found_error},
    },
    model::{
        config::Config,
        definition::VhostDefinition,
        error::{Error, Refusal},
        resource_monitor::ResourceMonitor,
    },
    storage::{Definition, DefinitionChange, Store},
};

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) context: Arc<BrokerContext>,
    pub(crate) users: UserRegistry,
    pub(crate) vhosts: RwLock<BTreeMap<String, Arc<Vhost>>>,
    pub(crate) connections: Mutex<BTreeMap<u64, Arc<ConnectionHandle>>>,
    pub(crate) faults: FaultState,
    pub(crate) runtime: Handle,
}

impl Node {
    /// Loads the data directory, if `config.data_dir` is set, and then calls `seed_definitions`
    /// with a flag that is true if no definitions were stored. Blocks the calling thread.
    pub(crate) fn open(
        config: Config,
        runtime: Handle,
        seed_definitions: impl FnOnce(&Arc<Self>, bool) -> Result<(), Refusal>,
    ) -> Result<Arc<Self>, Error> {
        let resource_monitor = Arc::new(ResourceMonitor::new(config.memory_limit));
        let open_store = |data_directory| {
            Store::open(data_directory, resource_monitor.clone(), config.min_free_disk)
        };
        let (store, stored_definitions) =
            config.data_dir.as_deref().map(open_store).transpose()?.unzip();
        let stored_definitions = stored_definitions.unwrap_or_default();
        let context = Arc::new(BrokerContext::new(config, resource_monitor, store));
        let node = Arc::new(Self {
            users: UserRegistry::new(context.clone()),
            context,
            vhosts: RwLock::default(),
            connections: Mutex::default(),
            faults: FaultState::default(),
            runtime,
        });
        let Some(store) = &node.context.store else {
            seed_definitions(&node, true)?;
            return Ok(node);
        };

        let is_new = stored_definitions.is_empty();
        node.recover_from_store(store, stored_definitions, || seed_definitions(&node, is_new))?;
        Ok(node)
    }

    /// Restores `stored_definitions` and the messages in `store`, calls `seed_definitions`, and
    /// starts `store`. Blocks the calling thread.
    pub(super) fn recover_from_store(
        &self,
        store: &Store,
        stored_definitions: Vec<Definition>,
        seed_definitions: impl FnOnce() -> Result<(), Refusal>,
    ) -> Result<(), Error> {
        let mut queues = HashMap::default();
        for definition in stored_definitions {
            queues.extend(self.restore_definition(definition)?.map(|queue| (queue.id, queue)));
        }
        store.start(
            |recovered_message| {
                queues
                    .get(&recovered_message.queue_id)
                    .map(|queue| queue.restore_message(recovered_message))
                    .is_some()
            },
            || Ok(seed_definitions()?),
        )?;
        queues
            .values()
            .for_each(|queue| queue.with_locked_state(|queue| queue.resume_after_restart()));
        Ok(())
    }

    /// Applies one stored definition. Returns the restored queue if `definition` describes a queue.
    fn restore_definition(&self, definition: Definition) -> Result<Option<Arc<Queue>>, Refusal> {
        let get_vhost =
            |name: &str| self.find_vhost(name).ok_or_else(|| vhost_not_found_error(name));
        match definition {
            Definition::Run { .. } => {}
            Definition::Vhost(definition) => drop(self.put_vhost(definition)),
            Definition::User(user) => drop(self.users.put_user(user)),
            Definition::Grant(grant) => drop(self.users.put_grant(grant)?),
            Definition::Policy { vhost: name, policy } => {
                get_vhost(&name)?.put_policies(vec![CompiledPolicy::new(policy)?])?;
            }
            Definition::Limit(limit) => {
                self.context.set_limit(limit.kind, &limit.owner, Some(limit.value))
            }
            Definition::TopicGrant(grant) => drop(self.users.put_topic_grant(grant)?),
            Definition::Exchange { vhost: name, exchange } => {
                get_vhost(&name)?.declare_exchange(&Principal::unrestricted(), exchange)?;
            }
            Definition::Queue { vhost: name, id, queue } => {
                return Ok(Some(get_vhost(&name)?.restore_queue(id, queue)));
            }
            Definition::Binding { vhost: name, binding } => {
                get_vhost(&name)?.add_binding(&Principal::unrestricted(), &binding)?;
            }
        }
        Ok(None)
    }

    pub(crate) fn find_vhost(&self, name: &str) -> Option<Arc<Vhost>> {
        self.vhosts.read().get(name).cloned()
    }

    pub(crate) fn list_vhosts(&self) -> Vec<Arc<Vhost>> {
        self.vhosts.read().values().cloned().collect()
    }

    /// Adds a vhost or updates its settings. Returns whether the vhost is new.
    pub(crate) fn put_vhost(&self, definition: VhostDefinition) -> bool {
        let mut vhosts = self.vhosts.write();
        self.context.save_definition_change(|| {
            DefinitionChange::Put(Definition::Vhost(definition.clone()))
        });
        if let Some(vhost) = vhosts.get(&definition.name) {
            *vhost.definition.lock() = definition;
            return false;
        }
        vhosts.insert(definition.name.clone(), Vhost::new(definition, self.context.clone()));
        true
    }

    /// Registers a new connection. Returns `None` if connections are being refused.
    pub(crate) fn register_connection(
        &self,
        addrs: Option<(SocketAddr, SocketAddr)>,
        tls: bool,
    ) -> Option<Arc<ConnectionHandle>> {
        let handle = Arc::new(ConnectionHandle::new(self.context.allocate_id(), addrs, tls));
        // The fault state is read under the `connections` lock, so that a concurrently injected
        // fault either refuses this connection or finds it in the map.
        let mut connections = self.connections.lock();
        if self.faults.refuses_connections() {
            return None;
        }
        handle.set_silent(self.faults.is_silent());
        connections.insert(handle.id, handle.clone());
        Some(handle)
    }

    /// Cancels the consumers of the queues named `queue_name` in all vhosts. Returns their count.
    pub(crate) fn cancel_consumers(&self, queue_name: &str) -> usize {
        let vhosts = self.list_vhosts().into_iter();
        let queues = vhosts.filter_map(|vhost| vhost.topology().find_queue(queue_name).cloned());
        queues
            .flat_map(|queue| queue.list_consumer_registrations())
            .map(|registration| registration.notify_cancelled())
            .count()
    }

    pub(crate) fn list_connection_handles(&self) -> Vec<Arc<ConnectionHandle>> {
        self.connections.lock().values().cloned().collect()
    }

    pub(crate) fn close_connections(
        &self,
        reason: &str,
        should_close: impl Fn(&ConnectionInfo) -> bool,
    ) {
        for handle in self.list_connection_handles() {
            let is_selected = should_close(&handle.details.lock());
            if is_selected {
                handle.request_close(Refusal::forced(reason));
            }
        }
    }

    /// Refuses new connections and closes the existing ones, with `connection.close` if
    /// `is_graceful` is set. Returns once their unacked messages are requeued.
    pub(crate) async fn shut_down_node(&self, is_graceful: bool) {
        self.faults.set_down(true);
        if is_graceful {
            // A closed connection may still have its socket, until its client disconnects.
            let handles = self.list_connection_handles().into_iter();
            handles
                .filter(|handle| handle.state() == ConnectionState::Closed)
                .for_each(|handle| handle.abort_connection());
            self.close_connections(
                "broker forced connection closure with reason 'shutdown'",
                |_| true,
            );
        } else {
            self.list_connection_handles().iter().for_each(|handle| handle.abort_connection());
        }
        // Connections are awaited one at a time, so that the total cost is linear in their number.
        for handle in self.list_connection_handles() {
            let is_closed = || {
                handle.state() == ConnectionState::Closed
                    || !self.connections.lock().contains_key(&handle.id)
            };
            self.context.change_notifier.wait_until(is_closed).await;
        }
    }
}
