//! Parses a definitions file, and records its unsupported items.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    Definitions,
    file::DefinitionsFile,
    omissions::{check_exchange_references, message_loss_error},
    policies::describe_unknown_keys,
    prefix_refusal,
};
use crate::{
    engine::vhost::check_short_string,
    management::{
        json::{self, Fields, is_empty_value},
        limit_representation::{LimitChange, VHOST_LIMITS_COMPONENT},
        policy_representation::{OPERATOR_POLICY_COMPONENT, read_policy},
        representation::{self, NewUser},
    },
    model::{
        definition::{Destination, ExchangeKind, QueueKind},
        error::Refusal,
        limit::LimitKind,
        password::Hashing,
        policy::PolicyKind,
        user::Grant,
    },
};

const TOPOLOGY_SECTIONS: [&str; 5] = ["exchanges", "queues", "bindings", "policies", "parameters"];
const ACCESS_SECTIONS: [&str; 4] = ["vhosts", "users", "permissions", "topic_permissions"];
/// Top-level keys that describe the file itself.
const METADATA_KEYS: [&str; 12] = [
    "description",
    "explanation",
    "limits",
    "metadata",
    "original_cluster_name",
    "original_vhost_name",
    "product_name",
    "product_version",
    "rabbit_version",
    "rabbitmq_definition_format",
    "rabbitmq_version",
    "tags",
];
/// The known fields of items in all sections. Any other field may be misspelled, and is reported.
const KNOWN_FIELDS: &str = "name vhost type durable auto_delete internal arguments source destination \
    destination_type routing_key user configure write read exchange password password_hash \
    hashing_algorithm tags description metadata default_queue_type leveret_arguments \
    pattern apply-to definition priority component value limits";
/// Global parameters that RabbitMQ uses internally.
const INTERNAL_PARAMETERS: [&str; 2] = ["internal_cluster_id", "imported_definition_hash"];
/// The exchanges that RabbitMQ's logger and event plugin declare.
const PLUGIN_EXCHANGES: [&str; 2] = ["amq.rabbitmq.log", "amq.rabbitmq.event"];

/// Maximum number of unsupported items. Each is logged and reported, and real files have far fewer.
const MAX_UNSUPPORTED_ITEMS: usize = 100_000;

struct Parser<'a> {
    file: &'a DefinitionsFile<'a>,
    parsed: Definitions,
    /// If set, overrides the vhost of every item.
    target_vhost: Option<&'a str>,
    /// The vhost of items without a `vhost` field.
    default_vhost: &'a str,
    /// The algorithm of password hashes without a `hashing_algorithm` field.
    default_hashing: Hashing,
    skipped_resources: SkippedResources,
}

