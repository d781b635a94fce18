//! Parses the options of a queue whose value is a duration, size or count.

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};
use syn::{LitInt, LitStr};

use crate::{
    attrs::Attrs,
    context::{Context, format_suggestion},
    units,
};

/// The values of the `overflow` option, with the names of their `Overflow` variants.
const OVERFLOW_MODES: [(&str, &str); 3] = [
    ("drop_head", "DropHead"),
    ("reject_publish", "RejectPublish"),
    ("reject_publish_dlx", "RejectPublishDlx"),
];

/// Takes those options from `attrs`, and generates a call to the `QueueSpec` method of the same
/// name for each.
pub(super) fn parse_value_options(context: &Context<'_>, attrs: &mut Attrs<'_>) -> TokenStream {
    let mut calls = TokenStream::new();
    let mut append_call = |option: &str, value: TokenStream| {
        let method = format_ident!("{option}");
        calls.extend(quote!(.#method(#value)));
    };
    for option in ["message_ttl", "expires", "max_age"] {
        let Some(text) = attrs.take_value::<LitStr>(option, "\"30s\"") else { continue };
        match units::parse_duration(context, &text) {
            Some(duration) if duration.is_zero() && option != "message_ttl" => {
                context.report_error(text, format_args!("`{option}` must be greater than zero"));
            }
            Some(duration) => append_call(option, units::quote_duration(duration)),
            None => {}
        }
    }
    for (option, max_value) in
        [("max_length", i64::MAX), ("max_priority", 255), ("delivery_limit", i32::MAX.into())]
    {
        let Some(number) = attrs.take_value::<LitInt>(option, "10") else { continue };
        match number.base10_parse::<i64>() {
            Ok(value) if (0..=max_value).contains(&value) => append_call(option, quote!(#number)),
            _ => context
                .report_error(number, format_args!("`{option}` must be between 0 and {max_value}")),
        }
    }
    if let Some(byte_count) = attrs
        .take_value("max_bytes", "\"10MiB\"")
        .and_then(|size| units::parse_size(context, &size))
    {
        append_call("max_bytes", quote!(#byte_count));
    }
    if let Some(mode) = attrs.take_value::<Ident>("overflow", "reject_publish") {
        match OVERFLOW_MODES.iter().find(|(name, _)| mode == name) {
            Some(("reject_publish_dlx", _)) if attrs.find_option("quorum").is_some() => {
                context.report_error(
                    mode,
                    "a quorum queue does not support `reject_publish_dlx` and would drop its oldest messages; use `reject_publish`",
                );
            }
            Some((_, variant)) => {
                let (krate, variant) = (&context.krate, format_ident!("{variant}"));
                append_call("overflow", quote!(#krate::Overflow::#variant));
            }
            None => {
                let hint =
                    format_suggestion(&mode.to_string(), &OVERFLOW_MODES.map(|(name, _)| name));
                context.report_error(&mode, format_args!("unknown overflow mode `{mode}`; {hint}"));
            }
        }
    }
    calls
}
