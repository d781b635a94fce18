//! Manages and inspects a broker from the program that embeds it.
//!
//! Invariant: vhost operations use the same engine functions as AMQP methods, so they pass the same
//! validation.

#[cfg(feature = "http")]
mod dry_run;
mod limits;
mod messages;
mod policies;
mod report;
mod topic_permissions;
mod vhost;

use std::{sync::Arc, time::Duration};

#[cfg(feature = "http")]
pub(crate) use self::policies::compile_policy;
pub use self::{
    messages::{Disposal, Publication, Published},
    vhost::VhostAdmin,
};
use crate::{
    engine::{
        access::Principal,
        connection_handle::{ConnectionInfo, ConnectionState},
        node::Node,
        vhost::{Vhost, check_short_string, vhost_not_found_error},
    },
    model::{
        definition::VhostDefinition,
        error::Refusal,
        limit::LimitKind,
        resource_monitor::Alarm,
        totals::Totals,
        user::{Grant, Permissions, User},
    },
    storage::{Definition, DefinitionChange},
};

/// A handle to a whole broker. It is cheap to clone, and does not check user tags.
///
/// Changes take effect immediately. [`flush`](Self::flush) waits until they are on disk.
#[derive(Clone)]
pub struct Admin {
    pub(crate) node: Arc<Node>,
}

/// A snapshot of a broker's resource usage.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The time since the broker started.
    pub uptime: Duration,
    /// The active alarms, which block publishers.
    pub alarms: Vec<Alarm>,
    /// The number of bytes that messages occupy in memory.
    pub memory: u64,
    /// The memory usage in bytes above which publishers are blocked.
    pub memory_limit: u64,
    /// The free bytes on the data directory's disk, or `None` without a data directory.
    pub free_disk: Option<u64>,
    /// The free disk space in bytes below which publishers are blocked.
    pub min_free_disk: u64,
}

/// Checks that `name` is a non-empty short string. `description` identifies it in the error.
pub(crate) fn check_name(description: &str, name: &str) -> Result<(), Refusal> {
    if name.is_empty() {
        return Err(Refusal::precondition(format!("the {description} is empty")));
    }
    check_short_string(description, name)
}

impl Admin {
    /// Waits until all previous changes are synced. Returns immediately without a data directory.
    pub async fn flush(&self) -> Result<(), Refusal> {
        match &self.node.context.store {
            Some(store) => store.flush().await,
            None => Ok(()),
        }
    }

    /// Returns the memory usage, free disk space and alarms.
    pub fn status(&self) -> Status {
        let broker_context = &self.node.context;
        Status {
            uptime: broker_context.clock.uptime(),
            alarms: broker_context.resource_monitor.alarms(),
            memory: broker_context.resource_monitor.memory_used(),
            memory_limit: broker_context.resource_monitor.memory_limit(),
            free_disk: broker_context.store.as_ref().map(|store| store.free_space()),
            min_free_disk: broker_context.config.min_free_disk,
        }
    }

    /// Returns the counters since the broker started.
    pub fn totals(&self) -> Totals {
        *self.node.context.totals.lock()
    }

    /// Returns every vhost, sorted by name.
    pub fn vhosts(&self) -> Vec<VhostDefinition> {
        self.node.list_vhosts().iter().map(|vhost| vhost.definition.lock().clone()).collect()
    }

    /// Returns a handle to the vhost `name`, with unrestricted permissions.
    pub fn vhost(&self, name: &str) -> Result<VhostAdmin, Refusal> {
        self.node
            .find_vhost(name)
            .map(|vhost| self.create_vhost_admin(vhost))
            .ok_or_else(|| vhost_not_found_error(name))
    }

    /// Returns a handle to each vhost, sorted by name.
    pub(crate) fn list_vhost_admins(&self) -> Vec<VhostAdmin> {
        self.node.list_vhosts().into_iter().map(|vhost| self.create_vhost_admin(vhost)).collect()
    }

    /// Returns a handle to the vhost `/`. If that vhost has been deleted, the handle refers to an
    /// empty placeholder that refuses every change.
    pub(crate) fn get_default_vhost(&self) -> VhostAdmin {
        self.vhost("/").unwrap_or_else(|_| {
            let vhost = Vhost::new(VhostDefinition::new("/"), self.node.context.clone());
            vhost.mark_deleted();
            self.create_vhost_admin(vhost)
        })
    }