/// The vhost, kind and name of each skipped exchange and queue.
pub(super) type SkippedResources = HashSet<(String, &'static str, String)>;

pub(super) fn parse(bytes: &[u8], target_vhost: Option<&str>) -> Result<Definitions, Refusal> {
    if bytes.len() > Definitions::MAX_SIZE {
        let limit = Definitions::MAX_SIZE >> 20;
        return Err(Refusal::precondition(format!("the definitions exceed {limit} MiB")));
    }
    let text = json::decode(bytes)?;
    let file = DefinitionsFile::new(&text)?;
    // A single-vhost export has the settings of that vhost at the top level.
    let settings = ["original_vhost_name", "description", "metadata", "tags"].into_iter();
    let settings = settings.map(|key| Ok((key, file.parse_value(key)?)));
    let settings = settings.collect::<Result<Value, Refusal>>()?;
    let settings = Fields::from_value(&settings)?;
    let origin = settings.get_string("original_vhost_name")?;
    let mut parser = Parser {
        file: &file,
        parsed: Definitions::default(),
        target_vhost,
        default_vhost: origin.unwrap_or("/"),
        default_hashing: get_default_hashing(&file)?,
        skipped_resources: HashSet::new(),
    };
    if target_vhost.is_none() {
        origin.map(|name| parser.add_vhost(name, settings)).transpose()?;
        parser.parse_section("vhosts", Parser::parse_vhost)?;
        parser.parse_section("users", Parser::parse_user)?;
        parser.parse_section("permissions", Parser::parse_permission)?;
        parser.parse_section("topic_permissions", Parser::parse_topic_permission)?;
    }
    let (vhost, limits) =
        (target_vhost.unwrap_or(parser.default_vhost), file.parse_value("limits")?);
    parser.add_limits(LimitKind::VHOST_KINDS, vhost, Fields::from_value(&limits)?)?;
    parser.parse_section("policies", Parser::parse_policy)?;
    parser.parse_section("parameters", Parser::parse_parameter)?;
    parser.parse_section("exchanges", Parser::parse_exchange)?;
    parser.parse_section("queues", Parser::parse_queue)?;
    parser.parse_section("bindings", Parser::parse_binding)?;
    file.keys().try_for_each(|key| parser.report_unsupported_section(key))?;
    check_exchange_references(&parser.parsed, &parser.skipped_resources)?;
    Ok(parser.parsed)
}

/// RabbitMQ 3.5 and older used only MD5, so their files name no algorithm.
fn get_default_hashing(file: &DefinitionsFile<'_>) -> Result<Hashing, Refusal> {
    let versions = [file.parse_value("rabbitmq_version")?, file.parse_value("rabbit_version")?];
    let version = versions.iter().find_map(Value::as_str).unwrap_or_default();
    let numbers: Result<Vec<u32>, _> = version.split('.').take(2).map(str::parse).collect();
    let is_md5 = numbers.is_ok_and(|numbers| numbers[..] <= [3, 5][..]);
    Ok(if is_md5 { Hashing::Md5 } else { Hashing::Sha256 })
}

/// Formats the location of `item` for messages, such as `policies[0] (name 'ha', vhost '/')`.
fn format_label(section: &str, index: usize, item: &Value) -> String {
    let identifiers = ["component", "name", "user", "exchange", "source", "destination", "vhost"]
        .into_iter()
        .filter_map(|key| Some(format!("{key} '{}'", item.get(key)?.as_str()?)));
    match identifiers.collect::<Vec<_>>().join(", ").as_str() {
        "" => format!("{section}[{index}]"),
        names => format!("{section}[{index}] ({names})"),
    }
}

/// The result of parsing an item. `Ok(Some(reason))` means that the item, or a part of it, is
/// skipped.
type ItemResult = Result<Option<String>, Refusal>;

impl Parser<'_> {
    fn record_unsupported(&mut self, location: &str, reason: &str) -> Result<(), Refusal> {
        if self.parsed.unsupported.len() == MAX_UNSUPPORTED_ITEMS {
            let reason =
                format!("over {MAX_UNSUPPORTED_ITEMS} items are not supported, such as {location}");
            return Err(Refusal::precondition(reason));
        }
        self.parsed.unsupported.push(format!("{location}: {reason}"));
        Ok(())
    }

    fn parse_section(
        &mut self,
        section: &str,
        parse_item: fn(&mut Self, Fields<'_>) -> ItemResult,
    ) -> Result<(), Refusal> {
        let file = self.file;
        let items = file.parse_items(section);
        if items.is_none() && !file.parse_value(section)?.is_null() {
            return Err(json::invalid_field_error(section, "a list"));
        }
        for (index, item) in items.into_iter().flatten().enumerate() {
            let item = &item?;
            let format_label = || format_label(section, index, item);
            let skip_reason = Fields::from_value(item).and_then(|fields| parse_item(self, fields));
            if let Some(reason) =
                skip_reason.map_err(|refusal| prefix_refusal(format_label(), &refusal))?
            {
                self.record_unsupported(&format_label(), &reason)?;
            }
            let unknown = Fields::from_value(item)?.iter().filter(|(key, value)| {
                !(is_empty_value(value)
                    || **value == false
                    || KNOWN_FIELDS.split(' ').any(|field| field == *key))
            });
            let unknown: Vec<_> = unknown.map(|(key, _)| format!("\"{key}\"")).collect();
            if !unknown.is_empty() {
                self.record_unsupported(
                    &format_label(),
                    &format!("unsupported fields: {}", unknown.join(", ")),
                )?;
            }
        }
        Ok(())
    }

    fn report_unsupported_section(&mut self, key: &str) -> Result<(), Refusal> {
        let reason = match (ACCESS_SECTIONS.contains(&key), self.target_vhost) {
            _ if TOPOLOGY_SECTIONS.contains(&key) || METADATA_KEYS.contains(&key) => return Ok(()),
            (true, None) => return Ok(()),
            (true, Some(_))
                if key != "vhosts"
                    && self
                        .file
                        .parse_items(key)
                        .is_some_and(|mut items| items.next().is_some()) =>
            {
                return Err(Refusal::precondition(format!(
                    "an import into one vhost cannot apply \"{key}\", which could leave access wider \
                     than in the file; remove that section, or import into the whole broker"
                )));
            }
            (true, Some(_)) => {
                "an import into one vhost includes only exchanges, queues, bindings and policies"
            }
            (false, _) => "not supported",
        };
        // `key` is repeated in the message for each item, so truncate it.
        let (file, truncated_key) = (self.file, &key[..key.floor_char_boundary(64)]);
        let Some(items) = file.parse_items(key) else {
            return if is_empty_value(&file.parse_value(key)?) {
                Ok(())
            } else {
                self.record_unsupported(truncated_key, reason)
            };
        };
        for (index, item) in items.enumerate() {
            let item = &item?;
            let is_ignored = key == "global_parameters"
                && (is_empty_value(&item["value"])
                    || INTERNAL_PARAMETERS.iter().any(|name| item["name"] == *name));
            if !is_ignored {
                self.record_unsupported(&format_label(truncated_key, index, item), reason)?;
            }
        }
        Ok(())
    }

    fn resolve_vhost_name(&self, fields: Fields<'_>) -> Result<String, Refusal> {
        let vhost = self.target_vhost.or(fields.get_string("vhost")?).unwrap_or(self.default_vhost);
        check_short_string("vhost name", vhost).map(|()| vhost.into())
    }

    fn parse_vhost(&mut self, fields: Fields<'_>) -> ItemResult {
        self.add_vhost(fields.require_string("name")?, fields)
    }

    fn add_vhost(&mut self, name: &str, fields: Fields<'_>) -> ItemResult {
        self.parsed.vhosts.push(representation::read_vhost(name, fields)?);
        if fields.get_object("metadata")?.get_bool("protected_from_deletion")? == Some(true) {
            return Err(message_loss_error("protected_from_deletion is not supported"));
        }
        self.add_limits(LimitKind::VHOST_KINDS, name, fields.get_object("limits")?)
    }

    fn add_limits(&mut self, kinds: [LimitKind; 2], owner: &str, limits: Fields<'_>) -> ItemResult {
        self.parsed.limits.extend(LimitChange::read_all(kinds, owner, limits)?);
        Ok(None)
    }

    fn parse_user(&mut self, fields: Fields<'_>) -> ItemResult {
        let user = NewUser::read(fields.require_string("name")?, fields, self.default_hashing)?;
        self.add_limits(LimitKind::USER_KINDS, &user.name, fields.get_object("limits")?)?;
        self.parsed.users.push(user);
        Ok(None)
    }

    fn parse_permission(&mut self, fields: Fields<'_>) -> ItemResult {
        let (user, vhost) =
            (fields.require_string("user")?.into(), fields.require_string("vhost")?.into());
        let permissions = representation::read_permissions(fields)?;
        self.parsed.permissions.push(Grant { user, vhost, permissions });
        Ok(None)
    }

    fn parse_policy(&mut self, fields: Fields<'_>) -> ItemResult {
        self.add_policy(PolicyKind::Regular, fields, fields)
    }

    fn parse_parameter(&mut self, fields: Fields<'_>) -> ItemResult {
        match fields.get_string("component")? {
            Some(OPERATOR_POLICY_COMPONENT) => {
                self.add_policy(PolicyKind::Operator, fields, fields.get_object("value")?)
            }
            Some(VHOST_LIMITS_COMPONENT) => {
                let vhost = self.resolve_vhost_name(fields)?;
                self.add_limits(LimitKind::VHOST_KINDS, &vhost, fields.get_object("value")?)
            }
            // A shovel from a queue leaves the messages in that queue.
            Some("shovel") if fields.get_object("value")?.get("src-exchange").is_some() => {
                Err(message_loss_error(
                    "shovels are not supported, and no queue replaces this one's src-exchange",
                ))
            }
            _ => Ok(Some("not supported".into())),
        }
    }

    /// Adds the policy whose name and vhost are in `fields`, and whose other fields are in `settings`.
    fn add_policy(
        &mut self,
        kind: PolicyKind,
        fields: Fields<'_>,
        settings: Fields<'_>,
    ) -> ItemResult {
        let policy = read_policy(kind, fields.require_string("name")?, settings)?;
        let skip_reason = describe_unknown_keys(&policy);
        self.parsed.policies.push((self.resolve_vhost_name(fields)?, policy));
        Ok(skip_reason)
    }

    fn parse_topic_permission(&mut self, fields: Fields<'_>) -> ItemResult {
        let (user, vhost) = (fields.require_string("user")?, fields.require_string("vhost")?);
        self.parsed.topic_permissions.push(representation::read_topic_grant(user, vhost, fields)?);
        Ok(None)
    }

    fn parse_exchange(&mut self, fields: Fields<'_>) -> ItemResult {
        let (vhost, name) = (self.resolve_vhost_name(fields)?, fields.require_string("name")?);
        let kind = fields.get_string("type")?.unwrap_or("direct");
        if kind.parse::<ExchangeKind>().is_err() {
            self.skipped_resources.insert((vhost, "exchange", name.into()));
            return Ok(Some(format!("the exchange type '{kind}' is not supported")));
        }
        if PLUGIN_EXCHANGES.contains(&name) {
            return Ok(Some("not supported".into()));
        }
        // Every vhost has the default exchange.
        if !name.is_empty() {
            self.parsed.exchanges.push((vhost, representation::read_exchange(name, fields, true)?));
        }
        Ok(None)
    }

    fn parse_queue(&mut self, fields: Fields<'_>) -> ItemResult {
        let (vhost, name) = (self.resolve_vhost_name(fields)?, fields.require_string("name")?);
        // `rabbitmqctl export_definitions` writes the queue type in `type`, outside `arguments`.
        let kind = fields
            .get_object("arguments")?
            .get_string("x-queue-type")?
            .or(fields.get_string("type")?);
        let kind = kind.map(|kind| if kind == "undefined" { "classic" } else { kind });
        let skip_reason = match kind {
            _ if name.is_empty() || name.starts_with("amq.") => {
                "empty names and the prefix 'amq.' are reserved for the broker".into()
            }
            Some(kind) if kind.parse::<QueueKind>().is_err() => {
                return Err(message_loss_error(&format!(
                    "the queue type '{kind}' is not supported"
                )));
            }
            _ => {
                let mut queue = representation::read_queue(name, fields, true)?;
                if let Some(kind) = kind {
                    representation::set_queue_type(&mut queue, kind);
                }
                self.parsed.queues.push((vhost, queue));
                return Ok(None);
            }
        };
        self.skipped_resources.insert((vhost, "queue", name.into()));
        Ok(Some(skip_reason))
    }

    fn parse_binding(&mut self, fields: Fields<'_>) -> ItemResult {
        let (vhost, source) = (self.resolve_vhost_name(fields)?, fields.require_string("source")?);
        let binding = representation::read_binding(
            source,
            representation::read_destination(fields)?,
            fields,
        )?;
        let destination = &binding.destination;
        for (kind, name) in
            [("exchange", source), (destination.kind(), fields.require_string("destination")?)]
        {
            let is_plugin_exchange = kind == "exchange" && PLUGIN_EXCHANGES.contains(&name);
            if is_plugin_exchange
                || self.skipped_resources.contains(&(vhost.clone(), kind, name.into()))
            {
                // A publish to a skipped source is refused, and RabbitMQ skips the same queues.
                if kind == "exchange" && name != source {
                    return Err(message_loss_error(&format!(
                        "the destination exchange '{name}' is not supported"
                    )));
                }
                return Ok(Some(format!("{kind} '{name}' is skipped")));
            }
        }
        let is_implicit =
            source.is_empty() && *destination == Destination::Queue(binding.routing_key.clone());
        if !is_implicit {
            self.parsed.bindings.push((vhost, binding));
        }
        Ok(None)
    }
}
