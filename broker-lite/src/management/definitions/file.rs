//! Splits a definitions file into sections and items.
//!
//! A `Value` tree can use a hundred times the memory of its JSON text, so only one item at a time
//! is parsed into a tree.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use super::prefix_refusal;
use crate::{
    management::{http::MAX_BODY_BYTES, json},
    model::error::Refusal,
};

pub(super) struct DefinitionsFile<'a> {
    sections: BTreeMap<String, &'a RawValue>,
    /// A top-level key that occurs more than once, for example after two files were merged by hand.
    duplicate_key: Option<String>,
}

impl<'a> DefinitionsFile<'a> {
    pub(super) fn new(text: &'a str) -> Result<Self, Refusal> {
        let file: Self = serde_json::from_str(text).map_err(json::invalid_json_error)?;
        match &file.duplicate_key {
            Some(key) => Err(Refusal::precondition(format!(
                "duplicate key \"{key}\" in the definitions file; merge the two arrays"
            ))),
            None => Ok(file),
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.sections.keys().map(String::as_str)
    }

    /// Parses the section `key`, which is not an array. Returns `null` if the section is missing.
    pub(super) fn parse_value(&self, key: &str) -> Result<Value, Refusal> {
        let value = self.sections.get(key).map_or(Ok(Value::Null), |text| parse_item(text));
        value.map_err(|refusal| prefix_refusal(key, &refusal))
    }

    /// Returns the items of the section `key`, or `None` if the section is missing or is not an
    /// array.
    pub(super) fn parse_items(
        &self,
        key: &str,
    ) -> Option<impl Iterator<Item = Result<Value, Refusal>>> {
        let items: Vec<&RawValue> = serde_json::from_str(self.sections.get(key)?.get()).ok()?;
        let items = items.into_iter().enumerate();
        Some(items.map(move |(index, text)| {
            parse_item(text).map_err(|error| prefix_refusal(format!("{key}[{index}]"), &error))
        }))
    }
}

fn parse_item(text: &RawValue) -> Result<Value, Refusal> {
    if text.get().len() > MAX_BODY_BYTES {
        return Err(Refusal::precondition(format!(
            "the item is larger than {MAX_BODY_BYTES} bytes"
        )));
    }
    json::parse_text(text.get())
}

// Deserializing to a map would silently discard one of two sections with the same key.
impl<'a> Deserialize<'a> for DefinitionsFile<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self { sections: BTreeMap::new(), duplicate_key: None })
    }
}

impl<'a> Visitor<'a> for DefinitionsFile<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((key, text)) = map.next_entry::<String, _>()? {
            if self.sections.insert(key.clone(), text).is_some() {
                self.duplicate_key = Some(key);
            }
        }
        Ok(self)
    }
}
