//! Converts users, vhosts, exchanges, queues and bindings to and from RabbitMQ's JSON format.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use leveret_wire::{
    Table,
    types::{AMQPValue, FieldTable},
};
use serde_json::{Value, json};

use super::{
    json::{Fields, from_table, invalid_field_error},
    limit_representation::serialize_limits,
};
use crate::{
    admin::Admin,
    model::{
        arguments,
        definition::{Binding, Destination, ExchangeDefinition, QueueDefinition, VhostDefinition},
        error::Refusal,
        limit::LimitKind,
        password::{Hashing, PasswordHash},
        user::{Grant, Permissions, TopicGrant, User},
    },
};

/// The values of `hashing_algorithm`. The first is the default, and RabbitMQ does not support the
/// last.
const HASHING_ALGORITHMS: [(Hashing, &str); 4] = [
    (Hashing::Sha256, "rabbit_password_hashing_sha256"),
    (Hashing::Sha512, "rabbit_password_hashing_sha512"),
    (Hashing::Md5, "rabbit_password_hashing_md5"),
    (Hashing::Argon2, "leveret_password_hashing_argon2"),
];

/// The field of an exported item that holds its arguments in AMQP wire format, as base64.
const TYPED_ARGUMENTS: &str = "leveret_arguments";

#[derive(Clone)]
pub(super) enum Password {
    None,
    Plain(String),
    Hashed(PasswordHash),
}

/// A user whose password may still have to be hashed.
#[derive(Clone)]
pub(super) struct NewUser {
    pub(super) name: String,
    pub(super) password: Password,
    pub(super) tags: Vec<String>,
}

impl fmt::Debug for NewUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl NewUser {
    /// `default_hashing` applies to a `password_hash` without a `hashing_algorithm`.
    pub(super) fn read(
        name: &str,
        fields: Fields<'_>,
        default_hashing: Hashing,
    ) -> Result<Self, Refusal> {
        let password = match (fields.get_string("password")?, fields.get_string("password_hash")?) {
            (Some(_), Some(_)) => {
                return Err(Refusal::precondition("both_password_and_password_hash_are_provided"));
            }
            // No login with an empty password succeeds, so it is stored as no password.
            (Some(""), None) | (None, None | Some("")) => Password::None,
            (Some(plain), None) => Password::Plain(plain.into()),
            (None, Some(hash)) => {
                let algorithm = fields.get_string("hashing_algorithm")?;
                let hashing = algorithm.map_or(Ok(default_hashing), parse_hashing_algorithm)?;
                Password::Hashed(read_hash(hash, hashing)?)
            }
        };
        Ok(Self { name: name.into(), password, tags: fields.get_tags()?.unwrap_or_default() })
    }

    /// Converts to the stored form of the user. Blocks while a plaintext password is hashed.
    pub(super) fn to_hashed_user(&self, admin: &Admin) -> Result<User, Refusal> {
        let hashing = admin.node.context.config.hashing();
        let password = match &self.password {
            Password::None => None,
            Password::Plain(plain) => Some(PasswordHash::new(plain, hashing)?),
            Password::Hashed(hash) => Some(hash.clone()),
        };
        Ok(User { tags: self.tags.clone(), ..User::new(&self.name, password) })
    }
}

fn parse_hashing_algorithm(algorithm: &str) -> Result<Hashing, Refusal> {
    let entry = HASHING_ALGORITHMS.iter().find(|(_, name)| *name == algorithm);
    entry.map(|(hashing, _)| *hashing).ok_or_else(|| {
        Refusal::precondition(format!(
            "the hashing_algorithm '{algorithm}' is not supported; replace \"password_hash\" with \
             \"password\""
        ))
    })
}

/// RabbitMQ rejects a whole file if one hash is not base64, so an Argon2 hash is base64-encoded.
fn encode_hash(hash: &PasswordHash) -> String {
    match hash.hashing() {
        Hashing::Argon2 => BASE64_STANDARD.encode(hash.encoded()),
        _ => hash.encoded().into(),
    }
}

