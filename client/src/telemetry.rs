//! Spans that follow OpenTelemetry's messaging conventions, trace context propagation in headers,
//! and metrics.

use std::fmt::Display;

use leveret_wire::{Properties, PropertiesBuf, Text};
use tracing::{Level, Span, field};

use crate::envelope::Envelope;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Published,
    Confirmed,
    Returned,
    Acked,
    Retried,
    Parked,
    Reconnects,
}

#[cfg(not(feature = "metrics"))]
#[inline]
pub(crate) fn increment_counter(_: Counter, _: u64) {}

#[cfg(feature = "metrics")]
#[inline]
pub(crate) fn increment_counter(counter: Counter, amount: u64) {
    match counter {
        Counter::Published => metrics::counter!("leveret_published_total"),
        Counter::Confirmed => metrics::counter!("leveret_confirmed_total"),
        Counter::Returned => metrics::counter!("leveret_returned_total"),
        Counter::Acked => metrics::counter!("leveret_acked_total"),
        Counter::Retried => metrics::counter!("leveret_retried_total"),
        Counter::Parked => metrics::counter!("leveret_parked_total"),
        Counter::Reconnects => metrics::counter!("leveret_reconnects_total"),
    }
    .increment(amount);
}

/// A worker's gauge of running handlers and histogram of handler durations.
pub(crate) struct HandlerMeter {
    #[cfg(feature = "metrics")]
    instruments: (metrics::Gauge, metrics::Histogram),
}

impl HandlerMeter {
    #[cfg(not(feature = "metrics"))]
    pub(crate) fn new(_: &str) -> Self {
        Self {}
    }

    #[cfg(not(feature = "metrics"))]
    #[inline]
    pub(crate) fn start_measurement(&self) -> impl Sized {}

    #[cfg(feature = "metrics")]
    pub(crate) fn new(queue: &str) -> Self {
        let labels = [("queue", queue.to_owned())];
        let in_flight = metrics::gauge!("leveret_in_flight", &labels);
        Self { instruments: (in_flight, metrics::histogram!("leveret_handler_seconds", &labels)) }
    }

    /// Counts one running handler, and records its duration when the returned guard is dropped.
    #[cfg(feature = "metrics")]
    pub(crate) fn start_measurement(&self) -> impl Sized {
        struct MeasurementGuard<'a>(&'a HandlerMeter, tokio::time::Instant);
        impl Drop for MeasurementGuard<'_> {
            fn drop(&mut self) {
                let (in_flight, duration_histogram) = &self.0.instruments;
                in_flight.decrement(1);
                duration_histogram.record(self.1.elapsed());
            }
        }
        self.instruments.0.increment(1);
        MeasurementGuard(self, tokio::time::Instant::now())
    }
}

/// Creates the span of a publish, and adds the trace context to `properties`. The span is at debug
/// level, so that a subscriber at the usual info level adds no cost.
#[inline]
pub(crate) fn create_publish_span(
    exchange: &[u8],
    routing_key: &[u8],
    properties: &mut PropertiesBuf,
    body_size: usize,
) -> Option<Box<Span>> {
    let span = tracing::span_enabled!(Level::DEBUG)
        .then(|| Box::new(build_publish_span(exchange, routing_key, properties.view(), body_size)));
    #[cfg(feature = "opentelemetry")]
    propagation::inject_trace_context(span.as_deref(), properties);
    span
}

#[cold]
fn build_publish_span(
    exchange: &[u8],
    routing_key: &[u8],
    properties: Properties<'_>,
    body_size: usize,
) -> Span {
    let exchange = match exchange {
        b"" => Text::from("amq.default"),
        name => Text::from(name),
    };
    tracing::debug_span!(
        "publish",
        otel.name = %format_args!("publish {exchange}"),
        otel.kind = "producer",
        otel.status_code = field::Empty,
        "error.type" = field::Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "publish",
        "messaging.operation.type" = "send",
        messaging.destination.name = %exchange,
        messaging.rabbitmq.destination.routing_key = %Text::from(routing_key),
        messaging.message.id = properties.message_id().map(field::display),
        messaging.message.conversation_id = properties.correlation_id().map(field::display),
        messaging.message.body.size = body_size,
    )
}

/// Creates the span of one handler call. `envelope` is the first of the `message_count` messages in
/// the call.
#[inline]
pub(crate) fn create_process_span(queue: &str, envelope: &Envelope, message_count: usize) -> Span {
    let span = tracing::info_span!(
        "process",
        otel.name = %format_args!("process {queue}"),
        otel.kind = "consumer",
        otel.status_code = field::Empty,
        "error.type" = field::Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = queue,
        messaging.rabbitmq.destination.routing_key = %envelope.routing_key(),
        messaging.message.id = envelope.properties().message_id().map(field::display),
        messaging.batch.message_count = (message_count > 1).then_some(message_count),
    );
    #[cfg(feature = "opentelemetry")]
    propagation::set_parent_from_headers(&span, envelope);
    span
}

/// Sets the status of `span` to error, with the attribute `error.type` set to `error_type`.
pub(crate) fn record_failure(span: &Span, error_type: impl Display) {
    span.record("otel.status_code", "error").record("error.type", field::display(error_type));
}

#[cfg(feature = "opentelemetry")]
mod propagation {
    use leveret_wire::{PropertiesBuf, Table};
    use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::envelope::Envelope;

    struct HeaderCarrier<T>(T);

    impl Injector for HeaderCarrier<&mut PropertiesBuf> {
        fn set(&mut self, name: &str, value: String) {
            if !value.is_empty() {
                // The names are short and the values are strings, which cannot fail.
                let _ = self.0.set_header(name.as_bytes(), value);
            }
        }
    }

    impl Extractor for HeaderCarrier<Table<'_>> {
        fn get(&self, name: &str) -> Option<&str> {
            self.0.get(name)?.as_str()
        }

        fn keys(&self) -> Vec<&str> {
            self.0.iter().filter_map(|(name, _)| name.to_str().ok()).collect()
        }
    }

    /// Adds the trace context of `span`, or of the current span, to `properties`. A republished
    /// message, such as a retry, keeps its original trace context.
    pub(super) fn inject_trace_context(span: Option<&Span>, properties: &mut PropertiesBuf) {
        let span = span.cloned().unwrap_or_else(Span::current);
        if !span.is_disabled() && properties.view().headers().get("traceparent").is_none() {
            TraceContextPropagator::new()
                .inject_context(&span.context(), &mut HeaderCarrier(properties));
        }
    }

    /// Sets the parent of `span` to the trace context in the headers of `envelope`.
    pub(super) fn set_parent_from_headers(span: &Span, envelope: &Envelope) {
        if !span.is_disabled() {
            // `set_parent` fails only if no OpenTelemetry layer is installed.
            let _ = span.set_parent(
                TraceContextPropagator::new().extract(&HeaderCarrier(envelope.headers())),
            );
        }
    }
}
