//! The `ctl` subcommands that set, clear and list the limits of vhosts and users.

use std::collections::BTreeMap;

use clap::Subcommand;
use serde_json::json;

use super::{Api, Output, output::as_array_items};
use crate::CliResult;

const VHOST_LIMIT_NAMES: [&str; 2] = ["max-connections", "max-queues"];
const USER_LIMIT_NAMES: [&str; 2] = ["max-connections", "max-channels"];

#[derive(Subcommand)]
pub(super) enum LimitCommand {
    /// Replaces the vhost's limits, as in '{"max-connections": 10, "max-queues": 100}'.
    #[command(name = "set_vhost_limits")]
    SetVhost { definition: String },
    /// Removes the vhost's limits.
    #[command(name = "clear_vhost_limits")]
    ClearVhost,
    /// Lists the vhost's limits.
    #[command(name = "list_vhost_limits")]
    ListVhost {
        /// List the limits of every vhost.
        #[arg(long)]
        global: bool,
    },
    /// Sets limits of a user, as in '{"max-connections": 10, "max-channels": 100}'.
    #[command(name = "set_user_limits")]
    SetUser { username: String, definition: String },
    /// Removes a user's limit: max-connections, max-channels or all.
    #[command(name = "clear_user_limits")]
    ClearUser { username: String, limit_type: String },
    /// Lists the limits of one user, or of all users.
    #[command(name = "list_user_limits")]
    ListUser {
        username: Option<String>,
        /// List the limits of every user, which is the default.
        #[arg(long, conflicts_with = "username")]
        global: bool,
    },
}

/// Parses `definition`, whose keys must be among `names`.
fn parse_limits(definition: &str, names: [&str; 2]) -> CliResult<BTreeMap<String, i64>> {
    let limits: BTreeMap<String, i64> = serde_json::from_str(definition)
        .map_err(|error| format!("the definition must be a JSON object of integers: {error}"))?;
    match limits.keys().find(|name| !names.contains(&name.as_str())) {
        Some(name) => {
            Err(format!("unknown limit '{name}'; expected {}", names.join(" or ")).into())
        }
        None => Ok(limits),
    }
}

/// Sets each of `limits` for the vhost or user `owner`. A negative value removes a limit.
async fn put_limits(
    api: &Api,
    collection: &str,
    owner: &str,
    limits: impl IntoIterator<Item = (impl AsRef<str>, i64)>,
) -> CliResult {
    for (name, value) in limits {
        api.put(&[collection, owner, name.as_ref()], &json!({ "value": value })).await?;
    }
    Ok(())
}

/// Prints the limits of `owner`, or of all owners. `owner_key` is `vhost` or `user`.
async fn print_limits(
    api: &Api,
    output: &Output,
    owner_key: &str,
    owner: Option<&str>,
) -> CliResult {
    let collection = format!("{owner_key}-limits");
    let path: Vec<_> = [collection.as_str()].into_iter().chain(owner).collect();
    let response = api.get(&path, &format!("{owner_key} '{}'", owner.unwrap_or_default())).await?;
    let rows = as_array_items(&response).iter().map(|item| {
        let limits =
            if output.is_json() { item["value"].clone() } else { item["value"].to_string().into() };
        vec![item[owner_key].clone(), limits]
    });
    output.print_table("Listing limits ...", &[owner_key, "limits"], rows.collect())
}

impl LimitCommand {
    pub(super) async fn run(self, api: &Api, vhost: &str, output: &Output) -> CliResult {
        match self {
            Self::SetVhost { definition } => {
                let limits = parse_limits(&definition, VHOST_LIMIT_NAMES)?;
                let limits =
                    VHOST_LIMIT_NAMES.map(|name| (name, limits.get(name).copied().unwrap_or(-1)));
                put_limits(api, "vhost-limits", vhost, limits).await?;
            }
            Self::ClearVhost => {
                put_limits(api, "vhost-limits", vhost, VHOST_LIMIT_NAMES.map(|name| (name, -1)))
                    .await?;
            }
            Self::SetUser { username, definition } => {
                put_limits(
                    api,
                    "user-limits",
                    &username,
                    parse_limits(&definition, USER_LIMIT_NAMES)?,
                )
                .await?;
            }
            Self::ClearUser { username, limit_type } if limit_type == "all" => {
                put_limits(api, "user-limits", &username, USER_LIMIT_NAMES.map(|name| (name, -1)))
                    .await?;
            }
            Self::ClearUser { username, limit_type } => {
                put_limits(api, "user-limits", &username, [(limit_type, -1)]).await?;
            }
            Self::ListVhost { global } => {
                return print_limits(api, output, "vhost", (!global).then_some(vhost)).await;
            }
            Self::ListUser { username, .. } => {
                return print_limits(api, output, "user", username.as_deref()).await;
            }
        }
        output.print_note("Updated the limits.")
    }
}
