//! Expands `#[derive(Message)]`.
//!
//! Invariant: the generated `decode` checks the message's type before it decodes the payload.

mod codec;
mod properties;
mod single;
mod variants;

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Data, LitStr};

use crate::{
    attrs::Attrs,
    context::{Context, create_local_ident},
};

/// The generated bodies of the items of `impl Message`, and of the other impls.
struct MessageImplParts {
    descriptor: TokenStream,
    decode: MethodBody,
    /// Whether the type check must be generated before `decode`, which does not include one.
    needs_type_check: bool,
    /// The body of `Encode::encode`, or `None` for a message without a destination.
    encode: Option<MethodBody>,
    add_exchanges: TokenStream,
    /// The `Request` impl, if the `reply` option is present.
    request: Option<TokenStream>,
}

/// The body of a generated `encode` or `decode` method, and the bounds that its impl requires.
struct MethodBody {
    body: TokenStream,
    bounds: Vec<TokenStream>,
}

/// Generates the `Message` impl and, where the options allow, the `Encode` and `Request` impls.
pub(crate) fn expand(context: &Context<'_>) -> TokenStream {
    let mut attrs = Attrs::from_attributes(context, &context.input.attrs);
    let type_header = attrs.take_value::<LitStr>("type_header", "\"task\"");
    let MessageImplParts {
        mut descriptor,
        mut decode,
        needs_type_check,
        mut encode,
        add_exchanges,
        request,
    } = match &context.input.data {
        Data::Enum(data) if attrs.is_empty() => {
            variants::expand(context, data, type_header.as_ref())
        }
        _ => single::expand(context, attrs, type_header.as_ref()),
    };
    let (krate, publish, envelope, topology) = (
        &context.krate,
        create_local_ident("publish"),
        create_local_ident("envelope"),
        create_local_ident("topology"),
    );
    if context.has_errors() {
        descriptor = quote!(#krate::__private::MessageDescriptor::UNKNOWN);
        decode =
            MethodBody { body: quote!(::core::result::Result::Err("".into())), bounds: Vec::new() };
        encode = Some(MethodBody { body: quote!(#publish), bounds: Vec::new() });
    }
    let MethodBody { body, mut bounds } = decode;
    bounds.push(quote!(Self: ::core::marker::Send + 'static));
    if let Some(name) = type_header {
        descriptor = quote!(#krate::__private::MessageDescriptor { type_header: ::core::option::Option::Some(#name), ..#descriptor });
    }
    let type_check = needs_type_check
        .then(|| quote!(#krate::__private::check_message_type::<Self>(#envelope)?;));
    let message = context.generate_impl("Message", &bounds, quote! {
        const DESCRIPTOR: #krate::__private::MessageDescriptor = #descriptor;

        #[inline]
        fn decode(#envelope: &#krate::Envelope) -> ::core::result::Result<Self, #krate::BoxError> {
            #type_check
            <Self as #krate::Message>::decode_payload(#envelope)
        }

        #[inline]
        fn decode_payload(#envelope: &#krate::Envelope) -> ::core::result::Result<Self, #krate::BoxError> {
            #body
        }

        fn add_exchanges(#topology: &mut #krate::Topology) {
            #add_exchanges
        }
    });
    let encode = encode.map(|MethodBody { body, bounds }| context.generate_impl("Encode", &bounds, quote! {
        #[inline]
        fn encode<'publish>(&'publish self, #publish: #krate::Publish<'publish>) -> #krate::Publish<'publish> {
            #body
        }
    }));
    quote!(#message #encode #request)
}

/// Takes the option `aliases("a", "b")` from `attrs`.
fn parse_aliases(attrs: &mut Attrs<'_>) -> Vec<LitStr> {
    attrs.take_list("aliases", "\"OrderPlaced\"").unwrap_or_default()
}

/// Wraps the expression `publish` so that it also sets `type_header`, to `alias` or the type name.
fn add_type_header(
    context: &Context<'_>,
    publish: TokenStream,
    type_header: Option<&LitStr>,
    alias: Option<&LitStr>,
) -> TokenStream {
    let (krate, Some(name)) = (&context.krate, type_header) else { return publish };
    let alias = match alias {
        Some(alias) => quote!(::core::option::Option::Some(#alias)),
        None => quote!(::core::option::Option::None),
    };
    quote!(#krate::__private::set_type_header(#publish, #name, #alias))
}
