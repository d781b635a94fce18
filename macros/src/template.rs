//! Templates for names and keys, which interpolate `{field}` placeholders.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    LitStr, Path,
    parse::{Parse, ParseStream},
    spanned::Spanned,
};

use crate::context::{Context, Scope, format_suggestion};

/// The maximum length of an AMQP short string.
const MAX_SHORT_STRING_BYTES: usize = 255;

/// The source of a template: a string literal, or the path of a `&str` constant, which is not
/// interpolated.
#[derive(Clone)]
pub(crate) enum TemplateSource {
    Literal(LitStr),
    Constant(Path),
}

impl Parse for TemplateSource {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        if input.peek(LitStr) {
            return input.parse().map(Self::Literal);
        }
        let path: Path = input.parse()?;
        // A path with lower-case letters is more likely a name with missing quotes than a constant.
        let is_constant = path.segments.last().is_some_and(|last_segment| {
            !last_segment.ident.to_string().contains(char::is_lowercase)
        });
        if is_constant {
            Ok(Self::Constant(path))
        } else {
            Err(input.error("expected a string literal or the path of an upper-case constant"))
        }
    }
}

impl ToTokens for TemplateSource {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        match self {
            Self::Literal(literal) => literal.to_tokens(tokens),
            Self::Constant(path) => path.to_tokens(tokens),
        }
    }
}

/// A segment of a template: literal text, or a field's name and variable.
enum KeyPart {
    Text(String),
    Field(String, Ident),
}

/// A parsed name or key template.
pub(crate) struct Template {
    pub(crate) source: TemplateSource,
    /// The segments of the template. Empty if `source` is a constant.
    parts: Vec<KeyPart>,
}

impl Template {
    /// Parses `source`, and reports unknown fields, unmatched braces and excessive length.
    pub(crate) fn parse(context: &Context<'_>, source: TemplateSource, scope: Scope<'_>) -> Self {
        let TemplateSource::Literal(literal) = &source else {
            return Self { source, parts: Vec::new() };
        };
        let (text, mut parts) = (literal.value(), Vec::new());
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('{')
            && let Some((name, after)) = after.split_once('}')
        {
            parts.push(KeyPart::Text(before.to_owned()));
            match scope.iterate_fields().find(|(field, ..)| field == name) {
                Some((name, variable, _)) => parts.push(KeyPart::Field(name, variable)),
                None => {
                    let fields: Vec<String> =
                        scope.iterate_fields().map(|(name, ..)| name).collect();
                    let (type_name, hint) =
                        (&context.input.ident, format_suggestion(name, &fields));
                    context.report_error(
                        literal,
                        format_args!("`{type_name}` has no field `{name}`; {hint}"),
                    );
                }
            }
            rest = after;
        }
        parts.push(KeyPart::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, KeyPart::Text(text) if text.is_empty()));

        let template = Self { source, parts };
        if template.iterate_literal_parts().any(|text| text.contains(['{', '}'])) {
            context.report_error(
                &template.source,
                "the template has an unmatched brace; write a field as `{name}`",
            );
        }
        template.check_length(context, 0, "the name or key");
        template
    }

    /// Parses the name of an exchange or queue to declare, which must not be empty or reserved.
    pub(crate) fn parse_name(
        context: &Context<'_>,
        source: TemplateSource,
        scope: Scope<'_>,
    ) -> Self {
        let name = Self::parse(context, source, scope);
        match name.get_literal_value().as_deref() {
            Some("") => context.report_error(&name.source, "`name` must not be empty"),
            Some(text) if text.starts_with("amq.") => context.report_error(
                &name.source,
                "names that begin with `amq.` are reserved by the broker; to use a predeclared exchange, write `exchange = \"amq.topic\"`",
            ),
            _ => {}
        }
        name
    }

    fn get_literal_value(&self) -> Option<String> {
        match &self.source {
            TemplateSource::Literal(literal) => Some(literal.value()),
            TemplateSource::Constant(_) => None,
        }
    }

    fn iterate_literal_parts(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| {
            if let KeyPart::Text(text) = part { Some(text.as_str()) } else { None }
        })
    }

    /// Reports an error if the literal text plus `suffix_length` bytes exceeds the AMQP limit.
    /// `subject` names the resulting string in the error message.
    pub(crate) fn check_length(&self, context: &Context<'_>, suffix_length: usize, subject: &str) {
        let literal_length = self.iterate_literal_parts().map(str::len).sum::<usize>();
        if literal_length + suffix_length > MAX_SHORT_STRING_BYTES
            && (suffix_length == 0 || literal_length <= MAX_SHORT_STRING_BYTES)
        {
            let total_length = literal_length + suffix_length;
            context.report_error(
                &self.source,
                format_args!("{subject} is {total_length} bytes long, but AMQP allows at most {MAX_SHORT_STRING_BYTES} bytes"),
            );
        }
    }

    pub(crate) fn has_wildcards(&self) -> bool {
        self.get_literal_value()
            .is_some_and(|text| text.split('.').any(|word| word == "*" || word == "#"))
    }

    /// Generates an expression of type `Cow<str>` that renders the template.
    pub(crate) fn to_cow(&self) -> TokenStream {
        let source = &self.source;
        if self.iterate_literal_parts().count() == self.parts.len() {
            return quote!(::std::borrow::Cow::Borrowed(#source));
        }
        let segments = self.parts.iter().map(|part| match part {
            KeyPart::Text(text) => quote!(#text),
            KeyPart::Field(_, variable) => quote!(&::std::string::ToString::to_string(#variable)),
        });
        quote!(::std::borrow::Cow::<str>::Owned(<[&str]>::concat(&[#(#segments),*])))
    }

    /// Generates an expression of type `&[KeyPart]`.
    pub(crate) fn to_parts(&self, context: &Context<'_>) -> TokenStream {
        let krate = &context.krate;
        if let TemplateSource::Constant(path) = &self.source {
            return quote!(&[#krate::__private::KeyPart::Text(#path)]);
        }
        let parts = self.parts.iter().map(|part| match part {
            KeyPart::Text(text) => quote!(#krate::__private::KeyPart::Text(#text)),
            KeyPart::Field(name, variable) => {
                quote_spanned!(self.source.span()=> #krate::__private::KeyPart::Field(#name, #variable))
            }
        });
        quote!(&[#(#parts),*])
    }
}
