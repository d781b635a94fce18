//! The input of a derive, and the errors and compile-time checks that its expansion collects.

use std::{cell::RefCell, fmt::Display};

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Attribute, Data, DeriveInput, Expr, ExprLit, Fields, Lit, Member, Type};

/// The state of one derive expansion.
pub(crate) struct Context<'a> {
    pub(crate) input: &'a DeriveInput,
    /// The path of the `leveret` crate, under the name that the user's manifest assigns to it.
    pub(crate) krate: TokenStream,
    errors: RefCell<Vec<syn::Error>>,
    checks: RefCell<Vec<TokenStream>>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(input: &'a DeriveInput) -> Self {
        let name = match crate_name("leveret") {
            Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
            _ => format_ident!("leveret"),
        };
        Self {
            input,
            krate: quote!(::#name),
            errors: RefCell::default(),
            checks: RefCell::default(),
        }
    }

    /// Records a compile error with `message` at the span of `tokens`.
    pub(crate) fn report_error(&self, tokens: impl ToTokens, message: impl Display) {
        self.errors.borrow_mut().push(syn::Error::new_spanned(tokens, message));
    }

    /// Returns the value of `result`, or records its error and returns `None`.
    pub(crate) fn ok_or_report<T>(&self, result: syn::Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.borrow_mut().push(error)).ok()
    }

    pub(crate) fn has_errors(&self) -> bool {
        !self.errors.borrow().is_empty()
    }

    /// Emits a constant that fails to compile with `message` at `span` if `condition` is true. This
    /// is for conditions that depend on another type, which only the compiler can evaluate.
    pub(crate) fn emit_const_check(
        &self,
        condition: TokenStream,
        span: Span,
        message: impl Display,
    ) {
        // A free constant cannot refer to the type's generic parameters, so such a check is
        // skipped.
        let generics = &self.input.generics;
        let parameters = generics
            .type_params()
            .map(|parameter| &parameter.ident)
            .chain(generics.const_params().map(|parameter| &parameter.ident));
        if parameters
            .chain(generics.lifetimes().map(|parameter| &parameter.lifetime.ident))
            .any(|name| contains_identifier(condition.clone(), name))
        {
            return;
        }
        let message = message.to_string();
        let panic_call = quote_spanned!(span=> ::core::panic!("{}", #message));
        self.checks.borrow_mut().push(quote!(const _: () = if #condition { #panic_call };));
    }

    /// Returns the recorded errors, `impls`, and the compile-time checks if there are no errors.
    pub(crate) fn finish(self, impls: TokenStream) -> TokenStream {
        let should_emit_checks = !self.has_errors();
        let checks = self.checks.into_inner().into_iter().filter(|_| should_emit_checks);
        let errors = self.errors.into_inner().into_iter().map(syn::Error::into_compile_error);
        quote!(#(#errors)* #impls #(#checks)*)
    }

    /// Generates `impl leveret::NAME for Type { items }`. Each of `bounds` is higher-ranked
    /// (`for<'_>`), so an unsatisfiable bound is not an error: the type then does not implement the
    /// trait.
    pub(crate) fn generate_impl(
        &self,
        name: &str,
        bounds: &[TokenStream],
        items: TokenStream,
    ) -> TokenStream {
        let (krate, name, ident) = (&self.krate, format_ident!("{name}"), &self.input.ident);
        let (parameters, arguments, predicates) = self.input.generics.split_for_impl();
        let predicates = predicates.into_iter().flat_map(|clause| &clause.predicates);
        quote! {
            #[automatically_derived]
            #[allow(unused_variables)]
            impl #parameters #krate::#name for #ident #arguments where #(#predicates,)* #(for<'unused> #bounds,)* {
                #items
            }
        }
    }

    /// Returns the fields of the input struct. Reports an error if the input is an enum or a union.
    pub(crate) fn get_struct_scope(&self) -> Scope<'a> {
        match &self.input.data {
            Data::Struct(data) => Scope(&data.fields),
            _ => {
                self.report_error(&self.input.ident, "this derive macro supports only structs");
                Scope(&Fields::Unit)
            }
        }
    }

    /// Returns the doc comment of the input type.
    pub(crate) fn extract_doc_comment(&self) -> String {
        let extract_line =
            |attribute: &Attribute| match &attribute.meta.require_name_value().ok()?.value {
                Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
                    Some(text.value().trim().to_owned())
                }
                _ => None,
            };
        let docs = self.input.attrs.iter().filter(|attribute| attribute.path().is_ident("doc"));
        docs.filter_map(extract_line).collect::<Vec<_>>().join("\n")
    }
}

/// Whether `tokens` contain the identifier `name`, at any depth.
fn contains_identifier(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => contains_identifier(group.stream(), name),
        _ => false,
    })
}

/// Creates a hygienic identifier for a generated variable, which cannot collide with a field name.
pub(crate) fn create_local_ident(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// The fields that templates and expressions may use. Generated code binds a reference to each
/// field to a variable.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a>(pub(crate) &'a Fields);

impl<'a> Scope<'a> {
    /// Yields each field's name in templates, its variable, and its definition.
    pub(crate) fn iterate_fields(self) -> impl Iterator<Item = (String, Ident, &'a syn::Field)> {
        self.0.members().zip(self.0).map(|(member, field)| match member {
            Member::Named(ident) => (syn::ext::IdentExt::unraw(&ident).to_string(), ident, field),
            Member::Unnamed(index) => (
                index.index.to_string(),
                create_local_ident(&format!("field{}", index.index)),
                field,
            ),
        })
    }

    pub(crate) fn find_field_type(self, variable: &Ident) -> Option<&'a Type> {
        self.iterate_fields().find(|(_, ident, _)| ident == variable).map(|(_, _, field)| &field.ty)
    }

    /// Generates the part of a pattern that follows `Self` or a variant's path and binds every
    /// field.
    pub(crate) fn to_pattern(self) -> TokenStream {
        let variables = self.iterate_fields().map(|(_, variable, _)| variable);
        match self.0 {
            Fields::Named(_) => quote!({ #(#variables),* }),
            Fields::Unnamed(_) => quote!((#(#variables),*)),
            Fields::Unit => quote!(),
        }
    }

    /// Generates a statement that destructures `self` into one variable for each field.
    pub(crate) fn destructure_self(self) -> TokenStream {
        let pattern = self.to_pattern();
        if self.0.is_empty() { quote!() } else { quote!(let Self #pattern = self;) }
    }
}

/// Returns a hint that names the entry of `choices` that is most similar to `unknown_name`, or that
/// lists all `choices` if none is similar.
pub(crate) fn format_suggestion(unknown_name: &str, choices: &[impl AsRef<str>]) -> String {
    let scored_choices = choices
        .iter()
        .map(|choice| (strsim::jaro_winkler(unknown_name, choice.as_ref()), choice.as_ref()));
    let find_by_suffix = || {
        choices
            .iter()
            .map(AsRef::as_ref)
            .find(|choice| choice.ends_with(&format!("_{unknown_name}")))
    };
    match scored_choices
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .filter(|(score, _)| *score > 0.8)
        .map(|best| best.1)
        .or_else(find_by_suffix)
    {
        Some(choice) => format!("did you mean `{choice}`?"),
        None if choices.is_empty() => "no names are valid here".to_owned(),
        None => {
            let quoted_choices: Vec<String> =
                choices.iter().map(|choice| format!("`{}`", choice.as_ref())).collect();
            format!("expected {}", quoted_choices.join(", "))
        }
    }
}
