//! Helpers shared by the tutorials: broker selection and command-line parsing.

use std::{env, process::ExitCode};

use leveret::{BoxError, Connection, shutdown_signal};
use leveret_broker::Broker;

/// The result type of the tutorials, which exit on any error.
pub type Result<T = ()> = std::result::Result<T, BoxError>;

/// The mode selected on the command line, with the arguments that follow its name.
#[derive(Debug)]
pub enum Mode {
    /// No argument: send and receive, on an embedded broker unless `AMQP_URL` is set.
    Both,
    /// `send`: publish to the broker at `AMQP_URL`, or on localhost.
    Send(Vec<String>),
    /// `receive`: consume until Ctrl-C.
    Receive(Vec<String>),
}

/// Connects, calls `example`, and closes the connection, which flushes pending publishes and acks.
pub fn run(example: impl AsyncFnOnce(Connection, Mode) -> Result) -> ExitCode {
    match connect_and_run(example) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Joins `arguments` with spaces, or returns `default` if there are none.
pub fn join_arguments_or(arguments: &[String], default: &str) -> String {
    if arguments.is_empty() { default.to_owned() } else { arguments.join(" ") }
}

/// Returns `AMQP_URL` if it is set. Otherwise it starts a broker if `may_embed`, or uses localhost.
pub async fn find_broker(may_embed: bool) -> Result<(String, Option<Broker>)> {
    Ok(match env::var("AMQP_URL").ok().filter(|url| !url.trim().is_empty()) {
        Some(url) => (url, None),
        None if may_embed => Broker::start().await.map(|broker| (broker.url(), Some(broker)))?,
        None => ("amqp://localhost".into(), None),
    })
}

#[tokio::main]
async fn connect_and_run(example: impl AsyncFnOnce(Connection, Mode) -> Result) -> Result {
    let mut arguments =
        env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let mode = match arguments.next().as_deref() {
        None => Mode::Both,
        Some("send") => Mode::Send(arguments.collect()),
        Some("receive") => Mode::Receive(arguments.collect()),
        Some(other) => return Err(format!("`{other}` is not `send` or `receive`").into()),
    };
    let (url, _embedded) = find_broker(matches!(mode, Mode::Both)).await?;
    let connection = Connection::connect(url).await?;
    let runs_until_signal = matches!(mode, Mode::Receive(_));
    tokio::select! {
        result = example(connection.clone(), mode) => result?,
        () = shutdown_signal(), if runs_until_signal => {}
    }
    Ok(connection.close().await?)
}
