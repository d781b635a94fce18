//! A flag, a value and a list each require their own syntax.

#[derive(leveret::Queue)]
#[amqp(name = billing)]
struct Billing;

#[derive(leveret::Queue)]
#[amqp(name = "a", quorum = true)]
struct A;

#[derive(leveret::Queue)]
#[amqp(name = "b", retry = "1s")]
struct B;

fn main() {}