fn read_hash(text: &str, hashing: Hashing) -> Result<PasswordHash, Refusal> {
    if hashing != Hashing::Argon2 {
        return PasswordHash::parse(text, hashing);
    }
    let inner =
        BASE64_STANDARD.decode(text).map_err(|_| invalid_field_error("password_hash", "base64"))?;
    PasswordHash::parse(&String::from_utf8_lossy(&inner), hashing)
}

pub(super) fn serialize_user(admin: &Admin, user: &User) -> Value {
    let hashing = user.password.as_ref().map(PasswordHash::hashing);
    let algorithm = HASHING_ALGORITHMS.iter().find(|(known, _)| Some(*known) == hashing);
    json!({
        "name": user.name,
        "password_hash": user.password.as_ref().map(encode_hash).unwrap_or_default(),
        "hashing_algorithm": algorithm.unwrap_or(&HASHING_ALGORITHMS[0]).1,
        "tags": user.tags,
        "limits": serialize_limits(admin, LimitKind::USER_KINDS, &user.name),
    })
}

pub(super) fn read_permissions(fields: Fields<'_>) -> Result<Permissions, Refusal> {
    let (configure, write) = (fields.require_string("configure")?, fields.require_string("write")?);
    Ok(Permissions::new(configure, write, fields.require_string("read")?))
}

pub(super) fn serialize_grant(Grant { user, vhost, permissions }: &Grant) -> Value {
    let Permissions { configure, write, read } = permissions;
    json!({ "user": user, "vhost": vhost, "configure": configure, "write": write, "read": read })
}

pub(super) fn read_topic_grant(
    user: &str,
    vhost: &str,
    fields: Fields<'_>,
) -> Result<TopicGrant, Refusal> {
    let (exchange, write) = (fields.require_string("exchange")?, fields.require_string("write")?);
    Ok(TopicGrant::new(user, vhost, exchange, write, fields.require_string("read")?))
}

pub(super) fn serialize_topic_grant(grant: &TopicGrant) -> Value {
    let TopicGrant { user, vhost, exchange, write, read } = grant;
    json!({ "user": user, "vhost": vhost, "exchange": exchange, "write": write, "read": read })
}

/// Depending on the RabbitMQ version, the settings are at the top level, in `metadata`, or in both.
pub(super) fn read_vhost(name: &str, fields: Fields<'_>) -> Result<VhostDefinition, Refusal> {
    let mut vhost = VhostDefinition::new(name);
    for fields in [fields.get_object("metadata")?, fields] {
        if let Some(description) = fields.get_string("description")? {
            vhost.description = description.into();
        }
        if let Some(tags) = fields.get_tags()? {
            vhost.tags = tags;
        }
        match fields.get_string("default_queue_type")? {
            None | Some("undefined" | "") => {}
            Some(kind) => vhost.default_queue_type = kind.parse()?,
        }
    }
    Ok(vhost)
}

pub(super) fn serialize_vhost(vhost: &VhostDefinition) -> Value {
    let VhostDefinition { name, description, tags, default_queue_type } = vhost;
    let kind = default_queue_type.as_str();
    json!({
        "name": name,
        "description": description,
        "tags": tags,
        "default_queue_type": kind,
        "metadata": { "description": description, "tags": tags, "default_queue_type": kind },
    })
}

/// Adds [`TYPED_ARGUMENTS`] to an exported `item` if JSON loses the type of a value in `table`, as
/// with a decimal or a 32-bit integer. A binding's identity and its matching depend on those types.
pub(super) fn add_typed_arguments(mut item: Value, table: &FieldTable) -> Value {
    let reimported = Fields::from_value(&item).and_then(|fields| fields.get_table("arguments"));
    if !reimported.is_ok_and(|reimported| reimported == *table)
        && let Ok(encoded) = arguments::encode_table(table)
    {
        item[TYPED_ARGUMENTS] = BASE64_STANDARD.encode(encoded).into();
    }
    item
}

