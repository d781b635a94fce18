//! The compile-time description of a message type, and the checks of whether a binding can match
//! it.

use crate::model::topology::exchange::{ExchangeDescriptor, Routing};

/// The compile-time description of a message type.
#[derive(Clone, Copy, Debug)]
pub struct MessageDescriptor {
    /// The type name, or an empty string if it is unknown or the type is an enum of messages.
    pub name: &'static str,
    /// Whether `name` comes from the `message_type` option instead of the Rust type's name.
    pub has_explicit_name: bool,
    /// Other type names that are accepted on receipt.
    pub aliases: &'static [&'static str],
    /// The name of the header that holds the type name or an alias.
    pub type_header: Option<&'static str>,
    /// The type's doc comment.
    pub description: &'static str,
    /// The content type of the type's codec.
    pub content_type: &'static str,
    /// The exchange that the type is published to.
    pub exchange: ExchangeDescriptor,
    /// The routing key template, in which `{field}` matches any text within one word.
    pub key: &'static str,
    /// The descriptors of the variants. If this is not empty, the checks use them instead of
    /// `self`.
    pub variants: &'static [MessageDescriptor],
}

impl MessageDescriptor {
    /// The routing key template of a message that is published directly to a queue of any name.
    pub const QUEUE_KEY: &str = "{queue}";
    /// The descriptor of a type without compile-time information, which passes every check.
    pub const UNKNOWN: Self = Self {
        name: "",
        has_explicit_name: false,
        aliases: &[],
        type_header: None,
        description: "",
        content_type: "",
        exchange: ExchangeDescriptor::UNKNOWN,
        key: "",
        variants: &[],
    };

    /// Whether this message type can be published to `exchange`, or be routed on to `exchange`.
    pub const fn can_be_published_to(&self, exchange: &ExchangeDescriptor) -> bool {
        self.can_match(exchange, None)
    }

    /// Whether this message type can reach `exchange` and match a binding with the binding key
    /// `key`.
    pub const fn can_match_binding(&self, exchange: &ExchangeDescriptor, key: &str) -> bool {
        self.can_match(exchange, Some(key))
    }

    const fn can_match(&self, exchange: &ExchangeDescriptor, key: Option<&str>) -> bool {
        let mut rest = self.variants;
        while let [variant, remaining_variants @ ..] = rest {
            if variant.can_match(exchange, key) {
                return true;
            }
            rest = remaining_variants;
        }
        if !self.variants.is_empty() {
            return false;
        }
        let (Some(own_exchange_name), Some(target_exchange_name)) =
            (self.exchange.name, exchange.name)
        else {
            return true;
        };
        if !may_equal(own_exchange_name.as_bytes(), target_exchange_name.as_bytes()) {
            return exchange.internal || exchange.has_sources || self.exchange.has_alternate;
        }
        match (exchange.routing, key) {
            (Routing::Direct, Some(key)) => {
                matches_pattern(key.as_bytes(), self.key.as_bytes(), false)
            }
            (Routing::Topic, Some(key)) => {
                matches_pattern(key.as_bytes(), self.key.as_bytes(), true)
            }
            _ => true,
        }
    }

    /// Whether a queue of this message type can decode a message whose type name is `name`.
    pub const fn includes(&self, name: &str) -> bool {
        let mut rest = self.variants;
        while let [variant, remaining_variants @ ..] = rest {
            if variant.includes(name) {
                return true;
            }
            rest = remaining_variants;
        }
        self.variants.is_empty()
            && (self.name.is_empty() || may_equal(self.name.as_bytes(), name.as_bytes()))
    }

    /// Returns the descriptors in this tree that have no variants.
    pub(crate) fn collect_leaves(&self) -> Vec<&Self> {
        match self.variants {
            [] => vec![self],
            variants => variants.iter().flat_map(Self::collect_leaves).collect(),
        }
    }

    /// Whether `routing_key` is an instance of the key template.
    pub(crate) fn matches_routing_key(&self, routing_key: &[u8]) -> bool {
        self.key == Self::QUEUE_KEY || matches_pattern(self.key.as_bytes(), routing_key, false)
    }

