//! The read-only status pages: just enough HTTP/1.1 for a browser, Prometheus and a health probe.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::shared::Shared;
use crate::error::Result;
use crate::front::accept::{AcceptLimits, Acceptor, Incoming};
use crate::status::PAGE;
use crate::transport::deadline::Deadline;
use crate::transport::tls::ServerTls;

const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_HEADERS: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
/// What the page asks for when it loads, and from then on.
const FIRST_UPDATE: &str = "/page/first";
const NEXT_UPDATE: &str = "/page/next";
const HEADERS: &str = "Connection: close\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:\r\n";

pub fn start(shared: Arc<Shared>, listener: TcpListener) -> Result<Acceptor> {
    // No client here is ever identified, so slow ones give way to a health probe.
    let limits = AcceptLimits {
        connections: 16,
        unidentified: 16,
        expected: 0,
    };
    let busy = |_: &str| {
        Response::text("503 Service Unavailable", "")
            .head()
            .into_bytes()
    };
    Acceptor::start(listener, limits, busy, move |incoming| {
        // There is nobody to tell of a connection that broke or stalled.
        let _ = serve(&shared, incoming);
    })
}

struct Request {
    method: String,
    /// Without the query.
    path: String,
    password: Option<String>,
}

struct Response {
    status: &'static str,
    content_type: &'static str,
    body: String,
}

impl Response {
    fn ok(content_type: &'static str, body: String) -> Response {
        Response {
            status: "200 OK",
            content_type,
            body,
        }
    }

    fn text(status: &'static str, body: &str) -> Response {
        Response {
            status,
            content_type: TEXT,
            body: body.to_owned(),
        }
    }

    fn head(&self) -> String {
        let mut head = format!("HTTP/1.1 {}\r\n", self.status);
        head += &format!("Content-Type: {}\r\n", self.content_type);
        head += &format!("Content-Length: {}\r\n", self.body.len());
        head += HEADERS;
        if self.status.starts_with("401") {
            head += "WWW-Authenticate: Basic realm=\"coordinator\"\r\n";
        }
        head + "\r\n"
    }
}

fn serve(shared: &Shared, incoming: &Incoming) -> io::Result<()> {
    let stream = &incoming.connection.stream;
    stream.set_write_timeout(TIMEOUT)?;
    let deadline = Deadline::after(TIMEOUT);
    let lacks_tls = match shared
        .front
        .gate
        .tls
        .as_ref()
        .and_then(ServerTls::for_pages)
    {
        Some(tls) => !tls.accept(stream, deadline)?,
        None => false,
    };
    let request = read_request(stream.reader_until(deadline))?;
    let is_head = request
        .as_ref()
        .is_some_and(|request| request.method == "HEAD");
    let send = |response: Response| {
        let mut text = response.head();
        if !is_head {
            text += &response.body;
        }
        stream.writer().write_all(text.as_bytes())
    };
    if lacks_tls {
        return send(Response::text(
            "400 Bad Request",
            "this port speaks HTTPS\n",
        ));
    }
    let Some(request) = request else {
        return send(Response::text("400 Bad Request", "this port speaks HTTP\n"));
    };
    if let Some(refusal) = refusal(shared, &request) {
        return send(refusal);
    }
    if ![FIRST_UPDATE, NEXT_UPDATE].contains(&request.path.as_str()) {
        return send(respond(shared, &request.path));
    }
    shared
        .viewers
        .attend(request.path == FIRST_UPDATE, |last_words| {
            let update = last_words.unwrap_or_else(|| shared.snapshot().to_page_update());
            send(Response::ok(JSON, update))
        })
}

/// `None` for what is not a whole and valid request.
fn read_request(mut source: impl Read) -> io::Result<Option<Request>> {
    let mut buffer = vec![0; REQUEST_BYTES];
    let mut filled = 0;
    while filled < buffer.len() {
        match source.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        }
        let mut headers = [httparse::EMPTY_HEADER; REQUEST_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        match parsed.parse(&buffer[..filled]) {
            Ok(httparse::Status::Complete(_)) => return Ok(Request::new(&parsed)),
            Ok(httparse::Status::Partial) => {}
            Err(_) => break,
        }
    }
    Ok(None)
}

