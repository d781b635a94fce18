//! The traits in `bounds` cannot be implemented outside Leveret.

struct Key;

impl leveret::bounds::Carries<Key> for Key {}

fn main() {}
