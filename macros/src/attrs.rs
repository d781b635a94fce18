//! Parses `#[amqp(...)]` attributes. Each derive takes the options that it supports, and the
//! remaining options are reported as errors.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Attribute, Expr, LitStr, Token, Type,
    ext::IdentExt,
    parenthesized,
    parse::{Parse, ParseStream, Parser},
    punctuated::Punctuated,
    token::Paren,
};

use crate::context::{Context, Scope, format_suggestion};

/// The syntax of an option: `name`, `name = value` or `name(...)`.
enum OptionSyntax {
    Flag,
    Value(TokenStream),
    List(TokenStream),
}

/// One option of an `#[amqp(...)]` attribute.
struct AttributeOption {
    name: Ident,
    syntax: OptionSyntax,
}

impl Parse for AttributeOption {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let name = Ident::parse_any(input)?;
        let syntax = if input.parse::<Option<Token![=]>>()?.is_some() {
            // The commas and angle brackets of a generic type do not parse as an expression.
            let lookahead = input.fork();
            let is_type = lookahead.parse::<Type>().is_ok()
                && (lookahead.is_empty() || lookahead.peek(Token![,]));
            OptionSyntax::Value(match is_type {
                true => input.parse::<Type>()?.into_token_stream(),
                false => input.parse::<Expr>()?.into_token_stream(),
            })
        } else if input.peek(Paren) {
            let list_content;
            parenthesized!(list_content in input);
            OptionSyntax::List(list_content.parse()?)
        } else {
            OptionSyntax::Flag
        };
        Ok(Self { name, syntax })
    }
}

/// A table entry of the form `"name" = value` or `name = value`.
struct TableEntry(LitStr, Expr);

impl Parse for TableEntry {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let name = match input.peek(LitStr) {
            true => input.parse()?,
            false => Ident::parse_any(input)
                .map(|name| LitStr::new(&name.unraw().to_string(), name.span()))?,
        };
        input.parse::<Token![=]>()?;
        Ok(Self(name, input.parse()?))
    }
}

/// The `#[amqp(...)]` options of one type, variant, field or nested list.
pub(crate) struct Attrs<'a> {
    context: &'a Context<'a>,
    /// The options that have not been taken yet.
    items: Vec<AttributeOption>,
    /// The option names that the derive has requested, for suggestions in error messages.
    known_options: Vec<&'static str>,
    /// The names of all options in the source, with their spans.
    present_options: Vec<Ident>,
}

impl<'a> Attrs<'a> {
    pub(crate) fn from_attributes(context: &'a Context<'a>, attributes: &[Attribute]) -> Self {
        let amqp_attributes =
            attributes.iter().filter(|attribute| attribute.path().is_ident("amqp"));
        let lists = amqp_attributes
            .filter_map(|attribute| context.ok_or_report(attribute.meta.require_list()));
        Self::parse(context, lists.map(|list| list.tokens.clone()))
    }

    /// Reports an error for each option on the fields of `scope`, which accept no options.
    pub(crate) fn forbid_field_options(context: &'a Context<'a>, scope: Scope<'_>) {
        for field in scope.0 {
            Self::from_attributes(context, &field.attrs).finish();
        }
    }

    fn parse(context: &'a Context<'a>, lists: impl IntoIterator<Item = TokenStream>) -> Self {
        let items: Vec<AttributeOption> =
            lists.into_iter().flat_map(|tokens| parse_comma_separated(context, tokens)).collect();
        let present_options = items.iter().map(|item| item.name.clone()).collect();
        Self { context, items, known_options: Vec::new(), present_options }
    }

    /// Whether every option has been taken.
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Returns the identifier of the option `name` in the source, or `None` if the option is
    /// absent.
    pub(crate) fn find_option(&self, name: &str) -> Option<Ident> {
        self.present_options.iter().find(|option| *option == name).cloned()
    }

    fn take_all(&mut self, name: &'static str) -> Vec<AttributeOption> {
        self.known_options.push(name);
        self.items.extract_if(.., |item| item.name == name).collect()
    }

    /// Takes the option `name`, and reports an error for each duplicate.
    fn take_option(&mut self, name: &'static str) -> Option<AttributeOption> {
        let mut items = self.take_all(name).into_iter();
        let first_item = items.next();
        items.for_each(|duplicate| {
            self.context.report_error(
                duplicate.name,
                format_args!("`{name}` is specified more than once; remove the duplicate"),
            )
        });
        first_item
    }

