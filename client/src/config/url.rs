//! Parses URLs of the form `amqp://user:password@host:port,host:port/vhost?option=value`.
//!
//! No error message quotes the URL, because any component of a mistyped URL may be the password.

use percent_encoding::percent_decode_str;

use super::{credentials::Credentials, settings::Host};
use crate::error::{Error, Result};

#[derive(Debug, Default)]
pub(super) struct Url {
    pub(super) uses_tls: bool,
    pub(super) credentials: Option<Credentials>,
    pub(super) hosts: Vec<Host>,
    pub(super) vhost: Option<String>,
    pub(super) options: Vec<(String, String)>,
}

pub(super) fn create_url_error(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("invalid AMQP URL: {reason}"))
}

pub(super) fn parse_url(text: &str) -> Result<Url> {
    // Strip the whitespace, byte-order mark and quotes around a URL that was pasted or read from a
    // file.
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let unquoted =
        ['"', '\''].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote));
    let (scheme, rest) = unquoted.unwrap_or(text).split_once("://").unwrap_or_default();
    let uses_tls = match scheme.to_ascii_lowercase().as_str() {
        "amqp" => false,
        "amqps" => true,
        _ => return Err(create_url_error("the URL must begin with amqp:// or amqps://")),
    };
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if rest.contains(['@', '#']) {
        return Err(create_url_error(
            "a password, vhost or option contains / ? # or @; percent-encode them as %2F %3F %23 and %40",
        ));
    }
    let (user, hosts) =
        authority.rsplit_once('@').map_or((None, authority), |(user, hosts)| (Some(user), hosts));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    Ok(Url {
        uses_tls,
        credentials: user.map(parse_credentials).transpose()?,
        hosts: match hosts {
            "" => vec![parse_host("localhost", uses_tls)?],
            _ => hosts.split(',').map(|text| parse_host(text, uses_tls)).collect::<Result<_>>()?,
        },
        vhost: parse_vhost(path)?,
        options: query
            .split('&')
            .filter(|pair| !pair.is_empty())
            .map(parse_option)
            .collect::<Result<_>>()?,
    })
}

pub(super) fn parse_host(text: &str, uses_tls: bool) -> Result<Host> {
    let text = text.trim();
    let (name, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']') {
            Some((name, port)) if port.is_empty() || port.starts_with(':') => (name, port.get(1..)),
            _ => return Err(create_url_error("an IPv6 address has the form [::1] or [::1]:5672")),
        },
        None if text.matches(':').count() > 1 => {
            return Err(create_url_error("an IPv6 address needs [brackets]"));
        }
        None => text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port))),
    };
    if name.is_empty() && port.is_none() || name.contains(char::is_whitespace) {
        return Err(create_url_error("a host name is empty or contains whitespace"));
    }
    let port = match port.filter(|port| !port.is_empty()) {
        Some(port) => port.parse().ok().filter(|port| *port > 0).ok_or_else(|| {
            create_url_error(
                "a port is not a number from 1 to 65535, or the host is missing after the password",
            )
        })?,
        None if uses_tls => 5671,
        None => 5672,
    };
    Ok(Host {
        name: if name.is_empty() { "localhost".into() } else { decode_component(name, "host")? },
        port,
    })
}

fn parse_credentials(text: &str) -> Result<Credentials> {
    let (user, password) = text.split_once(':').unwrap_or((text, ""));
    Ok(Credentials::new(
        decode_component(user, "user name")?,
        decode_component(password, "password")?,
    ))
}

fn parse_vhost(path: &str) -> Result<Option<String>> {
    match path.strip_prefix('/').unwrap_or(path) {
        "" | "/" => Ok(None),
        name if name.contains('/') => Err(create_url_error(
            "the vhost contains a slash; remove the slash or percent-encode it as %2F",
        )),
        name => decode_component(name, "vhost").map(Some),
    }
}

fn parse_option(pair: &str) -> Result<(String, String)> {
    let (name, value) =
        pair.split_once('=').ok_or_else(|| create_url_error("an option has no value"))?;
    Ok((name.to_ascii_lowercase(), decode_component(value, "option")?))
}

fn decode_component(text: &str, component_name: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| {
        create_url_error(format_args!(
            "the {component_name} is not UTF-8; percent-encode a literal % as %25"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summarize_url(text: &str) -> String {
        let url = parse_url(text).unwrap();
        let hosts: Vec<_> = url.hosts.iter().map(Host::to_string).collect();
        let user = url.credentials.map(|user| format!("{}|{}|", user.username, user.password));
        format!(
            "{}{}|{}",
            user.unwrap_or_default(),
            hosts.join(" "),
            url.vhost.unwrap_or("/".into())
        )
    }

    #[test]
    fn equivalent_urls_parse_to_the_same_host_and_vhost() {
        for text in [
            "amqp://host",
            "amqp://host/",
            "amqp://host//",
            "amqp://host:/%2f",
            "amqp://host:5672/%2F",
            "AMQP://host",
            " amqp://host\r\n",
            "\u{feff}\"amqp://host/\"",
            "amqp://host?heartbeat=5",
            "amqp://host/?heartbeat=5&",
        ] {
            assert_eq!(summarize_url(text), "host:5672|/", "{text}");
        }
    }

    #[test]
    fn components_are_percent_decoded() {
        assert_eq!(summarize_url("amqps://[::1]/a%20b"), "[::1]:5671|a b");
        assert_eq!(summarize_url("amqp://u:p%40%2Fs+s@h"), "u|p@/s+s|h:5672|/");
        assert_eq!(summarize_url("amqp://u@x.org:p@s:s,100%@h"), "u@x.org|p@s:s,100%|h:5672|/");
        assert_eq!(summarize_url("amqp://u:p@a:1, [::1]:2,c/v"), "u|p|a:1 [::1]:2 c:5672|v");
        assert_eq!(summarize_url("amqp://"), "localhost:5672|/");
    }

    #[test]
    fn errors_name_the_cause_and_never_the_password() {
        for (text, cause) in [
            ("u:s3cret@host", "amqp://"),
            ("http://u:s3cret@host", "amqp://"),
            ("amqp://u:s3cret/x@host", "%2F"),
            ("amqp://u:s3cret?x@host", "%3F"),
            ("amqp://u:s3cret#x@host", "%23"),
            ("amqp://u:s3cret", "host is missing"),
            ("amqp://u:s3cret@host:99999", "port"),
            ("amqp://u:s3cret@::1", "brackets"),
            ("amqp://u:s3cret@host/a/", "slash"),
            ("amqp://u:s3cret@a,,b", "empty"),
            ("amqp://u:s3cret%ff@host", "%25"),
        ] {
            let error = format!("{:?}", parse_url(text).unwrap_err());
            assert!(error.contains(cause) && !error.contains("s3cret"), "{text}: {error}");
        }
    }
}
