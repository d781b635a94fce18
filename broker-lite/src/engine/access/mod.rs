//! Users, their authentication and their permissions.
//!
//! Invariant: every change increments the registry's version and is saved under the write lock, so
//! that a cached [`Principal`] can be detected as stale and changes are stored in order.

mod login_throttle;
mod permissions;
mod topics;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::{RwLock, RwLockWriteGuard};

use self::login_throttle::LoginThrottle;
pub(crate) use self::permissions::create_bounded_regex_builder;
pub(crate) use self::permissions::{PermissionKind, Principal};
use self::{
    permissions::{AccessScope, CompiledPermissions},
    topics::TopicGrants,
};
use crate::{
    engine::context::BrokerContext,
    model::{
        error::Refusal,
        limit::LimitKind,
        password::Hashing,
        user::{Grant, User},
    },
    storage::{Definition, DefinitionChange},
};

/// A user and that user's permissions, keyed by vhost name.
#[derive(Debug)]
struct UserAccount {
    user: Arc<User>,
    grants: BTreeMap<String, Arc<CompiledPermissions>>,
    topic_grants: BTreeMap<String, Arc<TopicGrants>>,
}

impl UserAccount {
    fn build_grant(&self, vhost: &str, compiled_permissions: &CompiledPermissions) -> Grant {
        let (user, permissions) =
            (self.user.name.clone(), compiled_permissions.permissions.clone());
        Grant { user, vhost: vhost.into(), permissions }
    }

    /// Removes the permissions for `vhost`. Returns whether there were any.
    fn revoke_grant(&mut self, vhost: &str, context: &BrokerContext) -> bool {
        let Some(compiled_permissions) = self.grants.remove(vhost) else { return false };
        context.save_definition_change(|| {
            DefinitionChange::Remove(Definition::Grant(
                self.build_grant(vhost, &compiled_permissions),
            ))
        });
        true
    }
}

#[derive(Debug)]
pub(crate) struct UserRegistry {
    accounts: RwLock<BTreeMap<String, UserAccount>>,
    version: AtomicU64,
    login_throttle: LoginThrottle,
    context: Arc<BrokerContext>,
}

pub(crate) fn user_not_found_error(name: &str) -> Refusal {
    Refusal::not_found(format!("no user '{name}'"))
}

impl UserRegistry {
    pub(crate) fn new(context: Arc<BrokerContext>) -> Self {
        let login_throttle = LoginThrottle::default();
        Self { accounts: RwLock::default(), login_throttle, version: AtomicU64::new(0), context }
    }