/// Reads `arguments`, with the types in [`TYPED_ARGUMENTS`] unless the two differ after an edit.
fn read_arguments(fields: Fields<'_>) -> Result<FieldTable, Refusal> {
    if let Some(text) = fields.get_string(TYPED_ARGUMENTS)? {
        let encoded = BASE64_STANDARD
            .decode(text)
            .map_err(|_| invalid_field_error(TYPED_ARGUMENTS, "base64"))?;
        let table = Table::new(&encoded).to_field_table();
        if fields.get("arguments") == Some(&from_table(&table)) {
            // Decoding accepts values that a declaration cannot hold, such as NaN.
            return arguments::encode_table(&table).map(|_| table);
        }
    }
    fields.get_table("arguments")
}

/// `default_durable` applies if the field `durable` is missing. RabbitMQ's default is false in a
/// request, and true in a definitions file.
pub(super) fn read_exchange(
    name: &str,
    fields: Fields<'_>,
    default_durable: bool,
) -> Result<ExchangeDefinition, Refusal> {
    Ok(ExchangeDefinition {
        name: name.into(),
        kind: fields.get_string("type")?.unwrap_or("direct").parse()?,
        durable: fields.get_bool("durable")?.unwrap_or(default_durable),
        auto_delete: fields.get_bool("auto_delete")?.unwrap_or_default(),
        internal: fields.get_bool("internal")?.unwrap_or_default(),
        arguments: read_arguments(fields)?,
    })
}

pub(super) fn serialize_exchange(vhost: &str, exchange: &ExchangeDefinition) -> Value {
    json!({
        "vhost": vhost,
        "name": exchange.name,
        "type": exchange.kind.as_str(),
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": from_table(&exchange.arguments),
    })
}

pub(super) fn read_queue(
    name: &str,
    fields: Fields<'_>,
    default_durable: bool,
) -> Result<QueueDefinition, Refusal> {
    Ok(QueueDefinition {
        name: name.into(),
        durable: fields.get_bool("durable")?.unwrap_or(default_durable),
        auto_delete: fields.get_bool("auto_delete")?.unwrap_or_default(),
        arguments: read_arguments(fields)?,
    })
}

pub(super) fn set_queue_type(queue: &mut QueueDefinition, kind: &str) {
    queue.arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.as_bytes().into()));
}

pub(super) fn serialize_queue(vhost: &str, queue: &QueueDefinition) -> Value {
    json!({
        "vhost": vhost,
        "name": queue.name,
        "durable": queue.durable,
        "auto_delete": queue.auto_delete,
        "arguments": from_table(&queue.arguments),
    })
}

pub(super) fn read_destination(fields: Fields<'_>) -> Result<Destination, Refusal> {
    let name = fields.require_string("destination")?.into();
    match fields.require_string("destination_type")? {
        "queue" => Ok(Destination::Queue(name)),
        "exchange" => Ok(Destination::Exchange(name)),
        _ => Err(invalid_field_error("destination_type", "\"queue\" or \"exchange\"")),
    }
}

pub(super) fn read_binding(
    source: &str,
    destination: Destination,
    fields: Fields<'_>,
) -> Result<Binding, Refusal> {
    let key = fields.get_string("routing_key")?.unwrap_or_default();
    Ok(Binding { arguments: read_arguments(fields)?, ..Binding::new(source, destination, key) })
}

pub(super) fn serialize_binding(vhost: &str, binding: &Binding) -> Value {
    json!({
        "vhost": vhost,
        "source": binding.source,
        "destination": binding.destination.name(),
        "destination_type": binding.destination.kind(),
        "routing_key": binding.routing_key,
        "arguments": from_table(&binding.arguments),
    })
}
