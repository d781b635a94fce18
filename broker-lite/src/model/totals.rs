//! Message, connection and byte counters for the whole broker.

macro_rules! define_totals {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// Counters for the whole broker since it started.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Totals {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl Totals {
            pub(crate) fn add(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

define_totals! {
    /// Messages received from publishers.
    published,
    /// Publishes acked to their publishers.
    confirmed,
    /// Publishes nacked to their publishers.
    nacked,
    /// Mandatory messages that were routed to no queue.
    returned,
    /// Non-mandatory messages that were routed to no queue.
    dropped,
    /// Deliveries to consumers, and by `basic.get`.
    delivered,
    /// Deliveries marked as redelivered.
    redelivered,
    /// Deliveries that clients acked.
    acked,
    /// Connections that completed their handshake.
    connections_opened,
    /// Channels opened.
    channels_opened,
    /// Bytes of AMQP read from clients.
    bytes_received,
    /// Bytes of AMQP written to clients.
    bytes_sent,
}
