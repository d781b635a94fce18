//! Extracts from Rust source the identifiers that it uses and the top-level modules that it names.

use std::collections::BTreeSet;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// What one source file refers to, outside its comments, strings and `tests` module.
#[derive(Debug, Default)]
pub struct References {
    /// The first segment of each path that starts at the crate root, through `crate` or `super`.
    pub root_segments: BTreeSet<String>,
    /// Every identifier, and every pair of identifiers that `::` joins, such as `Instant::now`.
    pub identifiers: BTreeSet<String>,
}

/// Parses `source`, the text of a module that is `module_depth` levels below the crate root.
pub fn find_references(source: &str, module_depth: usize) -> References {
    let mut references = References::default();
    references.scan_tokens(source.parse().expect("the source is valid Rust"), module_depth);
    references
}

impl References {
    fn scan_tokens(&mut self, stream: TokenStream, module_depth: usize) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let is_identifier = |index: Option<usize>, text: &str| {
            let token = index.and_then(|index| tokens.get(index));
            matches!(token, Some(TokenTree::Ident(ident)) if ident == text)
        };
        let mut super_count = 0;
        for (index, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) if is_identifier(index.checked_sub(2), "mod") => {
                    if !is_identifier(Some(index - 1), "tests") {
                        self.scan_tokens(group.stream(), module_depth + 1);
                    }
                }
                TokenTree::Group(group) => self.scan_tokens(group.stream(), module_depth),
                TokenTree::Ident(ident) => {
                    let next_segment = get_next_segment(&tokens[index + 1..]);
                    super_count = if ident == "super" { super_count + 1 } else { 0 };
                    if let Some(segment) = next_segment {
                        if ident == "crate" || ident == "super" && super_count == module_depth {
                            self.add_root_segments(segment);
                        }
                        if let TokenTree::Ident(segment) = segment {
                            self.identifiers.insert(format!("{ident}::{segment}"));
                        }
                    }
                    self.identifiers.insert(ident.to_string());
                }
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
    }

    /// Records `segment`, or the first segment of each path if it is a `{...}` list.
    fn add_root_segments(&mut self, segment: &TokenTree) {
        match segment {
            TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
                let tokens: Vec<TokenTree> = list.stream().into_iter().collect();
                for path in tokens.split(|token| is_punctuation(token, ',')) {
                    path.iter().take(1).for_each(|first| self.add_root_segments(first));
                }
            }
            _ => drop(self.root_segments.insert(segment.to_string())),
        }
    }
}

/// Returns the token after a leading `::` in `tokens`.
fn get_next_segment(tokens: &[TokenTree]) -> Option<&TokenTree> {
    match tokens {
        [first, second, segment, ..]
            if is_punctuation(first, ':') && is_punctuation(second, ':') =>
        {
            Some(segment)
        }
        _ => None,
    }
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}