    /// Returns a counter that changes whenever a [`Principal`] may have become stale.
    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Acquires the write lock and increments the version.
    fn lock_for_update(&self) -> RwLockWriteGuard<'_, BTreeMap<String, UserAccount>> {
        let accounts = self.accounts.write();
        self.version.fetch_add(1, SeqCst);
        accounts
    }

    pub(crate) fn get_user(&self, name: &str) -> Option<Arc<User>> {
        self.accounts.read().get(name).map(|account| account.user.clone())
    }

    pub(crate) fn list_users(&self) -> Vec<User> {
        self.accounts.read().values().map(|account| User::clone(&account.user)).collect()
    }

    /// Adds `user`, or replaces the user of that name and keeps the permissions. Returns whether
    /// the user is new.
    pub(crate) fn put_user(&self, user: User) -> bool {
        let (mut accounts, user) = (self.lock_for_update(), Arc::new(user));
        self.context
            .save_definition_change(|| DefinitionChange::Put(Definition::User(User::clone(&user))));
        let previous_account = accounts.remove(&user.name);
        let is_new = previous_account.is_none();
        let (grants, topic_grants) = previous_account
            .map(|account| (account.grants, account.topic_grants))
            .unwrap_or_default();
        accounts.insert(user.name.clone(), UserAccount { user, grants, topic_grants });
        is_new
    }

    pub(crate) fn delete_user(&self, name: &str) -> Result<(), Refusal> {
        let mut accounts = self.lock_for_update();
        let mut account = accounts.remove(name).ok_or_else(|| user_not_found_error(name))?;
        for vhost in account.grants.keys().cloned().collect::<Vec<_>>() {
            account.revoke_grant(&vhost, &self.context);
        }
        for vhost in account.topic_grants.keys().cloned().collect::<Vec<_>>() {
            account.revoke_topic_grants(&vhost, None, &self.context);
        }
        for kind in LimitKind::USER_KINDS {
            self.context.set_limit(kind, name, None);
        }
        self.context.save_definition_change(|| {
            DefinitionChange::Remove(Definition::User(User::clone(&account.user)))
        });
        Ok(())
    }

    pub(crate) fn set_user_limit(
        &self,
        kind: LimitKind,
        user: &str,
        value: Option<u64>,
    ) -> Result<(), Refusal> {
        let accounts = self.accounts.read();
        accounts.get(user).ok_or_else(|| user_not_found_error(user))?;
        self.context.set_limit(kind, user, value);
        Ok(())
    }

    pub(crate) fn list_grants(&self) -> Vec<Grant> {
        let accounts = self.accounts.read();
        let grants = accounts.values().flat_map(|account| {
            account.grants.iter().map(|(vhost, compiled_permissions)| {
                account.build_grant(vhost, compiled_permissions)
            })
        });
        grants.collect()
    }

    /// Sets the permissions in `grant`. Returns whether the user previously had none in that vhost.
    pub(crate) fn put_grant(&self, grant: Grant) -> Result<bool, Refusal> {
        let compiled_permissions = Arc::new(CompiledPermissions::new(grant.permissions.clone())?);
        let mut accounts = self.lock_for_update();
        let account =
            accounts.get_mut(&grant.user).ok_or_else(|| user_not_found_error(&grant.user))?;
        let is_new = account.grants.insert(grant.vhost.clone(), compiled_permissions).is_none();
        self.context.save_definition_change(|| DefinitionChange::Put(Definition::Grant(grant)));
        Ok(is_new)
    }

    pub(crate) fn revoke_grant(&self, user: &str, vhost: &str) -> bool {
        self.lock_for_update()
            .get_mut(user)
            .is_some_and(|account| account.revoke_grant(vhost, &self.context))
    }

    pub(crate) fn revoke_vhost_grants(&self, vhost: &str) {
        for account in self.lock_for_update().values_mut() {
            account.revoke_grant(vhost, &self.context);
            account.revoke_topic_grants(vhost, None, &self.context);
        }
    }

    /// Returns a snapshot of the permissions of `user` in `vhost`.
    pub(crate) fn get_principal(
        &self,
        user: &str,
        vhost: &str,
        connection: Option<u64>,
    ) -> Principal {
        let accounts = self.accounts.read();
        let account = accounts.get(user);
        let compiled_permissions = account.and_then(|account| account.grants.get(vhost).cloned());
        Principal {
            user: user.into(),
            connection,
            is_impersonator: account.is_some_and(|account| account.user.has_tag("impersonator")),
            scope: compiled_permissions.map_or(AccessScope::Nothing, AccessScope::Granted),
            topic_grants: account.and_then(|account| account.topic_grants.get(vhost).cloned()),
        }
    }

    /// Returns the user if the credentials are valid and the user may log in from the peer's
    /// address. A `password` of `None` means that a client certificate has authenticated `name`.
    pub(crate) async fn authenticate_user(
        &self,
        name: &str,
        password: Option<&[u8]>,
        is_loopback: bool,
    ) -> Option<Arc<User>> {
        if name == "guest" && !is_loopback && !self.context.config.remote_guest {
            return None;
        }
        let user = self.get_user(name);
        let Some(password) = password else { return user };
        // As in RabbitMQ, an empty password is always rejected.
        let hash = user.as_ref().and_then(|user| user.password.as_ref());
        let hash = hash.filter(|_| !password.is_empty());
        let is_verified = hash.is_some_and(|hash| hash.verify_without_argon2(password))
            || self.has_argon2_hash()
                && self.login_throttle.verify_password(name, hash, password).await;
        user.filter(|_| is_verified)
    }

    /// Returns whether any user has an Argon2 hash. Otherwise every refusal is immediate.
    fn has_argon2_hash(&self) -> bool {
        let accounts = self.accounts.read();
        let mut hashes = accounts.values().filter_map(|account| account.user.password.as_ref());
        hashes.any(|hash| hash.hashing() == Hashing::Argon2)
    }
}
