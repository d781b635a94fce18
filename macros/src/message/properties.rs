//! Expands the field options that also send a field as a property or header.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{LitStr, Type, spanned::Spanned};

use crate::{
    attrs::Attrs,
    context::{Context, Scope, create_local_ident},
};

/// Generates one statement for each property or header. Each statement rebinds `publish`.
pub(super) fn expand(context: &Context<'_>, scope: Scope<'_>) -> TokenStream {
    let (krate, publish) = (&context.krate, create_local_ident("publish"));
    let (mut statements, mut assigned_targets) = (TokenStream::new(), Vec::new());
    for (name, variable, field) in scope.iterate_fields() {
        let mut attrs = Attrs::from_attributes(context, &field.attrs);
        let span = field.ty.span();
        let mut assignments = Vec::new();
        for (option, setter_call) in [
            (
                "message_id",
                quote_spanned!(span=> #krate::__private::set_message_id(#publish, #variable)),
            ),
            (
                "correlation_id",
                quote_spanned!(span=> #krate::__private::set_correlation_id(#publish, #variable)),
            ),
            (
                "priority",
                quote_spanned!(span=> #krate::__private::set_priority(#publish, #variable)),
            ),
        ] {
            if attrs.take_flag(option) {
                assignments.push((option, format!("`{option}`"), setter_call));
            }
        }
        if let Some(header) = attrs.take_flag_or_value::<LitStr>("header", "\"x-tenant\"") {
            let header = header.map_or(name, |header| header.value());
            assignments.push((
                "header",
                format!("the header \"{header}\""),
                quote_spanned!(span=> { #[allow(unused_imports)] use #krate::__private::HeaderAsText as _; #krate::__private::Header(#variable).set_header(#publish, #header) }),
            ));
        }
        attrs.finish();
        for (option, target, setter_call) in assignments {
            if assigned_targets.contains(&target) {
                context.report_error(
                    attrs.find_option(option),
                    format_args!("another field already sets {target}"),
                );
            }
            assigned_targets.push(target);
            statements.extend(match is_option(&field.ty) {
                true => quote! {
                    let #publish = match #variable {
                        ::core::option::Option::Some(#variable) => #setter_call,
                        ::core::option::Option::None => #publish,
                    };
                },
                false => quote!(let #publish = #setter_call;),
            });
        }
    }
    statements
}

fn is_option(ty: &Type) -> bool {
    matches!(ty, Type::Path(path) if path.path.segments.last().is_some_and(|last_segment| last_segment.ident == "Option"))
}
