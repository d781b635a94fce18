//! Parses socket addresses from the command line.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

/// Parses `HOST:PORT`, or a port alone for loopback. If the host resolves to several addresses,
/// IPv4 is preferred, which matches the default addresses.
pub(crate) fn parse(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    if text.contains('@') {
        // Resolving this text would send the password to a name server.
        return Err("expected HOST:PORT, without a login".into());
    }
    let addrs = text.to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT"))?;
    addrs
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| "the host name resolves to no address".into())
}
