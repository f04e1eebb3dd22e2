//! What the tests and the fuzzer need from inside the library.
//! None of it is part of the API, and any of it may change in any release.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::cluster::layout::parse_jobs;
use crate::text::{Printable, parse_duration, parse_size};
use crate::transport::address::Address;
use crate::{AgentBuilder, Coordinator, Store, StoreBuilder, TaskId};

/// Replaces the system's resolver.
pub fn with_resolver(
    mut builder: AgentBuilder,
    resolve: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
) -> AgentBuilder {
    builder.options.resolver =
        Arc::new(move |address: &Address| resolve(&address.host, address.port));
    builder
}

/// A client with the token and the use of TLS that this coordinator has on loopback.
pub fn client_of(coordinator: &Coordinator) -> StoreBuilder {
    let (address, pass) = (coordinator.address(), coordinator.own_pass());
    let has_tls = pass.tls.is_some() && pass.tls_scope.covers(address.ip());
    let builder = Store::builder(address).tls(has_tls);
    match pass.token {
        Some(token) => builder.token(token.secret()),
        None => builder.no_auth(true),
    }
}

/// Feeds bytes to every decoder and text parser. It panics if one breaks its own rules.
pub fn exercise_decoders(bytes: &[u8]) {
    crate::protocol::exercise(bytes);
    crate::tcpstore::wire::exercise(bytes);
    let text = String::from_utf8_lossy(bytes);
    let _ = (parse_duration(&text), parse_size(&text), parse_jobs(&text));
    crate::environment::exercise(&text);
    if let Ok(task) = text.parse::<TaskId>() {
        assert_eq!(task.to_string().parse(), Ok(task));
    }
    if let Ok(address) = Address::parse(&text) {
        assert_eq!(Address::parse(&address.to_string()), Ok(address));
    }
    let normal = crate::protocol::key::normalise(&text);
    assert_eq!(crate::protocol::key::normalise(&normal), normal);
    assert!(!Printable(&text).to_string().contains(char::is_control));
}

/// The token of this user's processes that are given none.
pub fn default_token() -> crate::Result<String> {
    Ok(crate::settings::default_token()?.secret().to_owned())
}
