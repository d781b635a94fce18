//! The `Consumer` stream of deliveries.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    marker::PhantomData,
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use futures::Stream;
use tokio::task::coop;

use super::{channel::Channel, delivery::Delivery, failure::parking::Parking};
use crate::{
    envelope::Envelope,
    error::Result,
    model::Content,
    proto::{BufferedDelivery, ConsumeOptions, ConsumerKey, DeliveryOrigin, MethodRequest},
};

/// A [`Stream`] of a queue's messages that continues across connection recoveries.
///
/// The stream ends when the consumer is cancelled or its channel is closed. If the broker ends the
/// consumer, the last item is an error with the reason. Two errors do not end the stream: an
/// undecodable payload, and a channel close by the broker that no call caused, such as an
/// acknowledgement timeout.
///
/// Dropping the consumer cancels it and requeues the deliveries that it has not yielded.
pub struct Consumer<T = Delivery> {
    channel: Channel,
    key: ConsumerKey,
    tag: String,
    queue: String,
    /// Deliveries that were taken from the connection under one lock acquisition, so that most
    /// items need no lock.
    batch: VecDeque<BufferedDelivery>,
    parking: Option<Box<Parking>>,
    item: PhantomData<fn() -> T>,
}

impl<T> Consumer<T> {
    pub(crate) fn new(channel: &Channel, consume_options: ConsumeOptions) -> Result<Self> {
        let queue = consume_options.queue.clone();
        let (key, tag) = channel
            .shared()
            .with_locked_state(|state| state.add_consumer(channel.owner.key, consume_options))?;
        Ok(Self {
            channel: channel.clone(),
            key,
            tag,
            queue,
            batch: VecDeque::new(),
            parking: None,
            item: PhantomData,
        })
    }

    pub(crate) fn key(&self) -> ConsumerKey {
        self.key
    }

    /// Waits for the next item, like `StreamExt::next` but without the import. This method is
    /// cancel safe, so it can be used in `select!`.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<T>>
    where
        Self: Stream<Item = Result<T>>,
    {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Returns the consumer tag, which identifies the consumer on the broker.
    pub fn tag(&self) -> &str {
        &self.tag
    }

    /// Cancels the consumer (`basic.cancel`). The stream yields the deliveries that the broker has
    /// already sent, and then ends.
    pub async fn cancel(&self) -> Result<()> {
        self.channel.call(MethodRequest::Cancel(self.key)).await.map(drop)
    }

    #[inline]
    fn create_delivery(&self, buffered_delivery: BufferedDelivery) -> Delivery {
        Delivery::new(self.channel.owner.clone(), buffered_delivery, &self.queue)
    }

    #[inline]
    fn poll_buffered_delivery(&mut self, waker: &Waker) -> Poll<Option<Result<BufferedDelivery>>> {
        let channel = &*self.channel.owner;
        loop {
            while let Some(buffered_delivery) = self.batch.pop_front() {
                // Skip a delivery from an earlier epoch if its origin is `Queue`, because the
                // broker has requeued it. A delivery of any other origin might not be redelivered.
                if buffered_delivery.delivery_id.epoch == channel.atomics.epoch()
                    || buffered_delivery.delivery_id.origin != DeliveryOrigin::Queue
                {
                    return Poll::Ready(Some(Ok(buffered_delivery)));
                }
            }
            let refill = channel.shared.with_locked_state(|state| {
                state.poll_deliveries(channel.key, self.key, &mut self.batch, waker)
            });
            if ready!(refill?).is_none() {
                return Poll::Ready(None);
            }
        }
    }

    #[inline]
    fn poll_with_budget(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<BufferedDelivery>>> {
        // Consume cooperative budget, so that a loop which is always ready still yields to the
        // driver task that sends its acks.
        let budget = ready!(coop::poll_proceed(cx));
        let next = ready!(self.poll_buffered_delivery(cx.waker()));
        budget.made_progress();
        Poll::Ready(next)
    }
}

impl Stream for Consumer<Envelope> {
    type Item = Result<Envelope>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_with_budget(cx).map_ok(|buffered_delivery| {
            match buffered_delivery.delivery_id.origin {
                DeliveryOrigin::NoAck => buffered_delivery.envelope,
                _ => self.create_delivery(buffered_delivery).ack_into_envelope(),
            }
        })
    }
}

/// A message whose payload cannot be decoded is moved to the parked queue, and is then yielded as
/// an error that contains its [`Envelope`]. The message is therefore not lost, and is not
/// redelivered even if the error terminates the program.
impl<M: Content> Stream for Consumer<Delivery<M>> {
    type Item = Result<Delivery<M>>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(parking) = &mut self.parking
                && let Some(error) = ready!(parking.poll_error(cx))
            {
                return Poll::Ready(Some(Err(error)));
            }
            let Some(buffered_delivery) = ready!(self.poll_with_budget(cx)?) else {
                return Poll::Ready(None);
            };
            let is_from_stream = buffered_delivery.delivery_id.origin == DeliveryOrigin::Stream;
            let delivery = self.create_delivery(buffered_delivery);
            match M::decode_from_queue(&delivery, &self.queue) {
                Ok(message) => return Poll::Ready(Some(Ok(delivery.with_message(message)))),
                // A stream queue retains the message and does not redeliver it, so it is not
                // parked.
                Err(error) if is_from_stream => return Poll::Ready(Some(Err(error))),
                Err(error) => {
                    let Self { channel, queue, parking, .. } = &mut *self;
                    let create_parking =
                        || Box::new(Parking::new(channel.connection(), queue.clone()));
                    parking.get_or_insert_with(create_parking).park_delivery(delivery, error);
                }
            }
        }
    }
}

impl<T> Drop for Consumer<T> {
    fn drop(&mut self) {
        let (channel, unread_deliveries) = (&self.channel.owner, mem::take(&mut self.batch));
        channel.shared.with_locked_state(|state| {
            state.release_consumer(channel.key, self.key, unread_deliveries)
        });
    }
}

impl<T> fmt::Debug for Consumer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("queue", &self.queue)
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}
