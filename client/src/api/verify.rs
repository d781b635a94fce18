//! Compares a topology with a live broker.
//!
//! AMQP has no method that reads a declaration. However, redeclaring an existing entity changes
//! nothing, and the refusal of an inequivalent declaration names the first option that differs,
//! with the broker's value. A probe therefore adopts that value and redeclares, until the broker
//! accepts the declaration.

use super::connection::Connection;
use crate::{
    error::Result,
    io::SharedConnection,
    model::{Arguments, Difference, Entity, ExchangeKind, ExchangeSpec, QueueSpec, Topology},
    proto::{CONTROL_CHANNEL, MethodRequest},
};

/// The expected declaration of one entity, which is compared with the broker's.
enum Probe {
    Exchange(ExchangeSpec),
    Queue(QueueSpec),
}

/// Returns the differences between `topology` and the entities on the broker.
pub(crate) async fn verify_topology(
    connection: &Connection,
    topology: Topology,
) -> Result<Vec<Difference>> {
    topology.validate()?;
    // The probes use a separate connection with recovery disabled, so that their declarations are
    // never replayed.
    let probe_connection =
        connection.open_sibling("verify", |config| config.protocol.recover = false).await?;
    let exchanges = topology.exchanges.into_values().map(Probe::Exchange);
    let mut differences = Vec::new();
    for probe in exchanges.chain(topology.queues.into_values().map(Probe::Queue)) {
        let substitute =
            if let Probe::Queue(spec) = &probe { spec.create_substitute_spec() } else { None };
        let mut entity_differences = Vec::new();
        probe.collect_differences(probe_connection.shared(), &mut entity_differences).await?;
        if let (Some(Difference::Option { .. }), Some(substitute)) =
            (entity_differences.first(), substitute)
        {
            entity_differences.clear();
            Probe::Queue(substitute)
                .collect_differences(probe_connection.shared(), &mut entity_differences)
                .await?;
        }
        differences.append(&mut entity_differences);
    }
    probe_connection.close().await?;
    Ok(differences)
}

impl Probe {
    /// Appends the differences between this declaration and the broker's to `differences`.
    async fn collect_differences(
        mut self,
        shared: &SharedConnection,
        differences: &mut Vec<Difference>,
    ) -> Result<()> {
        let (entity, check_request, exclusive) = match &self {
            Self::Exchange(spec) => (
                Entity::Exchange(spec.name.clone()),
                MethodRequest::CheckExchange(spec.name.clone()),
                false,
            ),
            Self::Queue(spec) => (
                Entity::Queue(spec.name.clone()),
                MethodRequest::CheckQueue(spec.name.clone()),
                spec.exclusive,
            ),
        };
        let mut response = shared.call(CONTROL_CHANNEL, check_request).await.map(|_| false);
        let mut adopted_options = Vec::new();
        loop {
            let error = match response {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    response = shared
                        .call(CONTROL_CHANNEL, self.create_declare_request())
                        .await
                        .map(|_| true);
                    continue;
                }
                Err(error) => error,
            };
            let text = error.reply_text().unwrap_or_default();
            let difference = match (error.code(), parse_inequivalent_argument(text)) {
                (Some(404), _) => Difference::Missing(entity),
                // An exclusive queue that another connection owns cannot be inspected further.
                (Some(405), _) if exclusive => return Ok(()),
                (Some(406), Some((option, expected, found)))
                    if !adopted_options.contains(&option) =>
                {
                    self.adopt_option(&option, found.as_deref());
                    adopted_options.push(option.clone());
                    differences.push(Difference::Option {
                        entity: entity.clone(),
                        option,
                        expected,
                        found,
                    });
                    response = Ok(false);
                    continue;
                }
                // The values that were adopted from the broker's replies are not a valid
                // combination.
                (Some(406), _) if !adopted_options.is_empty() => return Ok(()),
                (Some(403 | 405 | 406), _) => Difference::Refused(entity, text.to_owned()),
                _ => return Err(error),
            };
            differences.push(difference);
            return Ok(());
        }
    }

    fn create_declare_request(&self) -> MethodRequest {
        match self {
            Self::Exchange(spec) => MethodRequest::DeclareExchange(spec.clone()),
            Self::Queue(spec) => MethodRequest::declare_queue(spec.clone(), None),
        }
    }

    /// Sets `option` to the broker's `value`, so that the next declaration reveals the next
    /// difference.
    fn adopt_option(&mut self, option: &str, value: Option<&str>) {
        let is_enabled = value == Some("true");
        match (self, option) {
            (Self::Exchange(spec), "type") => {
                spec.kind = ExchangeKind::Plugin(value.unwrap_or_default().into())
            }
            (Self::Exchange(spec), "internal") => spec.internal = is_enabled,
            (
                Self::Exchange(ExchangeSpec { durable, .. })
                | Self::Queue(QueueSpec { durable, .. }),
                "durable",
            ) => {
                *durable = is_enabled;
            }
            (
                Self::Exchange(ExchangeSpec { auto_delete, .. })
                | Self::Queue(QueueSpec { auto_delete, .. }),
                "auto_delete",
            ) => *auto_delete = is_enabled,
            (
                Self::Exchange(ExchangeSpec { arguments, .. })
                | Self::Queue(QueueSpec { arguments, .. }),
                _,
            ) => {
                adopt_argument(arguments, option, value);
            }
        }
    }
}

/// Sets the argument `name` to `value`, inferring its type, or removes it if `value` is `None`.
fn adopt_argument(arguments: &mut Arguments, name: &str, value: Option<&str>) {
    let Some(value) = value else { return arguments.remove(name) };
    let is_string_argument = name.ends_with("exchange") || name.ends_with("key");
    match (value.parse::<i64>(), value.parse::<bool>()) {
        (Ok(number), _) if !is_string_argument => arguments.set(name, number),
        (_, Ok(flag)) if !is_string_argument => arguments.set(name, flag),
        _ => arguments.set(name, value),
    }
}

/// Parses the reply text "inequivalent arg 'NAME' for ...: received VALUE but current is VALUE"
/// into the option name, the received value and the current value.
fn parse_inequivalent_argument(text: &str) -> Option<(String, Option<String>, Option<String>)> {
    let (option, rest) = text.split_once("inequivalent arg '")?.1.split_once('\'')?;
    let (received, current) = rest.split_once(": received ")?.1.split_once(" but current is ")?;
    let parse_value = |text: &str| match text {
        "none" => Some(None),
        _ => {
            let quoted = text.split_once('\'')?.1;
            let value = quoted
                .rsplit_once("' of type '")
                .map_or(quoted.strip_suffix('\''), |(value, _)| Some(value))?;
            Some(Some(value.to_owned()))
        }
    };
    Some((option.to_owned(), parse_value(received)?, parse_value(current)?))
}
