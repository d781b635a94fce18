//! Parses the codec options of a message, and generates its encoding and decoding expressions.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Data, Type};

use super::MethodBody;
use crate::{
    attrs::Attrs,
    context::{Context, create_local_ident},
};

/// The codec of a message, and the expressions that call the codec.
pub(super) struct CodecExpansion {
    pub(super) codec: TokenStream,
    pub(super) content_type: TokenStream,
    pub(super) encode: MethodBody,
    pub(super) decode: MethodBody,
}

impl CodecExpansion {
    pub(super) fn parse(context: &Context<'_>, attrs: &mut Attrs<'_>) -> Self {
        let krate = &context.krate;
        for (first, second) in [("text", "bytes"), ("text", "codec"), ("bytes", "codec")] {
            attrs.forbid_combination(first, second, "a message has one encoding");
        }
        match (
            attrs.take_flag("text"),
            attrs.take_flag("bytes"),
            attrs.take_value::<Type>("codec", "MyCodec"),
        ) {
            (true, ..) => Self::with_codec(context, quote!(#krate::codec::PlainText), true),
            (_, true, _) => Self::with_codec(context, quote!(#krate::codec::Binary), true),
            (.., Some(codec)) => Self::with_codec(context, quote!(#codec), false),
            _ => Self::with_json(context),
        }
    }

    /// Uses JSON through separate functions, so that encoding requires only `Serialize` and
    /// decoding requires only `Deserialize`.
    fn with_json(context: &Context<'_>) -> Self {
        let (krate, envelope) = (&context.krate, create_local_ident("envelope"));
        Self {
            codec: quote!(#krate::codec::Json),
            content_type: quote!(#krate::__private::JSON),
            encode: MethodBody {
                body: quote!(#krate::__private::to_json(self)),
                bounds: vec![quote!(Self: #krate::__private::Serialize)],
            },
            decode: MethodBody {
                body: quote!(#krate::__private::from_json(#envelope.body())),
                bounds: vec![quote!(Self: #krate::__private::DeserializeOwned)],
            },
        }
    }

    /// Uses `codec`. If `unwraps_single_field` is true and the input is a struct with one field,
    /// the codec is applied to that field.
    fn with_codec(context: &Context<'_>, codec: TokenStream, unwraps_single_field: bool) -> Self {
        let (krate, envelope) = (&context.krate, create_local_ident("envelope"));
        let only_field = match &context.input.data {
            Data::Struct(data) if unwraps_single_field && data.fields.len() == 1 => {
                data.fields.members().zip(&data.fields).next()
            }
            _ => None,
        };
        let (payload_type, payload, wrap_in_struct) = match only_field {
            Some((member, syn::Field { ty, .. })) => {
                (quote!(#ty), quote!(&self.#member), quote!(.map(|value| Self { #member: value })))
            }
            None => (quote!(Self), quote!(self), quote!()),
        };
        let codec_impl = quote!(<#codec as #krate::Codec<#payload_type>>);
        let bounds = vec![quote!(#codec: #krate::Codec<#payload_type>)];
        Self {
            content_type: quote!(#codec_impl::CONTENT_TYPE),
            encode: MethodBody {
                body: quote!(#codec_impl::encode(#payload)),
                bounds: bounds.clone(),
            },
            decode: MethodBody {
                body: quote!(#codec_impl::decode(#envelope.body()) #wrap_in_struct),
                bounds,
            },
            codec,
        }
    }
}
