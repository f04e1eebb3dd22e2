//! The shared secret, and the proofs made with it.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Result, error};
use crate::text::{hex, tidy};
use crate::transport::fork::random;
use crate::transport::tls::Binding;

pub type Proof = [u8; 32];

/// Who makes a proof. It is signed too, so that neither end's proof can be played back as the other's.
#[derive(Clone, Copy)]
pub enum Prover {
    Client = 1,
    Coordinator = 2,
    /// The key of the status pages, which grants nothing on the main port.
    Viewer = 3,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    secret: String,
    /// The TLS session outside which its proofs are worthless.
    binding: Option<Binding>,
}

/// Added to the prover's byte under TLS, so that no proof passes both with and without it.
const BOUND: u8 = 0x10;

impl Token {
    pub fn new(text: &str) -> Result<Token> {
        match tidy(text) {
            "" => Err(error!(
                InvalidArgument,
                "the token is empty; make one with `coordinator token`"
            )),
            secret => Ok(Token {
                secret: secret.to_owned(),
                binding: None,
            }),
        }
    }

    /// In characters.
    pub fn length(&self) -> usize {
        self.secret.chars().count()
    }

    /// The token for the proofs on one stream, given that stream's binding.
    pub fn bound_to(&self, binding: Option<Binding>) -> Token {
        Token {
            binding,
            ..self.clone()
        }
    }

    fn mac(&self, prover: Prover, nonce: &[u8], hello: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.secret.as_bytes())
            .expect("HMAC takes a key of any length");
        let mac = match self.binding {
            Some(binding) => mac
                .chain_update([BOUND + prover as u8])
                .chain_update(binding),
            None => mac.chain_update([prover as u8]),
        };
        mac.chain_update(nonce).chain_update(hello)
    }

    /// Signs the coordinator's nonce and the hello, which holds the caller and its nonce.
    pub fn prove(&self, prover: Prover, nonce: &[u8], hello: &[u8]) -> Proof {
        self.mac(prover, nonce, hello)
            .finalize()
            .into_bytes()
            .into()
    }

    /// Compares in constant time.
    pub fn verify(&self, prover: Prover, nonce: &[u8], hello: &[u8], proof: &Proof) -> bool {
        self.mac(prover, nonce, hello).verify_slice(proof).is_ok()
    }

    /// The password of the status pages.
    pub fn viewer_key(&self) -> String {
        hex(&self.prove(Prover::Viewer, &[], &[]))
    }

    /// Compares in constant time. The token itself is no password, since HTTP would send it in the clear.
    pub fn admits_viewer(&self, password: &str) -> bool {
        let known = self.prove(Prover::Viewer, &[], self.viewer_key().as_bytes());
        self.verify(Prover::Viewer, &[], password.as_bytes(), &known)
    }

    /// For a file that hands the token on.
    pub fn secret(&self) -> &str {
        &self.secret
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// The password of the status pages for a coordinator with this token.
///
/// HTTP sends a password in the clear, and this one grants nothing but reading those pages.
pub fn viewer_key(token: impl AsRef<str>) -> Result<String> {
    Ok(Token::new(token.as_ref())?.viewer_key())
}

/// A fresh token: 256 random bits in hexadecimal.
pub fn generate_token() -> String {
    hex(&random::<[u8; 32]>())
}
