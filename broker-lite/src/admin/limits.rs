//! Sets, clears and lists the limits of vhosts and users.

use super::Admin;
use crate::{
    engine::vhost::vhost_not_found_error,
    model::{
        error::Refusal,
        limit::{Limit, LimitKind},
    },
};

impl Admin {
    /// Returns the limits of all vhosts and users, sorted by kind and owner.
    pub fn limits(&self) -> Vec<Limit> {
        self.node.context.limits.list_limits()
    }

    /// Sets a limit of the vhost or user `owner`, or removes it if `value` is `None`. Existing
    /// connections, channels and queues count towards the limit, and are kept if they exceed it.
    ///
    /// ```
    /// use leveret_broker::{Broker, LimitKind, QueueDefinition};
    ///
    /// let broker = Broker::builder().start_blocking()?;
    /// broker.admin().set_limit(LimitKind::VhostQueues, "/", Some(1))?;
    /// broker.declare_queue(QueueDefinition::new("first"))?;
    /// let result = broker.declare_queue(QueueDefinition::new("second"));
    /// assert!(result.is_err_and(|refusal| refusal.code() == 406));
    /// # Ok::<(), leveret_broker::Error>(())
    /// ```
    pub fn set_limit(
        &self,
        kind: LimitKind,
        owner: &str,
        value: Option<u64>,
    ) -> Result<(), Refusal> {
        if LimitKind::USER_KINDS.contains(&kind) {
            return self.node.users.set_user_limit(kind, owner, value);
        }
        let vhosts = self.node.vhosts.read();
        vhosts.get(owner).ok_or_else(|| vhost_not_found_error(owner))?;
        self.node.context.set_limit(kind, owner, value);
        Ok(())
    }
}
