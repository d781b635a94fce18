//! The `ctl` subcommands that set, clear and list policies and operator policies.

use clap::{Args, Subcommand};
use leveret_broker::PolicyKind;
use serde_json::{Value, json};

use super::{Api, Output, output::as_array_items};
use crate::CliResult;

const COLUMNS: [&str; 6] = ["vhost", "name", "pattern", "apply-to", "definition", "priority"];

#[derive(Args)]
pub(super) struct PolicyArguments {
    name: String,
    /// A regular expression for the names of queues and exchanges.
    pattern: String,
    /// The keys and values as a JSON object, such as '{"max-length": 1000}'.
    definition: String,
    /// Of the matching policies, only the one with the highest priority applies.
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i64,
    /// One of all, exchanges, queues, classic_queues, quorum_queues and streams.
    #[arg(long, value_name = "TYPE", default_value = "all")]
    apply_to: String,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum PolicyCommand {
    /// Adds or replaces a policy in the vhost.
    SetPolicy(PolicyArguments),
    /// Deletes a policy from the vhost.
    ClearPolicy { name: String },
    /// Lists the policies in the vhost.
    ListPolicies,
    /// Adds or replaces an operator policy in the vhost.
    SetOperatorPolicy(PolicyArguments),
    /// Deletes an operator policy from the vhost.
    ClearOperatorPolicy { name: String },
    /// Lists the operator policies in the vhost.
    ListOperatorPolicies,
}

impl PolicyCommand {
    pub(super) async fn run(self, api: &Api, vhost: &str, output: &Output) -> CliResult {
        let (kind, collection) = match self {
            Self::SetPolicy(_) | Self::ClearPolicy { .. } | Self::ListPolicies => {
                (PolicyKind::Regular, "policies")
            }
            _ => (PolicyKind::Operator, "operator-policies"),
        };
        let describe_policy = |name: &str| format!("{kind} '{name}' in vhost '{vhost}'");
        let vhost_description = format!("vhost '{vhost}'");
        match self {
            Self::SetPolicy(arguments) | Self::SetOperatorPolicy(arguments) => {
                let PolicyArguments { name, pattern, definition, priority, apply_to } = arguments;
                let definition: Value = serde_json::from_str(&definition)
                    .map_err(|error| format!("the definition is not valid JSON: {error}"))?;
                let body = json!({
                    "pattern": pattern,
                    "definition": definition,
                    "priority": priority,
                    "apply-to": apply_to,
                });
                api.put(&[collection, vhost, &name], &body).await?;
                output.print_note(&format!("Set {}.", describe_policy(&name)))
            }
            Self::ClearPolicy { name } | Self::ClearOperatorPolicy { name } => {
                api.delete(&[collection, vhost, &name], &describe_policy(&name)).await?;
                output.print_note(&format!("Cleared {}.", describe_policy(&name)))
            }
            Self::ListPolicies | Self::ListOperatorPolicies => {
                let response = api.get(&[collection, vhost], &vhost_description).await?;
                // rabbitmqctl prints the definition as JSON text in every output format.
                let build_row = |policy: &Value| {
                    let get_cell = |column| match column {
                        "definition" => policy[column].to_string().into(),
                        _ => policy[column].clone(),
                    };
                    COLUMNS.map(get_cell).into()
                };
                let title =
                    format!("Listing {} for {vhost_description} ...", collection.replace('-', " "));
                output.print_table(
                    &title,
                    &COLUMNS,
                    as_array_items(&response).iter().map(build_row).collect(),
                )
            }
        }
    }
}
