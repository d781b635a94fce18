//! Imports definitions into a broker atomically.

use super::{
    Definitions,
    omissions::{can_substitute_exchange, can_substitute_queue},
    prefix_refusal,
};
use crate::{
    admin::{Admin, VhostAdmin},
    model::{
        error::Refusal,
        user::{Grant, User},
    },
};

impl Admin {
    /// Imports `definitions`, and waits until the changes are synced to disk. Users, permissions
    /// and vhost settings are replaced, and nothing is deleted. If any item is refused, nothing
    /// changes.
    ///
    /// Returns and logs one line per skipped item: the [`unsupported`](Definitions::unsupported)
    /// items, and queues and exchanges that already exist with different settings. A difference that
    /// could widen access or lose messages is refused instead. The import runs to completion even
    /// if this future is dropped.
    pub async fn import_definitions(
        &self,
        definitions: Definitions,
    ) -> Result<Vec<String>, Refusal> {
        let admin = self.clone();
        let import_task = self.node.runtime.spawn_blocking(move || {
            // A dry run detects every error that the import would, without duplicating the
            // validation rules.
            admin.create_dry_run_copy()?.apply_definitions(&definitions)?;
            let skipped = admin.apply_definitions(&definitions)?;
            for line in &skipped {
                tracing::warn!("not imported: {}", line.replace(char::is_control, " "));
            }
            Ok::<_, Refusal>(skipped)
        });
        let skipped = import_task.await.map_err(|error| Refusal::internal(error.to_string()))??;
        self.flush().await?;
        Ok(skipped)
    }

    fn apply_definitions(&self, definitions: &Definitions) -> Result<Vec<String>, Refusal> {
        let mut skipped = definitions.unsupported.clone();
        // Password hashing is slow, so it precedes the first change.
        let users = definitions.users.iter().map(|user| user.to_hashed_user(self));
        let users = users.collect::<Result<Vec<_>, _>>()?;
        let _transaction = self.node.context.begin_transaction();
        self.apply_access(users, definitions)?;
        self.import_policies(&definitions.policies)?;
        self.apply_topology(definitions, &mut skipped)?;
        // Limits come last, so that the export of a vhost that exceeds `max-queues` can be imported.
        for limit in &definitions.limits {
            limit.apply_to(self).map_err(|error| prefix_refusal("limits", &error))?;
        }
        Ok(skipped)
    }

    pub(super) fn require_vhost(&self, vhost: &str) -> Result<VhostAdmin, Refusal> {
        let reason = || format!("vhost '{vhost}' is used but not defined");
        self.vhost(vhost).map_err(|_| Refusal::precondition(reason()))
    }

    fn apply_access(&self, users: Vec<User>, definitions: &Definitions) -> Result<(), Refusal> {
        for user in users {
            self.put_user(user)?;
        }
        for vhost in &definitions.vhosts {
            self.put_vhost(vhost.clone())?;
        }
        // These come first, so that a new user never has permissions without their restrictions.
        for grant in &definitions.topic_permissions {
            let location =
                format!("the topic permissions of '{}' in '{}'", grant.user, grant.vhost);
            self.set_topic_permissions(grant.clone())
                .map_err(|error| prefix_refusal(location, &error))?;
        }
        for Grant { user, vhost, permissions } in &definitions.permissions {
            self.set_permissions(user, vhost, permissions.clone()).map_err(|error| {
                prefix_refusal(format!("the permissions of '{user}' in '{vhost}'"), &error)
            })?;
        }
        Ok(())
    }

    fn apply_topology(
        &self,
        definitions: &Definitions,
        skipped: &mut Vec<String>,
    ) -> Result<(), Refusal> {
        // `can_substitute` is `None` if no resource of that name exists.
        let mut skip_or_fail = |kind: &str,
                                name: &str,
                                can_substitute: Option<bool>,
                                refusal: Refusal| {
            let refusal = prefix_refusal(format!("{kind} '{name}'"), &refusal);
            if !can_substitute.ok_or_else(|| refusal.clone())? {
                return Err(Refusal::precondition(format!(
                    "{}; keeping the existing {kind} could lose messages or widen access, so delete \
                     it or change the file",
                    refusal.reason()
                )));
            }
            skipped.push(refusal.reason().into());
            Ok(())
        };
        for (vhost, exchange) in &definitions.exchanges {
            let (vhost, name) = (self.require_vhost(vhost)?, &exchange.name);
            if let Err(refusal) = vhost.declare_exchange(exchange.clone()) {
                let can_substitute = vhost
                    .exchange(name)
                    .map(|existing| can_substitute_exchange(&existing, exchange));
                skip_or_fail("exchange", name, can_substitute, refusal)?;
            }
        }
        for (vhost, queue) in &definitions.queues {
            let (vhost, name) = (self.require_vhost(vhost)?, &queue.name);
            if let Err(refusal) = vhost.declare_queue(queue.clone()) {
                let can_substitute = vhost
                    .queue(name)
                    .map(|existing| can_substitute_queue(&existing.definition, queue));
                skip_or_fail("queue", name, can_substitute, refusal)?;
            }
        }
        for (vhost, binding) in &definitions.bindings {
            let result = self.require_vhost(vhost)?.bind(binding);
            result.map_err(|error| prefix_refusal(format!("binding {binding}"), &error))?;
        }
        Ok(())
    }
}
