//! A field option must be known, and only one field may set each property.

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
#[amqp(routing_key = "q")]
struct Created {
    #[amqp(message_id)]
    id: u64,
    #[amqp(message_id, heder)]
    other: u64,
}

fn main() {}
