//! References from one derived type to another exchange or queue.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, ExprLit, Lit, spanned::Spanned};

use crate::{
    context::{Context, Scope, create_local_ident},
    template::{Template, TemplateSource},
};

/// The value of an option that identifies an exchange or queue, such as `exchange = Orders`.
pub(crate) struct Reference {
    pub(crate) span: Span,
    /// An expression that borrows the referenced value or name.
    pub(crate) value: TokenStream,
    /// The referenced type, or `None` for a string literal, which is neither declared nor checked.
    pub(crate) ty: Option<TokenStream>,
    /// Whether `value` can be evaluated without the fields of the input type.
    pub(crate) is_constant: bool,
}

impl Reference {
    /// Parses `expression`: a unit struct, a field, a struct literal that may use fields, or a
    /// string literal.
    pub(crate) fn parse(context: &Context<'_>, expression: Expr, scope: Scope<'_>) -> Option<Self> {
        let span = expression.span();
        let (ty, is_constant) = match &expression {
            Expr::Lit(ExprLit { lit: Lit::Str(name), .. }) => {
                let name =
                    Template::parse(context, TemplateSource::Literal(name.clone()), scope).to_cow();
                return Some(Self { span, value: quote!(&*#name), ty: None, is_constant: false });
            }
            Expr::Path(path) => {
                match path.path.get_ident().and_then(|variable| scope.find_field_type(variable)) {
                    Some(ty) => (ty.to_token_stream(), false),
                    None => (path.to_token_stream(), true),
                }
            }
            Expr::Struct(literal) => (literal.path.to_token_stream(), false),
            Expr::Call(call) if is_tuple_struct(&call.func) => (call.func.to_token_stream(), false),
            _ => {
                let message =
                    "expected a derived type, a field, a struct literal or a string literal";
                context.report_error(expression, message);
                return None;
            }
        };
        Some(Self { span, value: quote_spanned!(span=> &#expression), ty: Some(ty), is_constant })
    }

    /// Generates an expression for the exchange name. The name is passed instead of the value,
    /// because a spec would add the value to the topology immediately, and types may refer to each
    /// other in a cycle.
    pub(crate) fn to_exchange_name(&self, context: &Context<'_>) -> TokenStream {
        let (krate, value) = (&context.krate, &self.value);
        if self.ty.is_some() { quote!(#krate::Exchange::name(#value)) } else { value.clone() }
    }

    /// Generates a statement that adds the referenced value to the topology, or `None` for a string
    /// literal.
    pub(crate) fn add_to_topology(&self, context: &Context<'_>) -> Option<TokenStream> {
        let (krate, value, topology) =
            (&context.krate, &self.value, create_local_ident("topology"));
        self.ty.as_ref().map(|_| quote!(#krate::Declare::add_to(#value, #topology);))
    }

    /// Generates a constant expression for the `ExchangeDescriptor` of the referenced exchange.
    pub(crate) fn to_exchange_descriptor(&self, context: &Context<'_>) -> TokenStream {
        let krate = &context.krate;
        match &self.ty {
            Some(ty) => quote!(<#ty as #krate::Exchange>::DESCRIPTOR),
            None => quote!(#krate::__private::ExchangeDescriptor::UNKNOWN),
        }
    }
}

fn is_tuple_struct(function: &Expr) -> bool {
    let Expr::Path(path) = function else { return false };
    path.path
        .segments
        .last()
        .is_some_and(|last_segment| last_segment.ident.to_string().starts_with(char::is_uppercase))
}
