//! Expands `#[derive(Queue)]`.
//!
//! Invariant: the generated `spec` calls only the public builder methods of `QueueSpec` to set
//! options, so a derived queue declares the same as the equivalent spec.

mod rules;
mod values;

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{LitStr, Type};

use crate::{
    attrs::Attrs,
    binding::Binding,
    context::{Context, create_local_ident},
    reference::Reference,
    template::Template,
    units,
};

/// The flag options. Each is also the name of a `QueueSpec` method.
const FLAGS: [&str; 8] = [
    "classic",
    "quorum",
    "stream",
    "exclusive",
    "auto_delete",
    "transient",
    "single_active_consumer",
    "default_delivery_limit",
];

/// Generates the `Queue` and `Declare` impls.
pub(crate) fn expand(context: &Context<'_>) -> TokenStream {
    let (krate, scope) = (&context.krate, context.get_struct_scope());
    Attrs::forbid_field_options(context, scope);
    let mut attrs = Attrs::from_attributes(context, &context.input.attrs);
    let name = attrs
        .take_value("name", "\"billing\"")
        .map(|name| Template::parse_name(context, name, scope));
    let server_named = attrs.take_flag("server_named").then(|| quote!(.exclusive()));
    let flags = FLAGS.map(|flag| attrs.take_flag(flag).then(|| format_ident!("{flag}")));
    let message: Option<Type> = attrs.take_value("message", "OrderCreated");
    let bindings = Binding::parse_all(context, &mut attrs, scope);
    let retry = attrs
        .take_list("retry", "\"1s\", \"10s\"")
        .map(|delays| expand_retry(context, &delays, name.as_ref()));
    let limits = values::parse_value_options(context, &mut attrs);
    let dead_letter = attrs
        .take_value("dead_letter", "DeadOrders")
        .and_then(|expression| Reference::parse(context, expression, scope));
    let dead_letter_key = attrs
        .take_value("dead_letter_key", "\"dead\"")
        .map(|key| Template::parse(context, key, scope));
    let arguments = attrs.take_pairs("args", quote!(argument));
    attrs.finish();
    rules::validate_options(context, &attrs);
    bindings.iter().for_each(|binding| binding.emit_checks(context, message.as_ref()));

    let name = name.map_or(quote!("".into()), |name| name.to_cow());
    let (flags, bind_calls) =
        (flags.iter().flatten(), bindings.iter().map(|binding| binding.to_call(context)));
    let (fields, description, topology) =
        (scope.destructure_self(), context.extract_doc_comment(), create_local_ident("topology"));
    let mut spec = quote! {
        #krate::QueueSpec::new(#krate::Queue::name(self))
            #server_named #(.#flags())* #retry #limits #(#bind_calls)* #arguments .description(#description)
    };
    if let Some(target @ Reference { value, ty, .. }) = &dead_letter {
        let exchange = target.to_exchange_name(context);
        let key = dead_letter_key.as_ref().map(Template::to_cow).into_iter();
        spec = match (ty, key.len()) {
            (Some(_), 0) => {
                quote!(#krate::__private::DeadLetterTarget::set_as_dead_letter_target(#value, #spec))
            }
            _ => quote!(#spec.dead_letter_exchange(#exchange) #(.dead_letter_key(#key))*),
        };
    }
    if let Some(message) = &message {
        spec = quote!(#krate::__private::set_message_type::<#message>(#spec));
    }
    let message_type = message.as_ref().map_or(quote!(#krate::Raw), |message| quote!(#message));
    let queue = context.generate_impl(
        "Queue",
        &[],
        quote! {
            type Message = #message_type;

            fn spec(&self) -> #krate::QueueSpec {
                #fields
                #spec
            }

            fn name(&self) -> ::std::borrow::Cow<'_, str> {
                #fields
                #name
            }
        },
    );
    let dependencies = dead_letter.iter().chain(bindings.iter().map(|binding| &binding.source));
    let (dependencies, message) =
        (dependencies.filter_map(|reference| reference.add_to_topology(context)), message.iter());
    let declare = context.generate_impl(
        "Declare",
        &[],
        quote! {
            type Output = #krate::DeclaredQueue<#message_type>;

            fn add_to(&self, #topology: &mut #krate::Topology) {
                #fields
                if #krate::__private::add_queue(#topology, #krate::Queue::spec(self)) {
                    #(#dependencies)*
                    #(<#message as #krate::Message>::add_exchanges(#topology);)*
                }
            }
        },
    );
    quote!(#queue #declare)
}

/// Generates the `.retry(...)` call, and checks the length of the retry and parked names.
fn expand_retry(context: &Context<'_>, delays: &[LitStr], name: Option<&Template>) -> TokenStream {
    let delays: Vec<_> =
        delays.iter().filter_map(|delay| units::parse_duration(context, delay)).collect();
    let format_delay = |delay| humantime::format_duration(delay).to_string().replace(' ', "");
    // Any delay also declares the exchange `NAME.retry.due`, whose suffix is longer than `1s`.
    let max_suffix_length = delays
        .iter()
        .map(|delay| ".retry.".len() + format_delay(*delay).len().max("due".len()))
        .max();
    if let Some(name) = name {
        name.check_length(
            context,
            max_suffix_length.unwrap_or(".parked".len()),
            "the longest retry or parked name derived from this name",
        );
    }
    let delays = delays.into_iter().map(units::quote_duration);
    quote!(.retry([#(#delays),*]))
}
