//! Expands `#[derive(Topology)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{Expr, spanned::Spanned};

use crate::{
    attrs::Attrs,
    context::{Context, create_local_ident},
};

/// Generates the `Declare` impl, which adds the included values and the fields that are not
/// skipped.
pub(crate) fn expand(context: &Context<'_>) -> TokenStream {
    let (krate, scope, topology) =
        (&context.krate, context.get_struct_scope(), create_local_ident("topology"));
    let mut attrs = Attrs::from_attributes(context, &context.input.attrs);
    let included: Vec<Expr> = attrs.take_list("include", "Billing, Shipping").unwrap_or_default();
    attrs.finish();
    let mut parts: Vec<TokenStream> =
        included.iter().map(|part| quote_spanned!(part.span()=> &#part)).collect();
    let mut bounds = Vec::new();
    for (_, variable, field) in scope.iterate_fields() {
        let mut attrs = Attrs::from_attributes(context, &field.attrs);
        if !attrs.take_flag("skip") {
            let ty = &field.ty;
            parts.push(quote!(#variable));
            bounds.push(quote!(#ty: #krate::Declare));
        }
        attrs.finish();
    }
    let fields = scope.destructure_self();
    context.generate_impl(
        "Declare",
        &bounds,
        quote! {
            type Output = ();

            fn add_to(&self, #topology: &mut #krate::Topology) {
                #fields
                #(#krate::Declare::add_to(#parts, #topology);)*
            }
        },
    )
}
