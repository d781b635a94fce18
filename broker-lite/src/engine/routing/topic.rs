//! The index of a topic exchange: a trie of binding patterns, with one word per edge.

use std::{mem, ptr, sync::Arc};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{ActiveBinding, BindingSet, InlineName};

#[derive(Debug, Default)]
pub(super) struct TrieNode {
    literal_children: HashMap<InlineName, TrieNode>,
    star_child: Option<Box<TrieNode>>,
    hash_child: Option<Box<TrieNode>>,
    /// Whether this node represents `#`, and so also consumes any further word.
    is_hash_wildcard: bool,
    bindings: BindingSet,
}

type ActiveNodes<'a> = SmallVec<[&'a TrieNode; 8]>;

/// Splits `key` at each `.`. The empty key has no words, whereas `.` has two empty words.
fn split_words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|byte| *byte == b'.').skip(key.is_empty().into())
}

/// Splits the pattern of `binding` into words, and collapses consecutive `#` words. They are
/// equivalent to a single `#`, and would multiply the cost of each match.
fn split_pattern(binding: &ActiveBinding) -> impl Iterator<Item = &[u8]> {
    let mut is_after_hash = false;
    split_words(binding.key.as_bytes()).filter(move |word| {
        let is_hash = *word == b"#";
        !(mem::replace(&mut is_after_hash, is_hash) && is_hash)
    })
}

impl TrieNode {
    pub(super) fn insert(&mut self, binding: &Arc<ActiveBinding>) {
        let mut node = self;
        for word in split_pattern(binding) {
            node = match word {
                b"*" => node.star_child.get_or_insert_default(),
                b"#" => node.hash_child.get_or_insert_default(),
                _ => node.literal_children.entry(word.into()).or_default(),
            };
            node.is_hash_wildcard = word == b"#";
        }
        node.bindings.insert(binding.clone());
    }

    pub(super) fn remove(&mut self, binding: &ActiveBinding) {
        self.remove_and_prune(&mut split_pattern(binding), binding);
    }

    /// Removes `binding` at the path `words`, and prunes empty descendants. Returns whether this
    /// node is now empty.
    fn remove_and_prune<'a>(
        &mut self,
        words: &mut impl Iterator<Item = &'a [u8]>,
        binding: &ActiveBinding,
    ) -> bool {
        match words.next() {
            None => drop(self.bindings.remove(binding)),
            Some(b"*") => {
                drop(self.star_child.take_if(|child| child.remove_and_prune(words, binding)))
            }
            Some(b"#") => {
                drop(self.hash_child.take_if(|child| child.remove_and_prune(words, binding)))
            }
            Some(word) => {
                if self
                    .literal_children
                    .get_mut(word)
                    .is_some_and(|child| child.remove_and_prune(words, binding))
                {
                    self.literal_children.remove(word);
                }
            }
        }
        let Self { literal_children, star_child, hash_child, bindings, .. } = self;
        literal_children.is_empty()
            && star_child.is_none()
            && hash_child.is_none()
            && bindings.is_empty()
    }

    /// Calls `on_match` with the binding set of each node that matches `key`. All patterns advance
    /// together, one word at a time, so no pattern causes backtracking.
    pub(super) fn for_each_match<'a>(
        &'a self,
        key: &[u8],
        on_match: &mut impl FnMut(&'a BindingSet),
    ) {
        let (mut current_nodes, mut next_nodes) =
            (&mut ActiveNodes::new(), &mut ActiveNodes::new());
        self.add_to_active_nodes(current_nodes);
        for word in split_words(key) {
            let mut may_have_duplicates = false;
            for node in current_nodes.drain(..) {
                if node.is_hash_wildcard {
                    node.add_to_active_nodes(next_nodes);
                    may_have_duplicates = true;
                }
                if let Some(child) = node.literal_children.get(word) {
                    child.add_to_active_nodes(next_nodes);
                }
                if let Some(child) = &node.star_child {
                    child.add_to_active_nodes(next_nodes);
                }
            }
            if may_have_duplicates {
                next_nodes.sort_unstable_by_key(|node| ptr::from_ref(*node));
                next_nodes.dedup_by_key(|node| ptr::from_ref(*node));
            }
            mem::swap(&mut current_nodes, &mut next_nodes);
        }
        current_nodes.iter().for_each(|node| on_match(&node.bindings));
    }

    /// Adds this node to `active_nodes`, with its `#` child, which can match zero words.
    #[inline]
    fn add_to_active_nodes<'a>(&'a self, active_nodes: &mut ActiveNodes<'a>) {
        active_nodes.push(self);
        if let Some(hash_child) = &self.hash_child {
            active_nodes.push(hash_child);
        }
    }
}