    fn create_vhost_admin(&self, vhost: Arc<Vhost>) -> VhostAdmin {
        VhostAdmin { node: self.node.clone(), vhost, principal: Principal::unrestricted() }
    }

    /// Adds `vhost`, or updates its settings. Returns whether the vhost is new.
    pub fn put_vhost(&self, vhost: VhostDefinition) -> Result<bool, Refusal> {
        check_name("vhost name", &vhost.name)?;
        Ok(self.node.put_vhost(vhost))
    }

    /// Deletes the vhost `name` with all of its resources, and closes its connections.
    pub fn delete_vhost(&self, name: &str) -> Result<(), Refusal> {
        // The lock is held throughout, so that the deletion cannot affect a new vhost of the same
        // name.
        let mut vhosts = self.node.vhosts.write();
        let vhost = vhosts.remove(name).ok_or_else(|| vhost_not_found_error(name))?;
        self.node.close_connections(&format!("vhost '{name}' is deleted"), |connection| {
            connection.vhost == name
        });
        let _transaction = self.node.context.begin_transaction();
        vhost.delete_all_resources();
        self.node.users.revoke_vhost_grants(name);
        for kind in LimitKind::VHOST_KINDS {
            self.node.context.set_limit(kind, name, None);
        }
        self.node.context.save_definition_change(|| {
            DefinitionChange::Remove(Definition::Vhost(vhost.definition.lock().clone()))
        });
        Ok(())
    }

    /// Returns every user, sorted by name.
    pub fn users(&self) -> Vec<User> {
        self.node.users.list_users()
    }

    /// Returns the user `name`, if that user exists.
    pub fn user(&self, name: &str) -> Option<User> {
        self.node.users.get_user(name).map(Arc::unwrap_or_clone)
    }

    /// Adds `user`, or replaces the user of that name and keeps their permissions. Returns whether
    /// the user is new.
    pub fn put_user(&self, user: User) -> Result<bool, Refusal> {
        check_name("user name", &user.name)?;
        Ok(self.node.users.put_user(user))
    }

    /// Deletes a user and closes their connections.
    pub fn delete_user(&self, name: &str) -> Result<(), Refusal> {
        let _transaction = self.node.context.begin_transaction();
        self.node.users.delete_user(name)?;
        self.node.close_connections(&format!("user '{name}' is deleted"), |connection| {
            connection.user == name
        });
        Ok(())
    }

    /// Returns the permissions of all users, sorted by user and vhost.
    pub fn permissions(&self) -> Vec<Grant> {
        self.node.users.list_grants()
    }

    /// Sets the permissions of `user` in `vhost`. Returns true if the user had none there before.
    pub fn set_permissions(
        &self,
        user: &str,
        vhost: &str,
        permissions: Permissions,
    ) -> Result<bool, Refusal> {
        let vhosts = self.node.vhosts.read();
        if !vhosts.contains_key(vhost) {
            return Err(vhost_not_found_error(vhost));
        }
        self.node.users.put_grant(Grant { user: user.into(), vhost: vhost.into(), permissions })
    }

    /// Revokes the permissions of `user` in `vhost`, including on open connections. Returns whether
    /// the user had any.
    pub fn clear_permissions(&self, user: &str, vhost: &str) -> bool {
        self.node.users.revoke_grant(user, vhost)
    }

    /// Returns the open connections with their channels, oldest first.
    pub fn connections(&self) -> Vec<ConnectionInfo> {
        let connections =
            self.node.list_connection_handles().into_iter().map(|handle| handle.info());
        connections
            .filter(|info| {
                matches!(info.state, ConnectionState::Running | ConnectionState::Blocked)
            })
            .collect()
    }

    /// Closes the connection `id` with reply code 320 and `reason`. Returns whether the connection
    /// existed.
    pub fn close_connection(&self, id: u64, reason: &str) -> bool {
        let handle = self.node.connections.lock().get(&id).cloned();
        handle.map(|handle| handle.request_close(Refusal::forced(reason))).is_some()
    }
}
