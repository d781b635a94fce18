//! `leveret-broker ctl`: rabbitmqctl's subcommands, implemented over the management API.
//!
//! Invariant: the subcommands reach the broker only over HTTP, and never open its data directory.

mod action;
mod api;
mod limits;
mod list;
mod output;
mod policy;
mod status;

use std::time::Duration;

use clap::{Args, Subcommand};

use self::{api::Api, output::Output};
use crate::CliResult;

#[derive(Args)]
pub(crate) struct Ctl {
    #[command(subcommand)]
    subcommand: CtlCommand,
    /// The vhost that the subcommand applies to.
    #[arg(short = 'p', long, global = true, default_value = "/")]
    vhost: String,
    /// The timeout of the subcommand, in seconds.
    #[arg(short, long, global = true, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,
    #[command(flatten)]
    api: Api,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
enum CtlCommand {
    #[command(flatten)]
    Action(action::Action),
    #[command(flatten)]
    List(list::List),
    #[command(flatten)]
    Limits(limits::LimitCommand),
    #[command(flatten)]
    Policy(policy::PolicyCommand),
    /// Shows the version, uptime, memory, disk, alarms, totals and listeners.
    Status,
}

impl Ctl {
    pub(crate) async fn run(self) -> CliResult {
        let Self { subcommand, vhost, timeout, api, output } = self;
        // The password is read first, so that typing it does not count towards the timeout.
        let subcommand = match subcommand {
            CtlCommand::Action(action) => CtlCommand::Action(action.read_missing_password()?),
            other => other,
        };
        let operation = async {
            match subcommand {
                CtlCommand::Action(action) => action.run(&api, &vhost, &output).await,
                CtlCommand::List(list) => list.run(&api, &vhost, &output).await,
                CtlCommand::Policy(command) => command.run(&api, &vhost, &output).await,
                CtlCommand::Limits(command) => command.run(&api, &vhost, &output).await,
                CtlCommand::Status => status::show_status(&api, &output).await,
            }
        };
        let result = tokio::time::timeout(Duration::from_secs(timeout.into()), operation).await;
        result
            .map_err(|_| format!("the broker did not respond within {timeout} s (see --timeout)"))?
    }
}
