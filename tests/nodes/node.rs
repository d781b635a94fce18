//! Starts, stops and kills RabbitMQ nodes through the `rabbitmq-node` script.

use std::process::Command;

const SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/bin/rabbitmq-node");

/// The port, plugins and extra configuration that are passed to the script.
#[derive(Clone)]
struct NodeConfig {
    port: u16,
    plugins: String,
    extra_config: String,
}

/// A new RabbitMQ node on a port that only one test uses. Dropping it deletes the node's data.
pub struct Node(NodeConfig);

impl NodeConfig {
    fn run_script(&self, action: &str, arguments: &[String]) -> std::process::Output {
        let mut command = Command::new(SCRIPT_PATH);
        command.args([action, &self.port.to_string()]).args(arguments);
        command
            .env("RABBITMQ_PLUGINS", &self.plugins)
            .env("RABBITMQ_EXTRA_CONF", &self.extra_config)
            .output()
            .unwrap()
    }
}

impl Node {
    pub async fn start(port: u16) -> Self {
        Self::start_with_config(port, "", "").await
    }

    pub async fn start_with_config(port: u16, plugins: &str, extra_config: &str) -> Self {
        let node =
            Self(NodeConfig { port, plugins: plugins.into(), extra_config: extra_config.into() });
        node.run_action("wipe").await;
        node.run_action("start").await;
        node
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}", self.0.port)
    }

    /// Runs the script's `action`: `start`, `stop`, `kill` or `wipe`.
    pub async fn run_action(&self, action: &'static str) {
        self.run_checked_script(action, &[]).await;
    }

    pub async fn run_rabbitmqctl(&self, arguments: &[&str]) -> String {
        self.run_checked_script("ctl", arguments).await
    }

    async fn run_checked_script(&self, action: &'static str, arguments: &[&str]) -> String {
        let (config, arguments) = (
            self.0.clone(),
            arguments.iter().map(|argument| argument.to_string()).collect::<Vec<_>>(),
        );
        let output = tokio::task::spawn_blocking(move || config.run_script(action, &arguments))
            .await
            .unwrap();
        assert!(output.status.success(), "rabbitmq-node {action} failed: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.0.run_script("wipe", &[]);
    }
}
