//! The TLS handshake of either end, and words for what can go wrong in it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::{AlertDescription, CertificateError, Connection, Error};

use super::Records;
use crate::transport::deadline::Deadline;
use crate::transport::interrupt::wait_for_io;
use crate::transport::stream::Stream;

/// The most that the peer's side of a handshake may take, its certificates included.
const HANDSHAKE_BYTES: usize = 32 << 10;

/// The name in a certificate that a coordinator makes for itself.
pub const FRESH_NAME: &str = "coordinator.invalid";

/// It is never installed for the process, which may be someone else's.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, as docs/deploying.md says"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        // In each list the fastest comes first.
        cipher_suites: vec![
            ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
            ring::cipher_suite::TLS13_AES_256_GCM_SHA384,
            ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        // If P-384 were here, rustls would ask for it, at the cost of a round trip and milliseconds.
        kx_groups: vec![ring::kx_group::X25519, ring::kx_group::SECP256R1],
        ..ring::default_provider()
    })
}

/// Runs a handshake to its end, and puts the session under the stream.
/// What `take_turn` returns is held during each piece of computing.
pub fn finish<Turn>(
    mut tls: Connection,
    stream: &Stream,
    deadline: Deadline,
    take_turn: impl Fn() -> io::Result<Turn>,
) -> io::Result<()> {
    let mut received = 0;
    loop {
        send(&mut tls, stream, deadline)?;
        if !tls.is_handshaking() {
            stream.encrypt_with(Records::new(tls)?);
            return Ok(());
        }
        match wait_for_io(deadline, |until| {
            tls.read_tls(&mut stream.reader_until(until))
        })? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => received += count,
        }
        if received > HANDSHAKE_BYTES {
            let excess = format!("the TLS handshake is longer than {HANDSHAKE_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::PermissionDenied, excess));
        }
        let turn = take_turn()?;
        let processed = tls.process_new_packets();
        drop(turn);
        if let Err(error) = processed {
            // The alert tells the peer why.
            let _ = send(&mut tls, stream, deadline);
            return Err(fault(error));
        }
    }
}

/// Sends all that `tls` has to say.
pub fn send(tls: &mut Connection, stream: &Stream, deadline: Deadline) -> io::Result<()> {
    let mut flight = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut flight)?;
    }
    let mut rest = flight.as_slice();
    while !rest.is_empty() {
        match stream.writer().send_now(rest)? {
            0 => wait_for_io(deadline, |until| stream.await_room(until))?,
            count => rest = &rest[count..],
        }
    }
    Ok(())
}

/// `PermissionDenied` is for what only a change of settings or files can mend. Anything else, such as
/// a damaged record, is a broken connection.
pub fn fault(error: Error) -> io::Error {
    let words = match &error {
        Error::InvalidCertificate(fault) => format!("its certificate {}", describe(fault)),
        Error::NoCertificatesPresented => format!("it has no certificate {OWN_FILE}"),
        Error::PeerIncompatible(_) => format!("it must speak TLS 1.3: {error}"),
        Error::AlertReceived(alert) if let Some(words) = describe_alert(*alert) => words,
        _ => return io::Error::new(ErrorKind::ConnectionAborted, error),
    };
    io::Error::new(ErrorKind::PermissionDenied, words)
}

const OWN_FILE: &str = "(--tls-cert, COORDINATOR_TLS_CERT)";

pub fn describe(fault: &CertificateError) -> String {
    let date = |time: &rustls::pki_types::UnixTime| {
        // The last second that can be written.
        let seconds = std::time::Duration::from_secs(time.as_secs().min(253_402_300_799));
        humantime::format_rfc3339(std::time::UNIX_EPOCH + seconds)
    };
    match fault {
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", date(not_after))
        }
        CertificateError::Expired => "has expired: it ends before it begins".to_owned(),
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}", date(not_before))
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not signed by the authority (--tls-ca, COORDINATOR_TLS_CA), or lacks its chain"
                .to_owned()
        }
        CertificateError::ApplicationVerificationFailure => {
            format!("signs itself, since it was started with none of its own {OWN_FILE}")
        }
        CertificateError::NotValidForNameContext { .. } => {
            format!("is for another name (--tls-name, COORDINATOR_TLS_NAME): {fault}")
        }
        // `openssl req -x509` makes the first, and `openssl x509 -req` the second. rustls has no variants for them.
        CertificateError::Other(cause) if cause.to_string() == "CaUsedAsEndEntity" => {
            "is an authority's own (CA:TRUE); use one that the authority has signed".to_owned()
        }
        CertificateError::Other(cause) if cause.to_string() == "UnsupportedCertVersion" => {
            "is of X.509 version 1; make one with a subjectAltName".to_owned()
        }
        _ => format!("cannot be used: {fault}"),
    }
}

fn describe_alert(alert: AlertDescription) -> Option<String> {
    let verdict = match alert {
        AlertDescription::CertificateRequired => {
            return Some(format!("it needs a certificate from this end {OWN_FILE}"));
        }
        AlertDescription::ProtocolVersion | AlertDescription::HandshakeFailure => {
            return Some("it does not take this end's kind of TLS 1.3".to_owned());
        }
        AlertDescription::CertificateExpired => "has expired, or is not valid yet",
        AlertDescription::UnknownCA | AlertDescription::DecryptError => {
            "is not signed by its authority"
        }
        AlertDescription::UnsupportedCertificate => {
            "lacks the extendedKeyUsage for its role: clientAuth to dial, serverAuth to listen"
        }
        AlertDescription::BadCertificate => "is for another name, or is malformed",
        AlertDescription::CertificateUnknown => "cannot be used; its own error says why",
        _ => return None,
    };
    Some(format!(
        "it says that this end's certificate {OWN_FILE} {verdict}"
    ))
}