    /// Takes the option `name`, which has no value, and returns whether it is present.
    pub(crate) fn take_flag(&mut self, name: &'static str) -> bool {
        let Some(item) = self.take_option(name) else { return false };
        if !matches!(item.syntax, OptionSyntax::Flag) {
            self.context.report_error(
                item.name,
                format_args!("`{name}` is a flag and takes no value; remove the value"),
            );
        }
        true
    }

    /// Takes the value of the option `name`. `example` is a valid value, for the error message.
    pub(crate) fn take_value<T: Parse>(&mut self, name: &'static str, example: &str) -> Option<T> {
        let item = self.take_option(name)?;
        self.parse_value(item, example)
    }

    /// Takes the option `name`, whose value is optional. Returns `Some(None)` if it has no value.
    pub(crate) fn take_flag_or_value<T: Parse>(
        &mut self,
        name: &'static str,
        example: &str,
    ) -> Option<Option<T>> {
        match self.take_option(name)? {
            AttributeOption { syntax: OptionSyntax::Flag, .. } => Some(None),
            item => self.parse_value(item, example).map(Some),
        }
    }

    fn parse_value<T: Parse>(
        &self,
        AttributeOption { name, syntax }: AttributeOption,
        example: &str,
    ) -> Option<T> {
        let (value, error_tokens) = match syntax {
            OptionSyntax::Value(tokens) => (syn::parse2(tokens.clone()).ok(), tokens),
            _ => (None, name.to_token_stream()),
        };
        if value.is_none() {
            self.context.report_error(
                error_tokens,
                format_args!("`{name}` takes a value such as `{name} = {example}`"),
            );
        }
        value
    }

    fn parse_list_tokens(
        &self,
        AttributeOption { name, syntax }: AttributeOption,
        example: &str,
    ) -> Option<(Ident, TokenStream)> {
        let OptionSyntax::List(tokens) = syntax else {
            self.context.report_error(
                &name,
                format_args!("`{name}` takes a list such as `{name}({example})`"),
            );
            return None;
        };
        Some((name, tokens))
    }

    /// Takes the elements of the list option `name`. `example` is a valid list, for the error
    /// message.
    pub(crate) fn take_list<T: Parse>(
        &mut self,
        name: &'static str,
        example: &str,
    ) -> Option<Vec<T>> {
        let item = self.take_option(name)?;
        Some(parse_comma_separated(self.context, self.parse_list_tokens(item, example)?.1))
    }

    /// Takes the list option `name`, and returns a call `.method("key", value)` for each entry.
    pub(crate) fn take_pairs(
        &mut self,
        name: &'static str,
        method: TokenStream,
    ) -> Option<TokenStream> {
        let pairs: Vec<TableEntry> = self.take_list(name, "\"name\" = 1")?;
        Some(
            pairs
                .into_iter()
                .map(|TableEntry(name, value)| quote!(.#method(#name, #value)))
                .collect(),
        )
    }

    /// Takes every occurrence of the repeatable option `name`, each of which holds nested options.
    pub(crate) fn take_groups(&mut self, name: &'static str, example: &str) -> Vec<(Ident, Self)> {
        let lists = self
            .take_all(name)
            .into_iter()
            .filter_map(|item| self.parse_list_tokens(item, example));
        lists.map(|(name, tokens)| (name, Self::parse(self.context, [tokens]))).collect()
    }

    /// Reports an error with `reason` if the options `first` and `second` are both present.
    pub(crate) fn forbid_combination(&self, first: &str, second: &str, reason: &str) {
        if let (Some(_), Some(error_tokens)) = (self.find_option(first), self.find_option(second)) {
            self.context.report_error(
                error_tokens,
                format_args!("`{second}` cannot be combined with `{first}`: {reason}"),
            );
        }
    }

    /// Reports each option that was not taken as unknown. Returns `false` if there was such an
    /// option.
    pub(crate) fn finish(&mut self) -> bool {
        let are_all_known = self.items.is_empty();
        for AttributeOption { name, .. } in self.items.drain(..) {
            let hint = match name.to_string().as_str() {
                "durable" if self.known_options.contains(&"transient") => {
                    "`durable` is the default, and `transient` disables it".into()
                }
                unknown_name => format_suggestion(unknown_name, &self.known_options),
            };
            self.context.report_error(&name, format_args!("unknown option `{name}`; {hint}"));
        }
        are_all_known
    }
}

fn parse_comma_separated<T: Parse>(context: &Context<'_>, tokens: TokenStream) -> Vec<T> {
    context
        .ok_or_report(Punctuated::<T, Token![,]>::parse_terminated.parse2(tokens))
        .into_iter()
        .flatten()
        .collect()
}
