//! The side of TLS that dials.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};

use super::files::{Credentials, Renewed, cannot_set_up};
use super::handshake::{self, FRESH_NAME, fault, provider};
use super::{HANDSHAKE_RECORD, TlsSettings};
use crate::error::{Result, error};
use crate::text::quoted;
use crate::transport::address::Address;
use crate::transport::deadline::Deadline;
use crate::transport::interrupt::wait_for_io;
use crate::transport::stream::Stream;

const ALERT_RECORD: u8 = 0x15;

/// How a client encrypts its connections. Clones are cheap.
#[derive(Clone)]
pub struct ClientTls(Source);

#[derive(Clone)]
enum Source {
    /// With the name to ask for.
    Files(Arc<Renewed<Arc<ClientConfig>>>, Option<ServerName<'static>>),
    /// It has no lock, since a child of `fork` may use it.
    Memory(Arc<ClientConfig>),
}

impl ClientTls {
    pub(super) fn new(settings: &TlsSettings, address: &Address) -> Result<ClientTls> {
        if settings.ca.is_none() && settings.cert.is_none() {
            let config = config(Credentials::default(), Vec::new())?;
            return Ok(ClientTls(Source::Memory(config)));
        }
        let mut names = Vec::new();
        if let Some(name) = &settings.name {
            names.push(server_name(name)?);
        } else if settings.ca.is_some() {
            for one in std::iter::once(address).chain(&address.others) {
                names.push(server_name(&one.host)?);
            }
        }
        let first = names.first().cloned();
        let configs = Renewed::new(settings, move |read| config(read, names.clone()))?;
        Ok(ClientTls(Source::Files(configs, first)))
    }

    /// A client that shows this certificate, and takes any.
    pub(super) fn with_identity(identity: Arc<CertifiedKey>) -> Result<ClientTls> {
        let credentials = Credentials {
            identity: Some(identity),
            authorities: None,
        };
        Ok(ClientTls(Source::Memory(config(credentials, Vec::new())?)))
    }

    /// Shakes hands on a stream that has just connected. Returns false, with nothing read, if the peer
    /// answers in something else. `PermissionDenied` says what is wrong with a certificate. If that is
    /// this end's, it comes from the first read.
    ///
    /// Without an authority the peer is still unknown, until it proves the token on [`Stream::binding`].
    pub fn connect(&self, stream: &Stream, deadline: Deadline) -> io::Result<bool> {
        let (config, name) = match &self.0 {
            Source::Files(configs, name) => (configs.get(), name.clone()),
            Source::Memory(config) => (config.clone(), None),
        };
        // An IP address is not sent.
        let name = name.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let mut tls = ClientConnection::new(config, name).map_err(fault)?.into();
        // A refusal may be waiting even if this fails, so the read decides.
        let _ = handshake::send(&mut tls, stream, deadline);
        let first = wait_for_io(deadline, |until| stream.peek(until))?;
        if ![HANDSHAKE_RECORD, ALERT_RECORD].contains(&first) {
            return Ok(false);
        }
        handshake::finish(tls, stream, deadline, || Ok(()))?;
        Ok(true)
    }
}

fn server_name(host: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(host.to_owned()).map_err(|_| {
        error!(
            InvalidArgument,
            "no certificate can be for {}; give a host name or an IP address (--tls-name, COORDINATOR_TLS_NAME)",
            quoted(host)
        )
    })
}

fn config(credentials: Credentials, names: Vec<ServerName<'static>>) -> Result<Arc<ClientConfig>> {
    let provider = provider();
    let verifier = Verifier {
        authorities: credentials.authorities,
        names,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(cannot_set_up)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match credentials.identity {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

/// Checks the coordinator's certificate if there are authorities. Otherwise the token decides.
#[derive(Debug)]
struct Verifier {
    authorities: Option<RootCertStore>,
    /// Any one of them will do.
    names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        first_name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.authorities {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let is_for = |name: &ServerName<'_>| verify_server_name(&parsed, name).is_ok();
            if ServerName::try_from(FRESH_NAME).is_ok_and(|name| is_for(&name)) {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
            let all = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
            if !self.names.iter().any(is_for) {
                verify_server_name(&parsed, first_name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // Anyone can sign for a certificate that nobody checks, so this would prove nothing, and it is
        // the dearest step of the handshake. The token's proofs on the binding cover the whole transcript.
        if self.authorities.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
