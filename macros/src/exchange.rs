//! Expands `#[derive(Exchange)]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::{Expr, ExprLit, Lit};

use crate::{
    attrs::Attrs,
    binding::Binding,
    context::{Context, create_local_ident, format_suggestion},
    reference::Reference,
    template::Template,
};

/// The values of the `kind` option, with the names of their enum variants.
const EXCHANGE_KINDS: [(&str, &str); 4] =
    [("direct", "Direct"), ("fanout", "Fanout"), ("topic", "Topic"), ("headers", "Headers")];

/// Generates the `Exchange` and `Declare` impls.
pub(crate) fn expand(context: &Context<'_>) -> TokenStream {
    let (krate, scope) = (&context.krate, context.get_struct_scope());
    Attrs::forbid_field_options(context, scope);
    let mut attrs = Attrs::from_attributes(context, &context.input.attrs);
    let name = attrs
        .take_value("name", "\"orders\"")
        .map(|name| Template::parse_name(context, name, scope));
    let kind = attrs.take_value("kind", "topic").and_then(|kind| parse_kind(context, &kind));
    let flags = ["transient", "auto_delete", "internal"]
        .map(|flag| attrs.take_flag(flag).then(|| format_ident!("{flag}")));
    let alternate = attrs
        .take_value("alternate", "Unrouted")
        .and_then(|expression| Reference::parse(context, expression, scope));
    let bindings = Binding::parse_all(context, &mut attrs, scope);
    let arguments = attrs.take_pairs("args", quote!(argument));
    if attrs.finish() && !context.has_errors() {
        for (option, example) in [("name", "\"orders\""), ("kind", "topic")] {
            if attrs.find_option(option).is_none() {
                context.report_error(
                    &context.input.ident,
                    format_args!("an exchange requires `#[amqp({option} = {example})]`"),
                );
            }
        }
    }
    bindings.iter().for_each(|binding| binding.emit_checks(context, None));

    let (kind, routing) = kind.unwrap_or((quote!(Direct), quote!(Unknown)));
    let template = name.as_ref().map_or(quote!(""), |name| name.source.to_token_stream());
    let name = name.map_or(quote!("".into()), |name| name.to_cow());
    let (internal, has_sources, has_alternate) =
        (flags[2].is_some(), !bindings.is_empty(), alternate.is_some());
    let (flags, bind_calls) =
        (flags.iter().flatten(), bindings.iter().map(|binding| binding.to_call(context)));
    let alternate_value = alternate.iter().map(|alternate| alternate.to_exchange_name(context));
    let (fields, description, topology) =
        (scope.destructure_self(), context.extract_doc_comment(), create_local_ident("topology"));
    let exchange = context.generate_impl("Exchange", &[], quote! {
        const DESCRIPTOR: #krate::__private::ExchangeDescriptor = #krate::__private::ExchangeDescriptor {
            name: ::core::option::Option::Some(#template),
            routing: #krate::__private::Routing::#routing,
            internal: #internal,
            has_sources: #has_sources,
            has_alternate: #has_alternate,
        };

        fn spec(&self) -> #krate::ExchangeSpec {
            #fields
            #krate::ExchangeSpec::new(#krate::Exchange::name(self), #krate::ExchangeKind::#kind)
                #(.#flags())* #(.alternate(#alternate_value))* #(#bind_calls)* #arguments .description(#description)
        }

        #[inline]
        fn name(&self) -> ::std::borrow::Cow<'_, str> {
            #fields
            #name
        }
    });
    let dependencies = alternate.iter().chain(bindings.iter().map(|binding| &binding.source));
    let dependencies = dependencies.filter_map(|reference| reference.add_to_topology(context));
    let declare = context.generate_impl(
        "Declare",
        &[],
        quote! {
            type Output = ();

            fn add_to(&self, #topology: &mut #krate::Topology) {
                #fields
                if #krate::__private::add_exchange(#topology, self) {
                    #(#dependencies)*
                }
            }
        },
    );
    quote!(#exchange #declare)
}

/// Parses the `kind` option into the matching variants of `ExchangeKind` and `Routing`.
fn parse_kind(context: &Context<'_>, kind: &Expr) -> Option<(TokenStream, TokenStream)> {
    let (kind_name, is_string_literal) = match kind {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => (text.value(), true),
        other => (other.to_token_stream().to_string(), false),
    };
    match EXCHANGE_KINDS.iter().find(|(name, _)| *name == kind_name) {
        Some((_, variant)) => {
            let variant = format_ident!("{variant}").into_token_stream();
            Some((variant.clone(), variant))
        }
        None if is_string_literal => Some((quote!(Plugin(#kind_name.into())), quote!(Unknown))),
        None => {
            let hint = format_suggestion(&kind_name, &EXCHANGE_KINDS.map(|(name, _)| name));
            context.report_error(
                kind,
                format_args!("unknown exchange kind `{kind_name}` (a plugin's kind must be a string literal); {hint}"),
            );
            None
        }
    }
}
