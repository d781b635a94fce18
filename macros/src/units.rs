//! Parses human-readable durations and sizes, such as `"30s"` and `"10MiB"`.

use std::time::Duration;

use bytesize::ByteSize;
use proc_macro2::TokenStream;
use quote::quote;
use syn::{Lit, LitStr};

use crate::context::Context;

/// Ten years, which is the longest TTL that RabbitMQ accepts.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn parse_duration(context: &Context<'_>, text: &LitStr) -> Option<Duration> {
    let reason = match humantime::parse_duration(&text.value()) {
        Ok(duration) if duration <= MAX_DURATION => return Some(duration),
        Ok(_) => "the maximum that RabbitMQ accepts is ten years",
        Err(_) => "expected a value such as \"250ms\", \"30s\", \"5m\" or \"1h 30m\"",
    };
    context.report_error(text, format_args!("invalid duration: {reason}"));
    None
}

pub(crate) fn quote_duration(duration: Duration) -> TokenStream {
    let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
    quote!(::core::time::Duration::new(#seconds, #nanos))
}

pub(crate) fn parse_size(context: &Context<'_>, value: &Lit) -> Option<u64> {
    let byte_count = match value {
        Lit::Int(number) => number.base10_parse().ok(),
        Lit::Str(text) => text.value().trim().parse().ok().map(|size: ByteSize| size.as_u64()),
        _ => None,
    };
    if byte_count.is_none() {
        context.report_error(
            value,
            "invalid size: expected a value such as 4096, \"500kB\" or \"10MiB\"",
        );
    }
    byte_count
}
