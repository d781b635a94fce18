//! Tests the OpenTelemetry spans and the metrics that the client records.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use leveret::{Connection, QueueSpec, Received};
use leveret_broker::Broker;
use leveret_tests::*;
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;

/// Causes a reconnect, a returned message, and a message that fails twice and is parked.
async fn generate_traffic() {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let connection = Connection::builder(broker.url()).connector(broker.in_memory()).await.unwrap();
    let (channel, mut events) = (connection.channel().await.unwrap(), connection.events());
    broker.faults().cut_connections();
    wait_for_recovery(&mut events).await;
    let queue = QueueSpec::new("jobs").retry([Duration::from_secs(1)]);
    channel.declare(&queue).await.unwrap();
    channel.publish("", "nonexistent", "m").await.unwrap_err();
    let publish = async { channel.publish("", "jobs", "m").message_id("7").await };
    publish.instrument(tracing::info_span!("request")).await.unwrap();
    let worker =
        tokio::spawn(connection.worker(queue).run(async |_: Received| Err("handler failed")));
    broker.until_ready("jobs.parked", 1).await.unwrap();
    broker.until_empty("jobs").await.unwrap();
    connection.close().await.unwrap();
    worker.await.unwrap().unwrap();
}

#[derive(Clone, Debug, Default)]
struct SpanCollector(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for SpanCollector {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn trace_context_propagates_through_retries() {
    let spans = SpanCollector::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    // With a single subscriber, tracing caches the callsite interest computed on other tests'
    // threads, which have no subscriber. A second dispatcher prevents that.
    let _second_dispatcher = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    generate_traffic().await;

    let spans = spans.0.lock().unwrap();
    let request = spans.iter().find(|span| span.name == "request").unwrap();
    let publish =
        spans.iter().find(|span| span.parent_span_id == request.span_context.span_id()).unwrap();
    assert_eq!((&*publish.name, &publish.span_kind), ("publish amq.default", &SpanKind::Producer));
    assert!(
        publish.attributes.iter().any(|attribute| attribute.key.as_str() == "messaging.message.id"
            && attribute.value.as_str() == "7")
    );
    let attempts: Vec<_> = spans.iter().filter(|span| span.name == "process jobs").collect();
    assert_eq!(attempts.len(), 2);
    for attempt in attempts {
        assert_eq!(attempt.parent_span_id, publish.span_context.span_id());
        assert!(matches!(attempt.status, Status::Error { .. }));
    }
}

/// Records one value per metric name. The value of a histogram is its sample count.
#[derive(Default)]
struct MetricsRecorder(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

struct SampleCounter(Arc<AtomicU64>);

impl HistogramFn for SampleCounter {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl MetricsRecorder {
    fn get_or_create_value(&self, key: &Key) -> Arc<AtomicU64> {
        self.0.lock().unwrap().entry(key.name().to_string()).or_default().clone()
    }
}

impl Recorder for MetricsRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.get_or_create_value(key))
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.get_or_create_value(key))
    }
    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(SampleCounter(self.get_or_create_value(key))))
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_count_publishes_settlements_and_reconnects() {
    let recorder = MetricsRecorder::default();
    let _guard = metrics::set_default_local_recorder(&recorder);
    generate_traffic().await;
    let counts = recorder.0.lock().unwrap();
    let counts: Vec<_> = counts
        .iter()
        .map(|(name, count)| (&name["leveret_".len()..], count.load(Relaxed)))
        .collect();
    assert_eq!(
        counts,
        [
            ("acked_total", 2),
            ("confirmed_total", 3),
            ("handler_seconds", 2),
            ("in_flight", 0),
            ("parked_total", 1),
            ("published_total", 4),
            ("reconnects_total", 1),
            ("retried_total", 1),
            ("returned_total", 1),
        ]
    );
}
