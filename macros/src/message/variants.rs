//! Expands `#[derive(Message)]` for an enum whose variants each hold one message.

use quote::quote;
use syn::{DataEnum, Fields, LitStr};

use super::{MessageImplParts, MethodBody, add_type_header, parse_aliases};
use crate::{
    attrs::Attrs,
    context::{Context, Scope, create_local_ident},
};

pub(super) fn expand(
    context: &Context<'_>,
    data: &DataEnum,
    type_header: Option<&LitStr>,
) -> MessageImplParts {
    let (mut names, mut types, mut aliases) = (Vec::new(), Vec::new(), Vec::new());
    for variant in &data.variants {
        let mut attrs = Attrs::from_attributes(context, &variant.attrs);
        let variant_aliases = parse_aliases(&mut attrs);
        match &variant.fields {
            Fields::Unnamed(fields) if fields.unnamed.len() == 1 && attrs.is_empty() => {
                Attrs::forbid_field_options(context, Scope(&variant.fields));
                aliases.push(variant_aliases);
                names.push(&variant.ident);
                types.push(&fields.unnamed[0].ty);
            }
            _ => context.report_error(
                &variant.ident,
                "each variant must hold one message, as in `Created(OrderCreated)`, unless the enum has its own `#[amqp(exchange = ...)]`",
            ),
        }
    }
    if data.variants.is_empty() {
        context.report_error(
            &context.input.ident,
            "an enum of messages requires at least one variant",
        );
    }
    let krate = &context.krate;
    let [publish, envelope, topology, variant_message] =
        ["publish", "envelope", "topology", "variant_message"].map(create_local_ident);
    let encoders = aliases.iter().map(|aliases| {
        let encoded = quote!(#krate::Encode::encode(#variant_message, #publish));
        add_type_header(context, encoded, type_header, aliases.first())
    });
    MessageImplParts {
        needs_type_check: false,
        descriptor: quote!(#krate::__private::MessageDescriptor {
            variants: &[#(#krate::__private::MessageDescriptor {
                aliases: &[#(#aliases),*],
                variants: &[<#types as #krate::Message>::DESCRIPTOR],
                ..#krate::__private::MessageDescriptor::UNKNOWN
            }),*],
            ..#krate::__private::MessageDescriptor::UNKNOWN
        }),
        decode: MethodBody {
            body: quote!(#krate::__private::decode_variant(#envelope, &[
                #(|#envelope| <#types as #krate::Message>::decode_payload(#envelope).map(Self::#names)),*
            ])),
            bounds: types.iter().map(|ty| quote!(#ty: #krate::Message)).collect(),
        },
        encode: Some(MethodBody {
            body: quote!(match self { #(Self::#names(#variant_message) => #encoders,)* }),
            bounds: types.iter().map(|ty| quote!(#ty: #krate::Encode)).collect(),
        }),
        add_exchanges: quote!(#(<#types as #krate::Message>::add_exchanges(#topology);)*),
        request: None,
    }
}
