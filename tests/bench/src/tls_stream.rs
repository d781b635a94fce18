//! The TLS stream of the stub broker. rustls's own stream reads 4 KiB at a time and returns one
//! record per call, which would make the stub broker the bottleneck.

use std::{
    io::{self, BufReader, Read, Write},
    net::TcpStream,
};

use leveret::rustls::ServerConnection;

pub struct TlsStream {
    tls: ServerConnection,
    socket: BufReader<TcpStream>,
}

impl TlsStream {
    pub fn new(mut tls: ServerConnection, socket: TcpStream) -> Self {
        tls.set_buffer_limit(None);
        Self { tls, socket: BufReader::with_capacity(512 * 1024, socket) }
    }
}

impl Read for TlsStream {
    /// Decrypts all the records from one socket read, up to the length of `buffer`.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_len = 0;
        loop {
            filled_len += self.tls.reader().read(&mut buffer[filled_len..]).unwrap_or(0);
            if filled_len == buffer.len() || filled_len > 0 && self.socket.buffer().is_empty() {
                return Ok(filled_len);
            }
            if self.tls.read_tls(&mut self.socket)? == 0 {
                return Ok(filled_len);
            }
            self.tls.process_new_packets().map_err(io::Error::other)?;
            self.flush()?;
        }
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_len = self.tls.writer().write(bytes)?;
        self.flush().map(|()| written_len)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}
