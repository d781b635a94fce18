//! The `leveret-broker` executable: parses the command line, runs the subcommand and reports
//! errors.

mod address;
mod ctl;
mod serve;

use std::{fs::File, io::Read, path::Path, process::ExitCode};

use clap::{
    Parser,
    error::{ContextKind, ErrorKind},
};
use leveret_broker::Definitions;

type CliResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The exit code for an invalid command line. Other failures exit with 1.
const USAGE_EXIT_CODE: u8 = 2;

/// An AMQP 0-9-1 broker that behaves like RabbitMQ.
#[derive(Parser)]
#[command(name = "leveret-broker", version)]
enum Command {
    /// Runs the broker until it receives SIGTERM or Ctrl-C.
    Serve(Box<serve::Serve>),
    /// Manages a running broker with rabbitmqctl's subcommands.
    Ctl(Box<ctl::Ctl>),
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = match Command::try_parse() {
        Ok(Command::Serve(options)) => options.run().await,
        Ok(Command::Ctl(options)) => options.run().await,
        Err(error) => return report_failure(&format_usage_error(&error), USAGE_EXIT_CODE),
    };
    result.map_or_else(|error| report_failure(&error.to_string(), 1), |()| ExitCode::SUCCESS)
}

fn report_failure(cause: &str, code: u8) -> ExitCode {
    let fragments: Vec<_> = cause.split(char::is_control).map(str::trim).collect();
    eprintln!("leveret-broker: {}", fragments.join(" ").trim_end());
    code.into()
}

/// Returns clap's error message without the usage text. If help was requested, prints the help and
/// exits.
fn format_usage_error(error: &clap::Error) -> String {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let get_context = |kind| error.get(kind).map(ToString::to_string);
    let unexpected_argument = match error.kind() {
        ErrorKind::UnknownArgument => get_context(ContextKind::InvalidArg),
        ErrorKind::InvalidSubcommand => get_context(ContextKind::InvalidSubcommand),
        _ => None,
    };
    if unexpected_argument.is_some_and(|argument| may_be_password(&argument)) {
        return "unexpected argument; quote a password, and put -- before one that starts with -"
            .into();
    }
    let mut text = error.to_string();
    if let Some(url) = get_context(ContextKind::InvalidValue).filter(|value| value.contains('@')) {
        text = text.replace(&url, "...");
    }
    let mut paragraphs = text.trim_start_matches("error: ").split("\n\n").map(str::trim);
    let cause = paragraphs.next().unwrap_or_default();
    match paragraphs.find(|paragraph| paragraph.starts_with("tip: ")) {
        Some(tip) => format!("{cause} ({tip})"),
        None => cause.into(),
    }
}

/// Returns whether `unexpected_argument` may be a password or part of one.
fn may_be_password(unexpected_argument: &str) -> bool {
    std::env::args_os().any(|argument| match argument.to_string_lossy().split('=').next() {
        Some("add_user" | "change_password") => true,
        Some("--password") => !unexpected_argument.starts_with("--"),
        _ => false,
    })
}

/// Reads and parses the definitions file at `path`. Reads at most one byte more than
/// `Definitions::MAX_SIZE`, which suffices to detect an oversized file.
fn read_definitions(path: &Path) -> CliResult<(Vec<u8>, Definitions)> {
    let (mut bytes, limit) = (Vec::new(), Definitions::MAX_SIZE as u64 + 1);
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(|error| format!("{}: {error}", path.display()))?;
    let definitions = Definitions::parse(&bytes)
        .map_err(|refusal| format!("{}: {}", path.display(), refusal.reason()))?;
    Ok((bytes, definitions))
}
