//! A bounds-checked cursor that reads AMQP's primitive types.

use crate::DecodeError;

/// A cursor over a frame's payload. A read past the end returns `DecodeError::Length`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn read_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (head, rest) = self.0.split_first_chunk().ok_or(DecodeError::Length)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub(crate) fn read_bytes(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..len).ok_or(DecodeError::Length)
    }

    #[inline]
    pub(crate) fn read_u8(&mut self) -> Result<u8, DecodeError> {
        self.read_array().map(u8::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_u16(&mut self) -> Result<u16, DecodeError> {
        self.read_array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_u32(&mut self) -> Result<u32, DecodeError> {
        self.read_array().map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_u64(&mut self) -> Result<u64, DecodeError> {
        self.read_array().map(u64::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_short_string(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.read_u8()?;
        self.read_bytes(len.into())
    }

    #[inline]
    pub(crate) fn read_long_string(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.read_u32()?;
        self.read_bytes(len as usize)
    }

    #[inline]
    pub(crate) fn expect_end(self) -> Result<(), DecodeError> {
        match self.0 {
            [] => Ok(()),
            _ => Err(DecodeError::Length),
        }
    }
}