    /// Whether a match with the key template identifies the message type: the exchange may route by
    /// key, and the template has a word that is not only a field.
    pub(crate) fn has_identifying_key(&self) -> bool {
        let is_field = |word: &str| word.starts_with('{') && word.ends_with('}');
        let is_literal = |word: &str| !word.is_empty() && !is_field(word);
        !matches!(self.exchange.routing, Routing::Fanout | Routing::Headers)
            && self.exchange.name != Some("")
            && self.key.split('.').any(is_literal)
    }
}

/// Splits `key` into its first word and, if `key` contains a dot, the remainder after that dot.
const fn split_word(key: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut index = 0;
    while index < key.len() && key[index] != b'.' {
        index += 1;
    }
    match key.split_at(index) {
        (word, [_, rest @ ..]) => (word, Some(rest)),
        (word, []) => (word, None),
    }
}

/// Whether some field values could make the templates `left` and `right` equal. Only the literal
/// text before the first field and after the last field is compared.
const fn may_equal(left: &[u8], right: &[u8]) -> bool {
    let (mut left_bytes, mut right_bytes) = (left, right);
    loop {
        match (left_bytes, right_bytes) {
            ([b'{', ..], _) | (_, [b'{', ..]) => break,
            ([], []) => return true,
            ([left_byte, left_rest @ ..], [right_byte, right_rest @ ..])
                if *left_byte == *right_byte =>
            {
                (left_bytes, right_bytes) = (left_rest, right_rest)
            }
            _ => return false,
        }
    }
    loop {
        match (left_bytes, right_bytes) {
            ([.., b'}'], _) | (_, [.., b'}']) => return true,
            ([left_rest @ .., left_byte], [right_rest @ .., right_byte])
                if *left_byte == *right_byte =>
            {
                (left_bytes, right_bytes) = (left_rest, right_rest)
            }
            _ => return false,
        }
    }
}

/// Whether `pattern` can match `key`, word by word. An empty key has no words. `*` and `#` are
/// wildcards only if `allows_wildcards` is true.
const fn matches_pattern(pattern: &[u8], key: &[u8], allows_wildcards: bool) -> bool {
    let mut pattern = if pattern.is_empty() { None } else { Some(pattern) };
    let mut key = if key.is_empty() { None } else { Some(key) };
    // The backtracking position, which is used if the last `#` must consume one more word.
    let mut backtrack_position = None;
    loop {
        match (pattern, key) {
            (None, None) => return true,
            (Some(pattern_words), _)
                if allows_wildcards && matches!(split_word(pattern_words).0, b"#") =>
            {
                pattern = split_word(pattern_words).1;
                backtrack_position = Some((pattern, key));
                continue;
            }
            (Some(pattern_words), Some(key_words)) => {
                let ((word, rest), (key_word, key_rest)) =
                    (split_word(pattern_words), split_word(key_words));
                if (allows_wildcards && matches!(word, b"*")) || may_equal(word, key_word) {
                    (pattern, key) = (rest, key_rest);
                    continue;
                }
            }
            _ => {}
        }
        let Some((after_hash, Some(unmatched_key_words))) = backtrack_position else {
            return false;
        };
        (pattern, key) = (after_hash, split_word(unmatched_key_words).1);
        backtrack_position = Some((pattern, key));
    }
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn binding_patterns_match_routing_key_templates() {
        for (pattern, template, expected) in [
            ("order.*.created", "order.{region}.created", true),
            ("order.eu.created", "order.{region}.created", true),
            ("order.{tenant}.#", "order.{region}.created", true),
            ("#.created.#", "order.{region}.created", true),
            ("#", "", true),
            ("order.v2", "order.v{version}", true),
            ("order.x2", "order.v{version}", false),
            ("order.2x", "order.{version}v", false),
            ("order.*", "order.{region}.created", false),
            ("#.cancelled", "order.{region}.created", false),
            ("*", "", false),
            ("#.a.b", "a.a.b", true),
        ] {
            let is_match = matches_pattern(pattern.as_bytes(), template.as_bytes(), true);
            assert_eq!(is_match, expected, "{pattern} against {template}");
        }
        assert!(!matches_pattern(b"*", b"a", false));
    }
}
