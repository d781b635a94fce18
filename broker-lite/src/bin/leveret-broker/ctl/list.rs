//! The `list_*` subcommands and their columns.

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{Api, Output, output::as_array_items};
use crate::CliResult;

#[derive(Args)]
pub(super) struct Columns {
    /// The columns to show, with the same names as in rabbitmqctl.
    #[arg(value_name = "COLUMN", value_delimiter = ',')]
    names: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum List {
    /// Lists users and their tags.
    #[command(name = "list_users")]
    Users,
    /// Lists the permissions in the vhost.
    #[command(name = "list_permissions")]
    Permissions,
    /// Lists a user's permissions in every vhost.
    #[command(name = "list_user_permissions")]
    UserPermissions { username: String },
    /// Lists the topic permissions in the vhost.
    #[command(name = "list_topic_permissions")]
    TopicPermissions,
    /// Lists a user's topic permissions in every vhost.
    #[command(name = "list_user_topic_permissions")]
    UserTopicPermissions { username: String },
    /// Lists vhosts.
    #[command(name = "list_vhosts")]
    Vhosts(Columns),
    /// Lists the queues in the vhost.
    #[command(name = "list_queues")]
    Queues(Columns),
    /// Lists the exchanges in the vhost.
    #[command(name = "list_exchanges")]
    Exchanges(Columns),
    /// Lists the bindings in the vhost.
    #[command(name = "list_bindings")]
    Bindings(Columns),
    /// Lists connections.
    #[command(name = "list_connections")]
    Connections(Columns),
    /// Lists channels.
    #[command(name = "list_channels")]
    Channels(Columns),
    /// Lists the consumers in the vhost.
    #[command(name = "list_consumers")]
    Consumers(Columns),
}

/// The space-separated column names of a listing: the default columns, and the optional columns.
type ColumnSet = (&'static str, &'static str);

const USERS: ColumnSet = ("user tags", "");
const PERMISSIONS: ColumnSet = ("user configure write read", "");
const USER_PERMISSIONS: ColumnSet = ("vhost configure write read", "");
const TOPIC_PERMISSIONS: ColumnSet = ("user exchange write read", "");
const USER_TOPIC_PERMISSIONS: ColumnSet = ("vhost exchange write read", "");
const VHOSTS: ColumnSet = ("name", "description tags default_queue_type tracing");
const QUEUES: ColumnSet = (
    "name messages",
    "messages_ready messages_unacknowledged message_bytes_ready consumers memory type state \
     durable auto_delete exclusive arguments policy operator_policy effective_policy_definition",
);
const EXCHANGES: ColumnSet = ("name type", "durable auto_delete internal arguments policy");
const BINDINGS: ColumnSet =
    ("source_name source_kind destination_name destination_kind routing_key arguments", "");
const CONNECTIONS: ColumnSet = (
    "user peer_host peer_port state",
    "name host port ssl channels protocol auth_mechanism vhost timeout frame_max channel_max \
     client_properties connected_at recv_oct send_oct",
);
const CHANNELS: ColumnSet = (
    "name user consumer_count messages_unacknowledged",
    "number vhost confirm transactional messages_unconfirmed prefetch_count global_prefetch_count",
);
const CONSUMERS: ColumnSet = (
    "queue_name channel_pid consumer_tag ack_required prefetch_count active arguments",
    "activity_status",
);

/// Returns the value of `column` in `item`, mapping rabbitmqctl's column names to the HTTP API's
/// keys.
fn get_column_value(item: &Value, column: &str) -> Value {
    let pointer = match column {
        _ if item.get(column).is_some() => return item[column].clone(),
        "source_kind" => return json!("exchange"),
        "user" => "/name",
        "source_name" => "/source",
        "destination_name" => "/destination",
        "destination_kind" => "/destination_type",
        "queue_name" => "/queue/name",
        "channel_pid" => "/channel_details/name",
        _ => return Value::Null,
    };
    item.pointer(pointer).cloned().unwrap_or_default()
}

fn select_columns(
    requested_columns: &[String],
    (default_columns, optional_columns): ColumnSet,
) -> CliResult<Vec<&str>> {
    let available_columns: Vec<_> =
        default_columns.split(' ').chain(optional_columns.split_whitespace()).collect();
    match requested_columns.iter().find(|name| !available_columns.contains(&name.as_str())) {
        Some(name) => Err(format!(
            "there is no column '{name}'; choose from {}",
            available_columns.join(", ")
        )
        .into()),
        None if requested_columns.is_empty() => Ok(default_columns.split(' ').collect()),
        None => Ok(requested_columns.iter().map(String::as_str).collect()),
    }
}

impl List {
    pub(super) async fn run(self, api: &Api, vhost: &str, output: &Output) -> CliResult {
        let mut scope = format!("vhost '{vhost}'");
        let (path, available_columns, requested_columns): (&[&str], _, &[String]) = match &self {
            Self::Users => (&["users"], USERS, &[]),
            Self::Permissions => (&["vhosts", vhost, "permissions"], PERMISSIONS, &[]),
            Self::UserPermissions { username } => {
                scope = format!("user '{username}'");
                (&["users", username, "permissions"], USER_PERMISSIONS, &[])
            }
            Self::TopicPermissions => {
                (&["vhosts", vhost, "topic-permissions"], TOPIC_PERMISSIONS, &[])
            }
            Self::UserTopicPermissions { username } => {
                scope = format!("user '{username}'");
                (&["users", username, "topic-permissions"], USER_TOPIC_PERMISSIONS, &[])
            }
            Self::Vhosts(columns) => (&["vhosts"], VHOSTS, &columns.names),
            Self::Queues(columns) => (&["queues", vhost], QUEUES, &columns.names),
            Self::Exchanges(columns) => (&["exchanges", vhost], EXCHANGES, &columns.names),
            Self::Bindings(columns) => (&["bindings", vhost], BINDINGS, &columns.names),
            Self::Connections(columns) => (&["connections"], CONNECTIONS, &columns.names),
            Self::Channels(columns) => (&["channels"], CHANNELS, &columns.names),
            Self::Consumers(columns) => (&["consumers", vhost], CONSUMERS, &columns.names),
        };
        let columns = select_columns(requested_columns, available_columns)?;
        let response = api.get(path, &scope).await?;
        let rows = as_array_items(&response)
            .iter()
            .map(|item| columns.iter().map(|name| get_column_value(item, name)).collect());
        let title = match path {
            [item_kind] => format!("Listing {item_kind} ..."),
            [_, _, item_kind] | [item_kind, ..] => format!("Listing {item_kind} for {scope} ..."),
            [] => String::new(),
        };
        output.print_table(&title, &columns, rows.collect())
    }
}
