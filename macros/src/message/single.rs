//! Expands `#[derive(Message)]` for a struct, or for an enum that is encoded as one message.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Data, Expr, LitStr, Type};

use super::{
    MessageImplParts, MethodBody, add_type_header, codec::CodecExpansion, parse_aliases, properties,
};
use crate::{
    attrs::Attrs,
    context::{Context, Scope, create_local_ident},
    reference::Reference,
    template::{Template, TemplateSource},
};

/// The destination options of the type. Each variant of an enum resolves them with its own fields.
struct DestinationOptions {
    exchange: Option<Expr>,
    queue: Option<Expr>,
    key: Option<TemplateSource>,
}

/// A struct or an enum variant, which becomes one match arm in `encode`.
struct Case<'a> {
    path: TokenStream,
    scope: Scope<'a>,
    key: Option<TemplateSource>,
}

pub(super) fn expand(
    context: &Context<'_>,
    mut attrs: Attrs<'_>,
    type_header: Option<&LitStr>,
) -> MessageImplParts {
    let (krate, ident) = (&context.krate, &context.input.ident);
    let destination = DestinationOptions {
        exchange: attrs.take_value("exchange", "Orders"),
        queue: attrs.take_value("queue", "Billing"),
        key: attrs.take_value("routing_key", "\"order.{region}.created\""),
    };
    let message_type = attrs.take_value::<LitStr>("message_type", "\"order.created\"");
    let has_explicit_name = message_type.is_some();
    let type_name = message_type.map_or(ident.to_string(), |literal| literal.value());
    let aliases = parse_aliases(&mut attrs);
    let reply: Option<Type> = attrs.take_value("reply", "Price");
    let codec_expansion = CodecExpansion::parse(context, &mut attrs);
    attrs.finish();
    attrs.forbid_combination("exchange", "queue", "a message has one destination");
    attrs.forbid_combination("queue", "routing_key", "the routing key is the queue name");

    let publish = create_local_ident("publish");
    let cases = collect_cases(context);
    let has_destination = destination.exchange.is_some()
        || destination.queue.is_some()
        || destination.key.is_some()
        || reply.is_some()
        || cases.iter().any(|case| case.key.is_some());
    let content_type = &codec_expansion.content_type;

    let (mut arms, mut descriptors, mut add_exchanges) =
        (Vec::new(), Vec::new(), TokenStream::new());
    for (index, case) in cases.into_iter().enumerate() {
        let Route { statements, exchange_descriptor, key, exchange } = match has_destination {
            true => resolve_route(context, &destination, &case, &type_name, index == 0),
            false => Route {
                statements: quote!(),
                exchange_descriptor: quote!(#krate::__private::ExchangeDescriptor::UNKNOWN),
                key: quote!(""),
                exchange: None,
            },
        };
        let (path, pattern, properties) =
            (&case.path, case.scope.to_pattern(), properties::expand(context, case.scope));
        arms.push(quote!(#path #pattern => { #statements #properties #publish }));
        let description = context.extract_doc_comment();
        descriptors.push(quote!(#krate::__private::MessageDescriptor {
            name: #type_name,
            description: #description,
            content_type: #content_type,
            exchange: #exchange_descriptor,
            key: #key,
            ..#krate::__private::MessageDescriptor::UNKNOWN
        }));
        add_exchanges.extend(
            exchange
                .filter(|reference| reference.is_constant && index == 0)
                .and_then(|reference| reference.add_to_topology(context)),
        );
    }
    let (codec, encoded, decoded) =
        (&codec_expansion.codec, &codec_expansion.encode.body, &codec_expansion.decode.body);
    let with_body =
        quote!(#krate::__private::set_body(#publish, #type_name, #content_type, #encoded));
    let with_body = add_type_header(context, with_body, type_header, None);
    MessageImplParts {
        descriptor: quote!(#krate::__private::MessageDescriptor {
            name: #type_name,
            has_explicit_name: #has_explicit_name,
            aliases: &[#(#aliases),*],
            variants: &[#(#descriptors),*],
            ..#krate::__private::MessageDescriptor::UNKNOWN
        }),
        needs_type_check: true,
        decode: MethodBody { body: decoded.clone(), bounds: codec_expansion.decode.bounds },
        encode: has_destination.then_some(MethodBody {
            body: quote! {
                let #publish = match self { #(#arms)* };
                #with_body
            },
            bounds: codec_expansion.encode.bounds,
        }),
        add_exchanges,
        request: reply.map(|reply| {
            let bounds = [
                quote!(Self: #krate::Message + #krate::Encode + ::core::marker::Sync),
                quote!(#codec: #krate::Codec<#reply>),
                quote!(#reply: ::core::marker::Send + 'static),
            ];
            context.generate_impl(
                "Request",
                &bounds,
                quote!(type Reply = #reply; type ReplyCodec = #codec;),
            )
        }),
    }
}

/// Returns one case for a struct, or one case for each variant of an enum.
fn collect_cases<'a>(context: &Context<'a>) -> Vec<Case<'a>> {
    let Data::Enum(data) = &context.input.data else {
        return vec![Case { path: quote!(Self), scope: context.get_struct_scope(), key: None }];
    };
    let create_case = |variant: &'a syn::Variant| {
        let mut attrs = Attrs::from_attributes(context, &variant.attrs);
        let (name, key) =
            (&variant.ident, attrs.take_value("routing_key", "\"order.{region}.created\""));
        attrs.finish();
        Case { path: quote!(Self::#name), scope: Scope(&variant.fields), key }
    };
    data.variants.iter().map(create_case).collect()
}

/// The resolved destination of one case.
struct Route {
    /// The statements that set the destination. Each statement rebinds `publish`.
    statements: TokenStream,
    exchange_descriptor: TokenStream,
    key: TokenStream,
    exchange: Option<Reference>,
}

/// Resolves `destination` for `case`. The compile-time checks are emitted only if `is_first_case`
/// is true, so that an enum reports each error once.
fn resolve_route(
    context: &Context<'_>,
    destination: &DestinationOptions,
    case: &Case<'_>,
    type_name: &str,
    is_first_case: bool,
) -> Route {
    let (krate, publish) = (&context.krate, create_local_ident("publish"));
    let parse_reference =
        |expression: &Option<Expr>| Reference::parse(context, expression.clone()?, case.scope);
    let default_exchange = quote!(#krate::__private::ExchangeDescriptor::DEFAULT_EXCHANGE);
    // A string literal is wrapped in a spec, so that the name is prefixed as it is in a binding.
    if let Some(Reference { value, ty, span, .. }) = parse_reference(&destination.queue) {
        if let Some(ty) = ty.as_ref().filter(|_| is_first_case) {
            let queue_message_descriptor = quote!(<<#ty as #krate::Queue>::Message as #krate::bounds::Content>::CONTENT_DESCRIPTOR);
            let error_message = format!(
                "`{ty}` carries another message type; send this message to another queue, or set the queue's `message` to an enum of both types"
            );
            context.emit_const_check(
                quote!(!#queue_message_descriptor.includes(#type_name)),
                span,
                error_message,
            );
        }
        let value = if ty.is_some() { value } else { quote!(#krate::QueueSpec::new(#value)) };
        let statements = quote!(let #publish = #publish.queue(#value););
        return Route {
            statements,
            exchange_descriptor: default_exchange,
            key: quote!(#krate::__private::MessageDescriptor::QUEUE_KEY),
            exchange: None,
        };
    }
    let key = case
        .key
        .as_ref()
        .or(destination.key.as_ref())
        .map(|key| Template::parse(context, key.clone(), case.scope));
    if let Some(key) = key.as_ref().filter(|key| key.has_wildcards()) {
        context.report_error(
            &key.source,
            "`*` and `#` are wildcards only in a binding; write a field as `{name}`",
        );
    }
    let exchange = parse_reference(&destination.exchange);
    let mut statements = TokenStream::new();
    match &exchange {
        Some(exchange @ Reference { value, ty, span, .. }) => {
            let value = if ty.is_some() {
                value.clone()
            } else {
                quote!(#krate::ExchangeSpec::direct(#value))
            };
            statements.extend(quote!(let #publish = #publish.exchange(#value);));
            if let Some(ty) = ty.as_ref().filter(|_| is_first_case) {
                let exchange_descriptor = exchange.to_exchange_descriptor(context);
                let error_message = format!(
                    "`{ty}` is internal, so clients cannot publish to it; publish to one of its source exchanges"
                );
                context.emit_const_check(
                    quote!(#exchange_descriptor.internal),
                    *span,
                    error_message,
                );
                if key.is_none() {
                    let error_message = format!(
                        "`{ty}` routes by key; add `routing_key = \"...\"`, which may be empty"
                    );
                    context.emit_const_check(
                        quote!(#exchange_descriptor.routes_by_key()),
                        *span,
                        error_message,
                    );
                }
            }
        }
        None if key.is_none() && !context.has_errors() => {
            context.report_error(&context.input.ident, "a message requires `#[amqp(exchange = Type)]`, `queue = Type` or `routing_key = \"...\"`");
        }
        None => {}
    }
    if let Some(parts) = key.as_ref().map(|key| key.to_parts(context)) {
        statements
            .extend(quote!(let #publish = #krate::__private::set_routing_key(#publish, #parts);));
    }
    Route {
        statements,
        exchange_descriptor: exchange
            .as_ref()
            .map_or(default_exchange, |exchange| exchange.to_exchange_descriptor(context)),
        key: key.map_or(quote!(""), |key| key.source.into_token_stream()),
        exchange,
    }
}
