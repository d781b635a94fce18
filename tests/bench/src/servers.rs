//! Starts the server of each measurement, always in a separate process.

use std::{
    cell::OnceCell,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use clap::ValueEnum;
use leveret_broker::Broker;
use tempfile::TempDir;

use crate::{Options, Result, stub_broker};

const NODE_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../bin/rabbitmq-node");
const NODE_PORT: &str = "5699";

#[derive(Clone, Copy, ValueEnum)]
pub enum ServerRole {
    Peer,
    TlsPeer,
    Broker,
}

impl ServerRole {
    /// Prints the server's URL, and serves from the current directory until standard input closes.
    pub fn serve(self) -> Result {
        std::thread::spawn(|| {
            let _ = io::stdin().read_line(&mut String::new());
            std::process::exit(0);
        });
        match self {
            Self::Peer => stub_broker::serve(false),
            Self::TlsPeer => stub_broker::serve(true),
            Self::Broker => tokio::runtime::Runtime::new()?.block_on(async {
                let broker = Broker::builder().data_dir("data").start().await?;
                println!("{}", broker.url());
                std::future::pending().await
            }),
        }
    }

    pub fn start(self) -> Result<Server> {
        // Use the executable's directory, because the system's temporary directory may be a tmpfs,
        // where fsync costs nothing.
        let program = std::env::current_exe()?;
        let directory = TempDir::new_in(program.parent().unwrap_or(Path::new(".")))?;
        let role = self.to_possible_value().ok_or("the role has no name")?;
        let mut command = Command::new(program);
        command.args(["--serve", role.get_name()]).current_dir(&directory);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().ok_or("the server's standard output is not piped")?;
        let url = BufReader::new(output)
            .lines()
            .next()
            .ok_or("the server exited before printing its URL")??;
        Ok(Server { url, child, directory })
    }
}

pub struct Server {
    pub url: String,
    child: Child,
    directory: TempDir,
}

impl Server {
    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join(stub_broker::CA_FILE)
    }

    /// Returns the server's peak resident memory in MiB. Linux only.
    pub fn read_peak_memory_mib(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        let kib: f64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
        Some(kib / 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // `wait` closes the child's standard input first, which makes it exit.
        let _ = self.child.wait();
    }
}

/// A RabbitMQ node, which is started on first use unless `--rabbitmq` is set.
pub struct RabbitMq<'a> {
    options: &'a Options,
    started_url: OnceCell<Option<String>>,
}

impl<'a> RabbitMq<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, started_url: OnceCell::new() }
    }

    pub fn url(&self) -> Option<&str> {
        let start = || {
            let output = Command::new(NODE_SCRIPT)
                .args(["start", NODE_PORT])
                .stderr(Stdio::inherit())
                .output();
            let url = output.ok().filter(|output| output.status.success());
            if url.is_none() {
                eprintln!(
                    "RabbitMQ is unavailable, so its rows are skipped: set AMQP_URL, or install micromamba"
                );
            }
            url.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
        };
        self.options.rabbitmq.as_deref().or_else(|| self.started_url.get_or_init(start).as_deref())
    }
}

impl Drop for RabbitMq<'_> {
    fn drop(&mut self) {
        if let Some(Some(_)) = self.started_url.get() {
            let _ = Command::new(NODE_SCRIPT).args(["wipe", NODE_PORT]).status();
        }
    }
}
