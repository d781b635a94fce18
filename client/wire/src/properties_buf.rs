//! Owned, editable message properties that are stored in encoded form.

use std::{collections::HashSet, fmt, mem, ops::Range};

use amq_protocol::protocol::BasicProperties;
use smallvec::SmallVec;

use crate::{
    EncodeError, Properties, Property, Value, WriteValue, error::encode_short_len, reader::Reader,
    write_value::write_entry,
};

/// Inline capacity in bytes. A content type and two UUIDs fit, so typical properties do not
/// allocate.
const INLINE_CAPACITY: usize = 120;
/// Size of the encoded properties, in bytes, above which header names are tracked in a hash set.
const NAME_SET_THRESHOLD: usize = 2048;

/// Mutable properties. They are stored encoded, so that sending them takes one copy.
#[derive(Clone)]
pub struct PropertiesBuf {
    bytes: SmallVec<[u8; INLINE_CAPACITY]>,
    names: HeaderNameFilter,
}

/// A filter of header names that avoids most linear searches for a duplicate.
#[derive(Clone)]
enum HeaderNameFilter {
    /// A 64-bit Bloom filter, with one bit per name hash.
    Bloom(u64),
    /// The exact set, used for large headers, where a search per insert would take quadratic time.
    #[expect(clippy::box_collection, reason = "keeps the enum small, and this variant is rare")]
    Exact(Box<HashSet<Vec<u8>>>),
}

impl HeaderNameFilter {
    /// Records `name`, which is being added to the headers in `properties`. Returns `false` only if
    /// it is certainly not a duplicate.
    #[inline]
    fn check_and_insert(&mut self, name: &[u8], properties: Properties<'_>) -> bool {
        match self {
            Self::Exact(names) => !names.insert(name.to_vec()),
            Self::Bloom(_) if properties.as_bytes().len() > NAME_SET_THRESHOLD => {
                let names = properties.headers().iter().map(|(name, _)| name.as_bytes().to_vec());
                *self = Self::Exact(Box::new(names.collect()));
                self.check_and_insert(name, properties)
            }
            Self::Bloom(bits) => {
                let hash = name
                    .iter()
                    .fold(name.len(), |hash, byte| hash.wrapping_mul(31) ^ usize::from(*byte));
                let bit = 1 << (hash % 64);
                mem::replace(bits, *bits | bit) & bit != 0
            }
        }
    }
}

impl PropertiesBuf {
    /// Creates properties with only `delivery_mode` set, to 2 (persistent).
    #[inline]
    pub fn persistent() -> Self {
        let mut bytes = [0; INLINE_CAPACITY];
        bytes[..2].copy_from_slice(&Property::DeliveryMode.flag().to_be_bytes());
        bytes[2] = 2;
        Self { bytes: SmallVec::from_buf_and_len(bytes, 3), names: HeaderNameFilter::Bloom(0) }
    }

