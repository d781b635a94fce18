//! An unknown exchange kind is an error with a suggestion.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topik)]
struct Orders;

fn main() {}
