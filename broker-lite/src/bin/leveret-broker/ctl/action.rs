//! The `ctl` subcommands that modify the broker, and those that export and import definitions.

use std::{
    fs::OpenOptions,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use clap::Subcommand;
use hyper::Method;
use serde_json::{Value, json};

use super::{Api, Output, output::as_array_items};
use crate::{CliResult, read_definitions};

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Action {
    /// Adds a user without tags or permissions. An omitted password is read from standard input.
    AddUser { username: String, new_password: Option<String> },
    /// Deletes a user and closes their connections.
    DeleteUser { username: String },
    /// Changes a password. An omitted password is read from standard input.
    ChangePassword { username: String, new_password: Option<String> },
    /// Replaces a user's tags, such as administrator, monitoring and management.
    SetUserTags { username: String, tags: Vec<String> },
    /// Sets a user's three regular expressions in the vhost.
    SetPermissions { username: String, configure: String, write: String, read: String },
    /// Revokes a user's permissions in the vhost.
    ClearPermissions { username: String },
    /// Restricts the routing keys that a user may publish and bind with on a topic exchange.
    SetTopicPermissions { username: String, exchange: String, write: String, read: String },
    /// Removes a user's topic permissions in the vhost, for one exchange or for all.
    ClearTopicPermissions { username: String, exchange: Option<String> },
    /// Adds a vhost, unless it exists.
    AddVhost {
        name: String,
        /// A human-readable description.
        #[arg(long)]
        description: Option<String>,
        /// Comma-separated tags.
        #[arg(long)]
        tags: Option<String>,
        /// The type of queues declared without one: classic, quorum or stream.
        #[arg(long = "default-queue-type", value_name = "TYPE")]
        default_queue_type: Option<String>,
    },
    /// Deletes a vhost with all of its resources.
    DeleteVhost { name: String },
    /// Discards a queue's ready messages.
    PurgeQueue { queue: String },
    /// Deletes a queue with its messages.
    DeleteQueue { queue: String },
    /// Writes the definitions to a file, or to standard output for "-".
    ExportDefinitions { file: PathBuf },
    /// Imports a definitions file, and reports the items that were skipped.
    ImportDefinitions { file: PathBuf },
}

impl Action {
    /// Reads the new password from standard input if the subcommand requires one and it was
    /// omitted.
    pub(super) fn read_missing_password(mut self) -> CliResult<Self> {
        if let Self::AddUser { new_password, .. } | Self::ChangePassword { new_password, .. } =
            &mut self
        {
            if new_password.is_none() {
                *new_password = match io::stdin().is_terminal() {
                    true => Some(rpassword::prompt_password("Password: ")?),
                    false => io::stdin().lines().next().transpose()?,
                };
            }
            if new_password.as_ref().is_none_or(String::is_empty) {
                return Err("the password is empty".into());
            }
        }
        Ok(self)
    }

    pub(super) async fn run(self, api: &Api, vhost: &str, output: &Output) -> CliResult {
        let describe_user = |name: &str| format!("user '{name}'");
        let describe_queue = |name: &str| format!("queue '{name}' in vhost '{vhost}'");
        let confirmation = match self {
            Self::AddUser { username: name, new_password } => {
                let body = json!({ "password": new_password, "tags": [] });
                if !api.create_item(&["users", &name], &body).await? {
                    return Err(format!("{} already exists", describe_user(&name)).into());
                }
                format!(
                    "Added {}. Grant access to a vhost with set_permissions.",
                    describe_user(&name)
                )
            }
            Self::DeleteUser { username: name } => {
                api.delete(&["users", &name], &describe_user(&name)).await?;
                format!("Deleted {}.", describe_user(&name))
            }
            Self::ChangePassword { username: name, new_password } => {
                let build_body =
                    |current: Value| json!({ "password": new_password, "tags": current["tags"] });
                api.update_item(&["users", &name], &describe_user(&name), build_body).await?;
                format!("Changed the password of {}.", describe_user(&name))
            }
            Self::SetUserTags { username: name, tags } => {
                let build_body = |mut current: Value| {
                    current["tags"] = tags.join(",").into();
                    current
                };
                api.update_item(&["users", &name], &describe_user(&name), build_body).await?;
                format!("Set the tags of {} to [{}].", describe_user(&name), tags.join(", "))
            }
            Self::SetPermissions { username: name, configure, write, read } => {
                let patterns = json!({ "configure": configure, "write": write, "read": read });
                api.put(&["permissions", vhost, &name], &patterns).await?;
                format!("Set the permissions of {} in vhost '{vhost}'.", describe_user(&name))
            }
            Self::ClearPermissions { username: name } => {
                let item_description =
                    format!("permission for {} in vhost '{vhost}'", describe_user(&name));
                api.delete(&["permissions", vhost, &name], &item_description).await?;
                format!("Cleared the permissions of {} in vhost '{vhost}'.", describe_user(&name))
            }
            Self::SetTopicPermissions { username: name, exchange, write, read } => {
                let grant = json!({ "exchange": exchange, "write": write, "read": read });
                api.put(&["topic-permissions", vhost, &name], &grant).await?;
                format!("Set the topic permissions of user '{name}' for exchange '{exchange}'.")
            }
            Self::ClearTopicPermissions { username: name, exchange } => {
                let mut path = vec!["topic-permissions", vhost, &name];
                path.extend(exchange.as_deref());
                let scope = format!("user '{name}' in vhost '{vhost}'");
                api.delete(&path, &format!("topic permission for {scope}")).await?;
                format!("Cleared topic permissions of {scope}.")
            }
            Self::AddVhost { name, description, tags, default_queue_type: kind } => {
                let settings =
                    json!({ "description": description, "tags": tags, "default_queue_type": kind });
                match api.create_item(&["vhosts", &name], &settings).await? {
                    true => format!("Added vhost '{name}'."),
                    false => format!("Vhost '{name}' already exists."),
                }
            }
            Self::DeleteVhost { name } => {
                api.delete(&["vhosts", &name], &format!("vhost '{name}'")).await?;
                format!("Deleted vhost '{name}'.")
            }
            Self::PurgeQueue { queue } => {
                api.delete(&["queues", vhost, &queue, "contents"], &describe_queue(&queue)).await?;
                format!("Purged {}.", describe_queue(&queue))
            }
            Self::DeleteQueue { queue } => {
                api.delete(&["queues", vhost, &queue], &describe_queue(&queue)).await?;
                format!("Deleted {}.", describe_queue(&queue))
            }
            Self::ExportDefinitions { file } => {
                return export_definitions(api, &file, output).await;
            }
            Self::ImportDefinitions { file } => {
                let body = read_definitions(&file)?.0.into();
                let response = api
                    .request_json(Method::POST, &["definitions"], body, "such API endpoint")
                    .await?;
                for line in as_array_items(&response["skipped"]).iter().filter_map(Value::as_str) {
                    output.print_warning(&format!("not imported: {line}"));
                }
                format!("Imported {}.", file.display())
            }
        };
        output.print_note(&confirmation)
    }
}

async fn export_definitions(api: &Api, path: &Path, output: &Output) -> CliResult {
    let definitions = api.get(&["definitions"], "such API endpoint").await?;
    let explanation = definitions["explanation"].as_str().unwrap_or_default();
    if let Some(start) = explanation.find("RabbitMQ cannot") {
        output.print_warning(&explanation[start..]);
    }
    if path == "-" {
        return output.print_json(&definitions);
    }
    let mut options = OpenOptions::new();
    // The file contains password hashes, so only its owner may read it.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    (options.write(true).create(true).truncate(true).open(path))
        .and_then(|mut file| file.write_all(format!("{definitions:#}\n").as_bytes()))
        .map_err(|error| format!("{}: {error}", path.display()))?;
    output.print_note(&format!("Exported the definitions to {}.", path.display()))
}
