//! Sets, clears and lists topic permissions.

use super::Admin;
use crate::{
    engine::vhost::{check_short_string, vhost_not_found_error},
    model::{error::Refusal, user::TopicGrant},
};

impl Admin {
    /// Returns the topic permissions of all users, sorted by user, vhost and exchange.
    pub fn topic_permissions(&self) -> Vec<TopicGrant> {
        self.node.users.list_topic_grants()
    }

    /// Adds or replaces `grant`, including on open connections. Its exchange need not exist, and
    /// existing bindings are kept. Returns whether the grant is new.
    pub fn set_topic_permissions(&self, grant: TopicGrant) -> Result<bool, Refusal> {
        check_short_string("exchange name", &grant.exchange)?;
        let vhosts = self.node.vhosts.read();
        if !vhosts.contains_key(&grant.vhost) {
            return Err(vhost_not_found_error(&grant.vhost));
        }
        self.node.users.put_topic_grant(grant)
    }

    /// Removes the topic permissions of `user` in `vhost` for `exchange`, or for every exchange if
    /// that is `None`, so that the user may use every key. Returns whether there were any.
    pub fn clear_topic_permissions(&self, user: &str, vhost: &str, exchange: Option<&str>) -> bool {
        let _transaction = self.node.context.begin_transaction();
        self.node.users.revoke_topic_grants(user, vhost, exchange)
    }
}
