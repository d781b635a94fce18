//! Topic permissions, which restrict the routing keys that a user may use with a topic exchange.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    PermissionKind, Principal, UserAccount, UserRegistry, permissions::PermissionPattern,
    user_not_found_error,
};
use crate::{
    engine::context::BrokerContext,
    model::{
        definition::{ExchangeDefinition, ExchangeKind},
        error::Refusal,
        user::TopicGrant,
    },
    storage::{Definition, DefinitionChange},
};

/// The topic permissions of one user in one vhost, keyed by exchange name.
pub(super) type TopicGrants = BTreeMap<String, Arc<CompiledTopicGrant>>;

/// A [`TopicGrant`] with its expanded and compiled patterns.
#[derive(Debug)]
pub(super) struct CompiledTopicGrant {
    grant: TopicGrant,
    write_pattern: PermissionPattern,
    read_pattern: PermissionPattern,
}

impl CompiledTopicGrant {
    fn new(grant: TopicGrant) -> Result<Self, Refusal> {
        let compile_pattern = |source: &str| {
            // Escaping includes braces, so a substituted name is never expanded again.
            let expanded_source = source
                .replace("{username}", &fancy_regex::escape(&grant.user))
                .replace("{vhost}", &fancy_regex::escape(&grant.vhost));
            PermissionPattern::new(if source.is_empty() { "^$" } else { &expanded_source })
        };
        let (write_pattern, read_pattern) =
            (compile_pattern(&grant.write)?, compile_pattern(&grant.read)?);
        Ok(Self { grant, write_pattern, read_pattern })
    }
}

impl Principal {
    /// Checks each key from `list_keys` against the topic permissions for `exchange`, if any.
    /// `permission_kind` is `Write` for routing keys, and `Read` for binding keys.
    #[inline]
    pub(crate) fn check_topic_permission<'a, Keys: IntoIterator<Item = &'a [u8]>>(
        &self,
        permission_kind: PermissionKind,
        exchange: &ExchangeDefinition,
        list_keys: impl FnOnce() -> Keys,
    ) -> Result<(), Refusal> {
        let grants = self.topic_grants.as_ref().filter(|_| exchange.kind == ExchangeKind::Topic);
        let Some(compiled_grant) = grants.and_then(|grants| grants.get(&exchange.name)) else {
            return Ok(());
        };
        let (permission_name, pattern) = match permission_kind {
            PermissionKind::Write => ("write", &compiled_grant.write_pattern),
            _ => ("read", &compiled_grant.read_pattern),
        };
        let mut keys = list_keys().into_iter().map(String::from_utf8_lossy);
        let Some(refused_key) = keys.find(|key| !pattern.is_match(key)) else { return Ok(()) };
        let TopicGrant { user, vhost, exchange, .. } = &compiled_grant.grant;
        Err(Refusal::access_refused(format!(
            "{permission_name} access to topic '{refused_key}' in exchange '{exchange}' in vhost \
             '{vhost}' refused for user '{user}'"
        )))
    }
}

impl UserAccount {
    /// Removes the topic permissions in `vhost` for `exchange`, or for every exchange if that is
    /// `None`. Returns whether there were any.
    pub(super) fn revoke_topic_grants(
        &mut self,
        vhost: &str,
        exchange: Option<&str>,
        context: &BrokerContext,
    ) -> bool {
        let Some(grants) = self.topic_grants.get_mut(vhost).map(Arc::make_mut) else {
            return false;
        };
        let initial_count = grants.len();
        let is_selected = |name: &str| exchange.is_none_or(|exchange| exchange == name);
        for (_, compiled_grant) in grants.extract_if(.., |name, _| is_selected(name)) {
            context.save_definition_change(|| {
                DefinitionChange::Remove(Definition::TopicGrant(compiled_grant.grant.clone()))
            });
        }
        let remaining_count = grants.len();
        if remaining_count == 0 {
            self.topic_grants.remove(vhost);
        }
        remaining_count < initial_count
    }
}

impl UserRegistry {
    pub(crate) fn list_topic_grants(&self) -> Vec<TopicGrant> {
        let accounts = self.accounts.read();
        let grants_by_vhost = accounts.values().flat_map(|account| account.topic_grants.values());
        let compiled_grants = grants_by_vhost.flat_map(|grants| grants.values());
        compiled_grants.map(|compiled_grant| compiled_grant.grant.clone()).collect()
    }

    /// Adds or replaces `grant`. Returns whether it is new.
    pub(crate) fn put_topic_grant(&self, grant: TopicGrant) -> Result<bool, Refusal> {
        let compiled_grant = Arc::new(CompiledTopicGrant::new(grant.clone())?);
        let mut accounts = self.lock_for_update();
        let account =
            accounts.get_mut(&grant.user).ok_or_else(|| user_not_found_error(&grant.user))?;
        let grants = Arc::make_mut(account.topic_grants.entry(grant.vhost.clone()).or_default());
        let is_new = grants.insert(grant.exchange.clone(), compiled_grant).is_none();
        self.context
            .save_definition_change(|| DefinitionChange::Put(Definition::TopicGrant(grant)));
        Ok(is_new)
    }

    pub(crate) fn revoke_topic_grants(
        &self,
        user: &str,
        vhost: &str,
        exchange: Option<&str>,
    ) -> bool {
        self.lock_for_update()
            .get_mut(user)
            .is_some_and(|account| account.revoke_topic_grants(vhost, exchange, &self.context))
    }
}
