//! Parses and checks the `bind(...)` option of a queue or an exchange.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{Type, spanned::Spanned};

use crate::{
    attrs::Attrs,
    context::{Context, Scope},
    reference::Reference,
    template::Template,
};

/// One parsed `bind(...)` option.
pub(crate) struct Binding {
    pub(crate) source: Reference,
    key: Option<Template>,
    /// The identifier of the `all` or `any` option, if one is present.
    headers: Option<Ident>,
    /// Whether messages reach `source` by a route that the types do not describe, such as
    /// dead-lettering.
    is_relayed: bool,
    selector: TokenStream,
}

impl Binding {
    pub(crate) fn parse_all<'a>(
        context: &'a Context<'a>,
        attrs: &mut Attrs<'a>,
        scope: Scope<'_>,
    ) -> Vec<Self> {
        let groups = attrs.take_groups("bind", "exchange = Orders, key = \"order.#\"");
        groups
            .into_iter()
            .filter_map(|(bind_option, attrs)| Self::parse(context, &bind_option, attrs, scope))
            .collect()
    }

    fn parse(
        context: &Context<'_>,
        bind_option: &Ident,
        mut attrs: Attrs<'_>,
        scope: Scope<'_>,
    ) -> Option<Self> {
        let krate = &context.krate;
        let source = attrs.take_value("exchange", "Orders");
        let key =
            attrs.take_value("key", "\"order.#\"").map(|key| Template::parse(context, key, scope));
        let (all, any) =
            (attrs.take_pairs("all", quote!(header)), attrs.take_pairs("any", quote!(header)));
        let arguments = attrs.take_pairs("args", quote!(argument));
        let is_relayed = attrs.take_flag("relayed");
        attrs.forbid_combination("all", "any", "use a separate `bind(...)` for each");
        for headers in ["all", "any"] {
            attrs.forbid_combination(headers, "key", "a headers exchange ignores the binding key");
        }
        if attrs.finish() && attrs.find_option("exchange").is_none() {
            context.report_error(bind_option, "a binding requires `exchange = Type`");
        }
        let base_selector = match (all, any, &key) {
            (Some(headers), ..) => quote!(#krate::Selector::all_headers() #headers),
            (_, Some(headers), _) => quote!(#krate::Selector::any_header() #headers),
            (.., key) => {
                let parts = key.as_ref().map_or(quote!(&[]), |key| key.to_parts(context));
                quote!(#krate::__private::create_key_selector(#parts))
            }
        };
        let source = Reference::parse(context, source?, scope)?;
        let headers = attrs.find_option("all").or(attrs.find_option("any"));
        Some(Self { source, key, headers, is_relayed, selector: quote!(#base_selector #arguments) })
    }

    /// Generates the `.bind(...)` call on a spec.
    pub(crate) fn to_call(&self, context: &Context<'_>) -> TokenStream {
        let (source, selector) = (self.source.to_exchange_name(context), &self.selector);
        quote!(.bind(#source, #selector))
    }

    /// Emits compile-time checks that the binding is valid for the type of its source exchange, and
    /// that it can match the message type `message`.
    pub(crate) fn emit_checks(&self, context: &Context<'_>, message: Option<&Type>) {
        let Some(exchange) = &self.source.ty else { return };
        let (krate, exchange_descriptor) =
            (&context.krate, self.source.to_exchange_descriptor(context));
        let create_routing_condition = |variant: TokenStream| {
            quote!(
                ::core::matches!(#exchange_descriptor.routing, #krate::__private::Routing::#variant)
            )
        };
        let (is_direct, is_headers, is_unknown) = (
            create_routing_condition(quote!(Direct)),
            create_routing_condition(quote!(Headers)),
            create_routing_condition(quote!(Unknown)),
        );
        let mut has_routing_mismatch = quote!(false);
        if let Some(headers_option) = &self.headers {
            let error_message = format!(
                "`{exchange}` is not a headers exchange, so it would ignore the header conditions; bind with `key = \"...\"`"
            );
            context.emit_const_check(
                quote!(!#is_headers && !#is_unknown),
                headers_option.span(),
                error_message,
            );
            has_routing_mismatch = quote!(true);
        }
        if self.key.is_none() && self.headers.is_none() {
            let error_message =
                format!("`{exchange}` routes by key; add `key = \"...\"`, which may be empty");
            has_routing_mismatch = quote!(#exchange_descriptor.routes_by_key());
            context.emit_const_check(has_routing_mismatch.clone(), self.source.span, error_message);
        }
        if let Some(key) = &self.key {
            let error_message = format!(
                "`{exchange}` is a headers exchange, so it would ignore this key; bind with `all(...)` or `any(...)`"
            );
            context.emit_const_check(is_headers, key.source.span(), error_message);
            if key.has_wildcards() {
                let error_message = format!(
                    "`{exchange}` is a direct exchange, where `*` and `#` are not wildcards; declare the exchange with `kind = topic`"
                );
                context.emit_const_check(is_direct.clone(), key.source.span(), error_message);
                has_routing_mismatch = is_direct;
            }
        }
        let Some(message) = message.filter(|_| !self.is_relayed) else { return };
        let (descriptor, message_name) =
            (quote!(<#message as #krate::Message>::DESCRIPTOR), message.to_token_stream());
        let relayed_hint = "if the message arrives by dead-lettering, add `relayed`";
        let can_reach_exchange = quote!(#descriptor.can_be_published_to(&#exchange_descriptor));
        let error_message = format!(
            "`{message_name}` is never published to `{exchange}`; bind to the message's exchange or, {relayed_hint}"
        );
        context.emit_const_check(quote!(!#can_reach_exchange), self.source.span, error_message);

        let (key, key_span) = self.key.as_ref().map_or((quote!(""), self.source.span), |key| {
            (key.source.to_token_stream(), key.source.span())
        });
        let error_message = format!(
            "the key {key} can never match the routing key of `{message_name}`; change one of the keys or, {relayed_hint}"
        );
        context.emit_const_check(quote!(#can_reach_exchange && !#has_routing_mismatch && !#descriptor.can_match_binding(&#exchange_descriptor, #key)), key_span, error_message);
    }
}
