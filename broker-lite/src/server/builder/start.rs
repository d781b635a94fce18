//! Starts a broker: validates the options, binds the listeners, opens the node and spawns its
//! tasks.

use std::{
    future::ready,
    pin::Pin,
    sync::{Arc, mpsc},
    thread,
};

use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
    task::JoinSet,
};

use super::{Builder, Credentials};
use crate::{
    admin::{Admin, check_name},
    amqp::{accept::accept_connections, connection::MIN_FRAME_SIZE},
    engine::{node::Node, sync_waiters, timers},
    model::{
        config::Config,
        definition::VhostDefinition,
        error::{Error, Refusal},
        password::{Hashing, PasswordHash},
        user::{Permissions, User},
    },
    net::{listener, stream::AcceptedStream},
    server::broker::Broker,
    storage::allow_blocking_reads,
};

/// RabbitMQ's upper bound for `max_message_size`.
const MAX_MESSAGE_SIZE: usize = 512 << 20;

impl Builder {
    /// Starts the broker on the current tokio runtime.
    pub async fn start(self) -> Result<Broker, Error> {
        self.start_boxed().await
    }

    /// Boxes the future, because an async function, with every task that it spawns, is otherwise
    /// compiled again in each crate that awaits it.
    #[inline(never)]
    fn start_boxed(self) -> Pin<Box<dyn Future<Output = Result<Broker, Error>> + Send>> {
        Box::pin(self.open_and_listen())
    }

    async fn open_and_listen(self) -> Result<Broker, Error> {
        self.validate_options()?;
        let runtime = Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let plain_listener = self.amqp.map(listener::bind_listener).transpose()?;
        #[cfg(feature = "tls")]
        let tls_listener = match &self.amqps {
            Some((addr, tls)) => Some((tls.build_acceptor()?, listener::bind_listener(*addr)?)),
            None => None,
        };
        #[cfg(feature = "http")]
        let mut management = self.management.bind_listeners()?;

        let Self { config, vhosts, users, .. } = self;
        let has_data_dir = config.data_dir.is_some();
        let open = move || {
            Node::open(config, runtime, |node, is_new_broker| {
                add_initial_definitions(node, is_new_broker, &vhosts, &users)
            })
        };
        let mut broker = if has_data_dir {
            let open_task = tokio::task::spawn_blocking(move || open().map(Broker::new));
            open_task.await.map_err(|error| Error::Thread(error.into()))??
        } else {
            Broker::new(open()?)
        };
        #[cfg(feature = "http")]
        management.import_definitions(&broker.admin()).await?;
        broker.admin().flush().await?;
        // The imported definitions may have recreated a deleted `/` vhost.
        broker.default_vhost = broker.admin().get_default_vhost();

        let node = broker.node.clone();
        let tasks: &mut JoinSet<()> = &mut broker.tasks;
        tasks.spawn(allow_blocking_reads(timers::run_timers(node.context.clone())));
        tasks.spawn(allow_blocking_reads(sync_waiters::resume_synced_queues(node.context.clone())));
        if let Some((listener, addr)) = plain_listener {
            let wrap_plain_stream =
                |stream| ready(Ok::<AcceptedStream, _>((Box::new(stream), None)));
            tasks.spawn(accept_connections(node.clone(), listener, false, wrap_plain_stream));
            broker.amqp_addr = Some(addr);
        }
        #[cfg(feature = "tls")]
        if let Some((acceptor, (listener, addr))) = tls_listener {
            let accept_tls =
                move |stream| crate::net::tls::accept_tls_stream(acceptor.clone(), stream);
            tasks.spawn(accept_connections(node, listener, true, accept_tls));
            broker.amqps_addr = Some(addr);
        }
        #[cfg(feature = "http")]
        management.start_server(&mut broker);
        Ok(broker)
    }

    /// Starts the broker on a dedicated thread, for blocking code or another async runtime.
    pub fn start_blocking(self) -> Result<Broker, Error> {
        let (result_sender, result_receiver) = mpsc::channel();
        let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => drop(result_sender.send(Err(Error::Thread(error)))),
            Ok(runtime) => runtime.block_on(async {
                let (shutdown_sender, shutdown_receiver) = oneshot::channel::<()>();
                drop(
                    result_sender.send(self.start().await.map(|broker| (broker, shutdown_sender))),
                );
                let _ = shutdown_receiver.await;
            }),
        };
        let thread = thread::Builder::new().name("leveret-broker".into()).spawn(run);
        let thread = thread.map_err(Error::Thread)?;
        let (mut broker, shutdown_sender) = result_receiver
            .recv()
            .map_err(|error| Error::Thread(std::io::Error::other(error)))??;
        broker.thread = Some((shutdown_sender, thread));
        Ok(broker)
    }

    /// Runs before any other startup step, so that an invalid option creates no data directory.
    fn validate_options(&self) -> Result<(), Refusal> {
        self.vhosts.iter().try_for_each(|name| check_name("vhost name", name))?;
        self.users.iter().try_for_each(|Credentials(name, _)| check_name("user name", name))?;
        let Config { max_message_size, frame_max, channel_max, .. } = self.config;
        let has_empty_password =
            self.users.iter().any(|Credentials(_, password)| password.is_empty());
        Err(Refusal::precondition(match () {
            () if max_message_size > MAX_MESSAGE_SIZE => "max_message_size is above 512 MiB",
            () if frame_max < MIN_FRAME_SIZE => "frame_max is below 8192",
            () if frame_max as usize > MAX_MESSAGE_SIZE => "frame_max is above 512 MiB",
            () if channel_max == 0 => "channel_max is 0",
            () if self.config.handshake_timeout.is_zero() => "handshake_timeout is 0",
            () if self.config.ack_timeout == 0 => "ack_timeout is below a millisecond",
            () if has_empty_password => "a user's password is empty",
            () => return Ok(()),
        }))
    }
}

/// Adds the builder's `vhosts` and `users`, and also `/` and `guest` if `is_new_broker` is true.
fn add_initial_definitions(
    node: &Arc<Node>,
    is_new_broker: bool,
    vhosts: &[String],
    users: &[Credentials],
) -> Result<(), Refusal> {
    let admin = Admin { node: node.clone() };
    let vhosts = || vhosts.iter().map(String::as_str).chain(["/"]);
    let mut added_vhosts = Vec::new();
    for name in
        vhosts().filter(|name| (is_new_broker || *name != "/") && node.find_vhost(name).is_none())
    {
        admin.put_vhost(VhostDefinition::new(name))?;
        added_vhosts.push(name);
    }
    let guest = Credentials("guest".into(), "guest".into());
    for credentials @ Credentials(name, password) in users.iter().chain([&guest]) {
        let is_guest = std::ptr::eq(credentials, &guest);
        let is_new_user = node.users.get_user(name).is_none() && (is_new_broker || !is_guest);
        if is_new_user {
            // The password of `guest` is public, so an expensive hash would not protect it.
            let hashing = if is_guest { Hashing::Sha256 } else { node.context.config.hashing() };
            let user = User::new(name, Some(PasswordHash::new(password, hashing)?));
            admin.put_user(User { tags: vec!["administrator".into()], ..user })?;
        }
        for vhost in vhosts().filter(|vhost| is_new_user || added_vhosts.contains(vhost)) {
            if node.find_vhost(vhost).is_some() && node.users.get_user(name).is_some() {
                admin.set_permissions(name, vhost, Permissions::all())?;
            }
        }
    }
    Ok(())
}