impl Request {
    fn new(parsed: &httparse::Request<'_, '_>) -> Option<Request> {
        let mut headers = parsed.headers.iter();
        let authorization =
            headers.rfind(|header| header.name.eq_ignore_ascii_case("authorization"));
        Some(Request {
            method: parsed.method?.to_owned(),
            path: parsed.path?.split('?').next()?.to_owned(),
            password: authorization.and_then(|header| password_of(header.value)),
        })
    }
}

/// A bearer token, or the password of basic authentication, whose user name may be anything.
fn password_of(authorization: &[u8]) -> Option<String> {
    let (scheme, credentials) = str::from_utf8(authorization).ok()?.trim().split_once(' ')?;
    let credentials = credentials.trim();
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.to_owned());
    }
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let decoded = STANDARD_NO_PAD
        .decode(credentials.trim_end_matches('='))
        .ok()?;
    let (_user, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some(password.to_owned())
}

fn refusal(shared: &Shared, request: &Request) -> Option<Response> {
    if !matches!(request.method.as_str(), "GET" | "HEAD") {
        return Some(Response::text(
            "405 Method Not Allowed",
            "these pages are read-only\n",
        ));
    }
    if request.path == "/healthz" || is_admitted(shared, request) {
        return None;
    }
    let mut advice =
        "the password is what `coordinator token --viewer-key FILE` prints\n".to_owned();
    if request.password.is_some() {
        advice.insert_str(0, "that password was refused; ");
    }
    // With a 401 the browser would prompt, and the open page would never learn of the refusal.
    let status = match request.path.as_str() {
        NEXT_UPDATE => "403 Forbidden",
        _ => "401 Unauthorized",
    };
    Some(Response::text(status, &advice))
}

fn respond(shared: &Shared, path: &str) -> Response {
    match path {
        "/healthz" => {
            // Taking the lock shows that the coordinator is not stuck. It is healthy even if the job has failed.
            drop(shared.core.lock());
            Response::text("200 OK", "ok\n")
        }
        "/" => Response::ok("text/html; charset=utf-8", PAGE.to_owned()),
        "/status.json" => Response::ok(JSON, shared.snapshot().to_json() + "\n"),
        "/metrics" => Response::ok(
            "text/plain; version=0.0.4; charset=utf-8",
            shared.snapshot().to_metrics(),
        ),
        _ => Response::text(
            "404 Not Found",
            "try /, /status.json, /metrics or /healthz\n",
        ),
    }
}

fn is_admitted(shared: &Shared, request: &Request) -> bool {
    match (&shared.front.gate.token, &request.password) {
        (None, _) => true,
        (Some(token), Some(password)) => token.admits_viewer(password),
        (Some(_), None) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_may_come_in_pieces_and_with_bare_line_feeds() {
        let first = &b"\r\nHEAD /metrics?a=b HTTP/1.0\nAUTHORIZATION:  bas"[..];
        let request = read_request(first.chain(&b"ic OmE6Yg \n\n"[..]))
            .unwrap()
            .unwrap();
        assert_eq!(request.method, "HEAD");
        assert_eq!(request.path, "/metrics");
        assert_eq!(request.password.as_deref(), Some("a:b"));
    }

    #[test]
    fn what_is_not_a_request_is_refused() {
        for bytes in [&b""[..], b"\0\0\0\x10COORD", b"GET /healthz\n"] {
            assert!(read_request(bytes).unwrap().is_none(), "{bytes:?}");
        }
    }

    #[test]
    fn a_request_that_is_cut_or_endless_is_refused() {
        let head = &b"GET /metrics HTTP/1.1\r\nAuthorization: Bearer secret\r\nHost: "[..];
        let endless = head.chain(io::repeat(b'a'));
        assert!(read_request(head).unwrap().is_none());
        assert!(read_request(endless).unwrap().is_none());
    }
}