    /// Returns a borrowed view, which has the getters.
    #[inline]
    pub fn view(&self) -> Properties<'_> {
        Properties::new(&self.bytes)
    }

    /// Sets a property from bytes as [`Properties::get`] returns them.
    #[inline]
    pub fn set(&mut self, property: Property, value: &[u8]) -> Result<(), EncodeError> {
        match (property, value.len()) {
            (Property::Headers, len) => {
                self.names = HeaderNameFilter::Bloom(u64::MAX);
                self.replace(property, &(len as u32).to_be_bytes(), value);
            }
            (Property::DeliveryMode | Property::Priority, 1) | (Property::Timestamp, 8) => {
                self.replace(property, &[], value);
            }
            (Property::DeliveryMode | Property::Priority | Property::Timestamp, _) => {
                return Err(EncodeError::Number("a number of that width"));
            }
            _ => self.replace(property, &[encode_short_len(property.name(), value)?], value),
        }
        Ok(())
    }

    /// Removes `property`.
    pub fn remove(&mut self, property: Property) {
        self.replace(property, &[], &[]);
        self.set_flags(self.view().flags() & !property.flag());
    }

    /// Sets a header, replacing any with the same name.
    #[inline]
    pub fn set_header(&mut self, name: &[u8], value: impl WriteValue) -> Result<(), EncodeError> {
        let end = self.bytes.len();
        if self.bytes.capacity() - end < 64 {
            // More headers usually follow, so grow once.
            self.bytes.reserve(4 * INLINE_CAPACITY);
        }
        write_entry(&mut self.bytes, name, &value, 0).inspect_err(|_| self.bytes.truncate(end))?;
        self.move_entry_into_headers(name, self.bytes.len() - end);
        Ok(())
    }

    /// Moves the entry in the last `len` bytes of the buffer to the end of the headers table.
    fn move_entry_into_headers(&mut self, name: &[u8], len: usize) {
        if self.names.check_and_insert(name, Properties::new(&self.bytes)) {
            self.remove_header(name);
        }
        if self.view().flags() & Property::Headers.flag() == 0 {
            self.replace(Property::Headers, &[0; 4], &[]);
        }
        let table = self.view().span(Property::Headers);
        self.bytes[table.end..].rotate_right(len);
        self.set_table_span(table.start..table.end + len);
    }

    /// Removes every header called `name`.
    #[inline]
    pub fn remove_header(&mut self, name: &[u8]) {
        while let Some(entry) = self.find_header(name) {
            let table = self.view().span(Property::Headers);
            let entries = table.start + 4;
            self.bytes.drain(entries + entry.start..entries + entry.end);
            self.set_table_span(table.start..table.end - entry.len());
        }
    }

    #[inline]
    fn find_header(&self, name: &[u8]) -> Option<Range<usize>> {
        let entries = self.view().headers().as_bytes();
        let mut input = Reader(entries);
        loop {
            let start = entries.len() - input.0.len();
            let key = input.read_short_string().ok()?;
            Value::read(&mut input).ok()?;
            // Names often share a prefix, and the last byte is cheaper than a call to `memcmp`.
            if key.last() == name.last() && key == name {
                return Some(start..entries.len() - input.0.len());
            }
        }
    }

    #[inline]
    fn set_table_span(&mut self, table: Range<usize>) {
        let len = (table.len() - 4) as u32;
        self.bytes[table.start..table.start + 4].copy_from_slice(&len.to_be_bytes());
    }

    #[inline]
    fn set_flags(&mut self, flags: u16) {
        self.bytes[..2].copy_from_slice(&flags.to_be_bytes());
    }

    #[inline]
    fn replace(&mut self, property: Property, prefix: &[u8], value: &[u8]) {
        let span = self.view().span(property);
        if prefix.is_empty() && span.len() == value.len() {
            self.bytes[span].copy_from_slice(value);
        } else {
            if !span.is_empty() {
                self.bytes.drain(span.clone());
            }
            self.bytes.insert_from_slice(span.start, value);
            self.bytes.insert_from_slice(span.start, prefix);
        }
        self.set_flags(self.view().flags() | property.flag());
    }
}

impl Default for PropertiesBuf {
    #[inline]
    fn default() -> Self {
        Properties::default().into()
    }
}

/// Copies the properties. If they are malformed, it keeps only the fields that can be decoded.
impl From<Properties<'_>> for PropertiesBuf {
    #[inline]
    fn from(properties: Properties<'_>) -> Self {
        if properties.check_lengths().is_ok() {
            return Self {
                bytes: SmallVec::from_slice(properties.as_bytes()),
                names: HeaderNameFilter::Bloom(u64::MAX),
            };
        }
        let mut readable =
            Self { bytes: SmallVec::from_slice(&[0, 0]), names: HeaderNameFilter::Bloom(0) };
        for property in Property::ALL {
            if let Some(value) = properties.get(property) {
                // A decoded value is always within the encoding's limits, so `set` cannot fail.
                let _ = readable.set(property, value);
            }
        }
        readable
    }
}

impl TryFrom<&BasicProperties> for PropertiesBuf {
    type Error = EncodeError;

    fn try_from(source: &BasicProperties) -> Result<Self, EncodeError> {
        let mut buf = Self::default();
        for (property, text) in [
            (Property::ContentType, source.content_type()),
            (Property::ContentEncoding, source.content_encoding()),
            (Property::CorrelationId, source.correlation_id()),
            (Property::ReplyTo, source.reply_to()),
            (Property::Expiration, source.expiration()),
            (Property::MessageId, source.message_id()),
            (Property::MessageType, source.kind()),
            (Property::UserId, source.user_id()),
            (Property::AppId, source.app_id()),
            (Property::ClusterId, source.cluster_id()),
        ] {
            if let Some(text) = text {
                buf.set(property, text.as_str().as_bytes())?;
            }
        }
        if let Some(mode) = source.delivery_mode() {
            buf.set(Property::DeliveryMode, &[*mode])?;
        }
        if let Some(priority) = source.priority() {
            buf.set(Property::Priority, &[*priority])?;
        }
        if let Some(timestamp) = source.timestamp() {
            buf.set(Property::Timestamp, &timestamp.to_be_bytes())?;
        }
        if let Some(headers) = source.headers() {
            let mut entries = Vec::new();
            for (name, value) in headers {
                write_entry(&mut entries, name.as_str().as_bytes(), value, 0)?;
            }
            buf.set(Property::Headers, &entries)?;
        }
        Ok(buf)
    }
}

impl fmt::Debug for PropertiesBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

impl PartialEq for PropertiesBuf {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for PropertiesBuf {}
