//! Compares message type names across languages: `com.acme.OrderCreated`, `order_created` and
//! `order.created` all name `OrderCreated`.

const NAMESPACE_SEPARATORS: &[u8] = b".:/\\$+#";

/// How closely a received type name matches a declared one, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NameMatch {
    #[default]
    None,
    IgnoringNamespace,
    IgnoringCaseAndSeparators,
    Exact,
}

/// Compares the `received` type name with a `declared` one.
#[inline]
pub(super) fn compare_names(received: &[u8], declared: &str) -> NameMatch {
    let declared = declared.as_bytes();
    if received == declared {
        return NameMatch::Exact;
    }
    // .NET appends the assembly name after a comma.
    let received = received.split(|byte| *byte == b',').next().unwrap_or(received);
    match compare_suffix(received, declared) {
        NameMatch::None => compare_class_name(received, declared),
        name_match => name_match,
    }
}

/// Tests whether `received` is `declared`, optionally preceded by a namespace.
fn compare_suffix(received: &[u8], declared: &[u8]) -> NameMatch {
    let (mut remaining, mut start_index) = (iterate_significant_bytes(received), None);
    for (_, expected) in iterate_significant_bytes(declared) {
        match remaining.next() {
            Some((index, byte)) if byte == expected => start_index = Some(index),
            _ => return NameMatch::None,
        }
    }
    match (start_index, remaining.next()) {
        (Some(_), None) => NameMatch::IgnoringCaseAndSeparators,
        (Some(start_index), Some((prefix_index, _)))
            if received[prefix_index + 1..start_index].iter().any(is_namespace_separator) =>
        {
            NameMatch::IgnoringNamespace
        }
        _ => NameMatch::None,
    }
}

/// Compares `received` with the class name at the end of `declared`. A single word is not
/// compared across two namespaces, so that `User.Created` does not match `Order.Created`.
fn compare_class_name(received: &[u8], declared: &[u8]) -> NameMatch {
    let class_name = declared.rsplit(is_namespace_separator).next().unwrap_or(declared);
    let [b'A'..=b'Z', tail @ ..] = class_name else { return NameMatch::None };
    if find_version(received)
        .zip(find_version(declared))
        .is_some_and(|(received_version, declared_version)| received_version != declared_version)
    {
        return NameMatch::None;
    }
    let has_several_words = tail.iter().any(u8::is_ascii_uppercase);
    match compare_suffix(received, class_name) {
        NameMatch::IgnoringNamespace if !has_several_words => NameMatch::None,
        name_match => name_match.min(NameMatch::IgnoringNamespace),
    }
}

/// Returns the text after the `v` in the last namespace segment of `name` that is like `v2`.
fn find_version(name: &[u8]) -> Option<&[u8]> {
    name.rsplit(is_namespace_separator).find_map(|segment| match segment {
        [b'v' | b'V', version @ ..] if version.first()?.is_ascii_digit() => Some(version),
        _ => None,
    })
}

/// Tests whether the names `received` and `declared` would match without their digits.
pub(super) fn is_same_except_for_version(received: &[u8], declared: &str) -> bool {
    let remove_digits = |name: &str| name.replace(|character: char| character.is_ascii_digit(), "");
    let received = remove_digits(&String::from_utf8_lossy(received));
    compare_names(received.as_bytes(), &remove_digits(declared)) > NameMatch::None
}

fn is_namespace_separator(byte: &u8) -> bool {
    NAMESPACE_SEPARATORS.contains(byte)
}

/// Yields the index and lower-case value of each byte of `name` that is not a separator, last
/// first. A separator between two digits is part of a version number, and is yielded as a dot.
fn iterate_significant_bytes(name: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let is_digit = |index: usize| name.get(index).is_some_and(u8::is_ascii_digit);
    name.iter().enumerate().rev().filter_map(move |(index, byte)| {
        if byte.is_ascii_alphanumeric() || !byte.is_ascii() {
            return Some((index, byte.to_ascii_lowercase()));
        }
        (is_digit(index.wrapping_sub(1)) && is_digit(index + 1)).then_some((index, b'.'))
    })
}

#[cfg(test)]
mod tests {
    use super::{NameMatch::*, *};

    #[test]
    fn names_match_across_namespaces_case_and_separators_only() {
        for (received, declared, expected) in [
            ("OrderCreated", "OrderCreated", Exact),
            ("order_created", "OrderCreated", IgnoringCaseAndSeparators),
            ("ORDER-CREATED", "order.created", IgnoringCaseAndSeparators),
            ("com.acme.OrderCreated", "OrderCreated", IgnoringNamespace),
            ("com.acme.order.created", "order.created", IgnoringNamespace),
            ("urn:message:Acme.Shop:OrderCreated", "order.created", IgnoringNamespace),
            ("Acme.OrderCreated, Acme.Contracts", "OrderCreated", IgnoringNamespace),
            ("App\\Message\\OrderCreated", "com.acme.OrderCreated", IgnoringNamespace),
            ("Charge", "com.acme.Charge", IgnoringNamespace),
            ("Recharge", "Charge", None),
            ("refund_charge", "Charge", None),
            ("user.created", "order.created", None),
            ("created", "order.created", None),
            ("User.Created", "Order.Created", None),
            ("order.created.v3", "order.created.v1", None),
            ("order.created.v3", "OrderCreated", None),
            ("acme.v2.OrderCreated", "acme.v1.OrderCreated", None),
            ("Shop.V1.OrderCreated", "acme.v1.OrderCreated", IgnoringNamespace),
            ("v1.2", "v12", None),
            ("2.1", "1", None),
            ("...", "", None),
        ] {
            assert_eq!(compare_names(received.as_bytes(), declared), expected, "{received}");
        }
    }
}
