//! Sends the declarations of a topology to the broker.

use std::{mem, sync::Arc, time::Duration};

use crate::{
    error::Result,
    io::SharedConnection,
    model::{
        Binding, Declare, DeclareResult, Declared, Destination, QueueSpec, Sources, Topology,
        create_delay_queue_spec, create_due_exchange_spec,
    },
    proto::{CONTROL_CHANNEL, ChannelKey, MethodRequest, MethodResponse},
};

/// Declares `declaration` with `prefix` prepended to its names, and returns its typed result.
pub(crate) async fn declare_topology<D: Declare>(
    shared: &Arc<SharedConnection>,
    channel: ChannelKey,
    prefix: &str,
    declaration: D,
) -> Result<D::Output> {
    let topology = Topology::of(declaration).prefixed(prefix);
    let response = declare_all(shared, channel, topology).await?;
    Ok(D::Output::from_declare_result(create_declare_result(shared, response)))
}

/// Declares the exchanges of `topology`, then its queues, and then its bindings. Returns the
/// broker's response for the main queue.
pub(crate) async fn declare_all(
    shared: &SharedConnection,
    channel: ChannelKey,
    topology: Topology,
) -> Result<MethodResponse> {
    topology.validate()?;
    if channel != CONTROL_CHANNEL {
        shared.call(channel, MethodRequest::Barrier).await?;
    }
    let send_request = async |request: MethodRequest, operation: String| {
        shared
            .call(channel, request)
            .await
            .map_err(|error| error.context(format_args!("cannot {operation}")))
    };
    let mut bindings: Vec<(Destination, Sources)> = Vec::new();
    for mut spec in topology.exchanges.into_values() {
        bindings.push((Destination::Exchange(spec.name.clone()), mem::take(&mut spec.sources)));
        let operation = format!("declare exchange '{}'", spec.name);
        send_request(MethodRequest::DeclareExchange(spec), operation).await?;
    }
    let mut main_queue_response = MethodResponse::Done;
    for mut spec in topology.queues.into_values().chain(topology.server_named) {
        let is_main_queue = topology.main_queue.as_ref() == Some(&spec.name)
            && matches!(main_queue_response, MethodResponse::Done);
        let (substitute, sources) = (spec.create_substitute_spec(), mem::take(&mut spec.sources));
        let context = format!("cannot declare queue '{}'", spec.name);
        // The broker closes the channel for each safeguard that it refuses, so queues are declared
        // on the control channel.
        let response = match (
            shared.call(CONTROL_CHANNEL, MethodRequest::declare_queue(spec, None)).await,
            substitute,
        ) {
            (Err(error), Some(substitute)) if error.code() == Some(406) => {
                Box::pin(declare_all(shared, CONTROL_CHANNEL, Topology::of(substitute))).await?;
                continue;
            }
            (result, _) => result.map_err(|error| error.context(context))?,
        };
        if let MethodResponse::Queue { key, .. } = &response {
            bindings.push((Destination::Queue(key.clone()), sources));
        }
        if is_main_queue {
            main_queue_response = response;
        }
    }
    for (destination, sources) in bindings {
        let (Destination::Exchange(name) | Destination::Queue(name)) = &destination;
        for (source, selector) in sources {
            let operation = format!("bind '{name}' to exchange '{source}'");
            send_request(
                MethodRequest::Bind(Binding::new(destination.clone(), source, selector)?),
                operation,
            )
            .await?;
        }
    }
    Ok(main_queue_response)
}

/// Declares the exchange, binding and delay queues that return a message to the existing `queue`,
/// immediately or after one of `delays`.
pub(crate) async fn declare_retry_route(
    shared: &SharedConnection,
    queue: &str,
    delays: &[Duration],
) -> Result<()> {
    // The binding is created first, so that no delay queue exists without a route to `queue`.
    let exchange = create_due_exchange_spec(queue);
    let binding =
        Binding::new(Destination::Queue(queue.to_owned()), exchange.name.clone(), "".into())?;
    shared.call(CONTROL_CHANNEL, MethodRequest::DeclareExchange(exchange)).await?;
    shared.call(CONTROL_CHANNEL, MethodRequest::Bind(binding)).await?;
    let delay_queues: Vec<QueueSpec> =
        delays.iter().map(|delay| create_delay_queue_spec(queue, *delay)).collect();
    declare_all(shared, CONTROL_CHANNEL, Topology::of(delay_queues)).await.map(drop)
}

/// Converts the broker's `response` to a queue declaration or check.
pub(crate) fn create_declare_result(
    shared: &SharedConnection,
    response: MethodResponse,
) -> DeclareResult {
    let (key, messages, consumers) = match response {
        MethodResponse::Queue { key, message_count, consumer_count } => {
            (key, message_count, consumer_count)
        }
        _ => Default::default(),
    };
    DeclareResult { key, names: shared.queue_names.clone(), messages, consumers }
}
