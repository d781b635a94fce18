//! Recording of each published message, with its route, in the active recording buffers.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;

use crate::{
    engine::{
        route_trace::Route,
        vhost::{Exchange, Topology, Vhost},
    },
    model::{message::Message, message_info::MessageInfo},
};

/// A message that a client published.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recorded {
    /// The published message.
    pub message: MessageInfo,
    /// The queues that the message was routed to, or the reasons why it was not routed.
    pub route: Route,
}

/// The messages that one recording has captured in one vhost.
#[derive(Debug)]
pub(crate) struct RecordingBuffer {
    vhost: String,
    pub(crate) messages: Mutex<Vec<Recorded>>,
}

/// The registry of active recording buffers.
#[derive(Debug, Default)]
pub(crate) struct Recorder {
    is_recording: AtomicBool,
    buffers: Mutex<Vec<Weak<RecordingBuffer>>>,
}

impl Recorder {
    /// Returns a buffer that receives each publish in `vhost_name` until the buffer is dropped.
    pub(crate) fn start_recording(&self, vhost_name: &str) -> Arc<RecordingBuffer> {
        let buffer =
            Arc::new(RecordingBuffer { vhost: vhost_name.into(), messages: Mutex::default() });
        let mut buffers = self.buffers.lock();
        buffers.push(Arc::downgrade(&buffer));
        self.is_recording.store(true, SeqCst);
        buffer
    }

    #[inline]
    pub(crate) fn record_publish(
        &self,
        vhost: &Vhost,
        topology: &Topology,
        exchange: &Exchange,
        message: &Message,
    ) {
        if self.is_recording.load(SeqCst) {
            self.append_to_buffers(
                vhost,
                MessageInfo::new(message),
                Route::trace_message(topology, exchange, message),
            );
        }
    }

    /// Records a message that was published in a transaction. Called when the transaction commits.
    pub(crate) fn record_committed_publish(&self, vhost: &Vhost, message: &Message) {
        if self.is_recording.load(SeqCst) {
            let topology = vhost.topology();
            if let Some(exchange) = topology.exchanges.get(message.exchange()) {
                self.record_publish(vhost, &topology, exchange, message);
            }
        }
    }

    fn append_to_buffers(&self, vhost: &Vhost, message: MessageInfo, route: Route) {
        let mut buffers = self.buffers.lock();
        buffers.retain(|buffer| buffer.strong_count() > 0);
        self.is_recording.store(!buffers.is_empty(), SeqCst);
        for buffer in
            buffers.iter().filter_map(Weak::upgrade).filter(|buffer| buffer.vhost == vhost.name)
        {
            buffer
                .messages
                .lock()
                .push(Recorded { message: message.clone(), route: route.clone() });
        }
        vhost.context.change_notifier.notify_waiters();
    }
}
