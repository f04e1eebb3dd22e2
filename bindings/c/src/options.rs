//! The settings of a connection.

use std::ffi::c_char;
use std::time::Duration;

use coordination_service::{AgentBuilder, StoreBuilder};

use crate::arguments::{required, seconds, text};
use crate::boundary::attempt;
use crate::error::coord_error;

/// Settings for connecting an agent or a store. They override the environment's.
#[derive(Default)]
pub struct coord_options {
    token: Option<String>,
    no_auth: Option<bool>,
    run_id: Option<String>,
    tls: Option<bool>,
    tls_ca: Option<String>,
    tls_name: Option<String>,
    /// The certificate and its key.
    tls_cert: Option<(String, String)>,
    connect_timeout: Option<Duration>,
    request_timeout: Option<Duration>,
}

/// The two builders have the same methods, but no trait in common.
macro_rules! configure {
    ($name:ident, $builder:ty) => {
        pub fn $name(mut builder: $builder, options: Option<&coord_options>) -> $builder {
            let Some(options) = options else {
                return builder;
            };
            if let Some(token) = &options.token {
                builder = builder.token(token);
            }
            if let Some(no_auth) = options.no_auth {
                builder = builder.no_auth(no_auth);
            }
            if let Some(run_id) = &options.run_id {
                builder = builder.run_id(run_id);
            }
            if let Some(tls) = options.tls {
                builder = builder.tls(tls);
            }
            if let Some(path) = &options.tls_ca {
                builder = builder.tls_ca(path);
            }
            if let Some(name) = &options.tls_name {
                builder = builder.tls_name(name);
            }
            if let Some((cert, key)) = &options.tls_cert {
                builder = builder.tls_cert(cert).tls_key(key);
            }
            if let Some(timeout) = options.connect_timeout {
                builder = builder.connect_timeout(timeout);
            }
            if let Some(timeout) = options.request_timeout {
                builder = builder.request_timeout(timeout);
            }
            builder
        }
    };
}
configure!(configure_agent, AgentBuilder);
configure!(configure_store, StoreBuilder);

/// Makes options in which nothing is set. It never returns NULL.
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_new() -> Box<coord_options> {
    Box::default()
}

/// Sets the secret that both ends prove, in place of the one in `~/.coordinator-token`. It is never sent.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_options_set_token(
    options: Option<&mut coord_options>,
    token: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        required(options, "options")?.token = Some(text(token, "token")?.to_owned());
        Ok(())
    })
}

/// With true and no token, proves none, for a coordinator that has `--no-auth`.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_set_no_auth(
    options: Option<&mut coord_options>,
    no_auth: bool,
) -> Option<Box<coord_error>> {
    attempt(|| {
        required(options, "options")?.no_auth = Some(no_auth);
        Ok(())
    })
}

/// Sets the run that the coordinator must belong to.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_options_set_run_id(
    options: Option<&mut coord_options>,
    run_id: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        required(options, "options")?.run_id = Some(text(run_id, "run_id")?.to_owned());
        Ok(())
    })
}

/// Encrypts every connection, or with false none. By default those beyond loopback are encrypted.
/// Without an authority it needs a token of 32 characters.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_set_tls(
    options: Option<&mut coord_options>,
    tls: bool,
) -> Option<Box<coord_error>> {
    attempt(|| {
        let options = required(options, "options")?;
        options.tls = Some(tls);
        if !tls {
            (options.tls_ca, options.tls_name, options.tls_cert) = (None, None, None);
        }
        Ok(())
    })
}

/// Turns TLS on, and trusts only a coordinator with a certificate from an authority in this PEM file.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_options_set_tls_ca(
    options: Option<&mut coord_options>,
    path: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        required(options, "options")?.tls_ca = Some(text(path, "path")?.to_owned());
        Ok(())
    })
}

/// Sets the name that the coordinator's certificate must be for. By default it is the address's host.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_options_set_tls_name(
    options: Option<&mut coord_options>,
    name: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        required(options, "options")?.tls_name = Some(text(name, "name")?.to_owned());
        Ok(())
    })
}

/// Turns TLS on, and gives the PEM files with this end's certificate and its key.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_options_set_tls_cert(
    options: Option<&mut coord_options>,
    cert_path: *const c_char,
    key_path: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (cert, key) = (text(cert_path, "cert_path")?, text(key_path, "key_path")?);
        required(options, "options")?.tls_cert = Some((cert.to_owned(), key.to_owned()));
        Ok(())
    })
}

/// Sets how long connecting may take in all. That is 5 minutes by default.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_set_connect_timeout(
    options: Option<&mut coord_options>,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| {
        required(options, "options")?.connect_timeout = Some(seconds(timeout, "timeout")?);
        Ok(())
    })
}

/// Bounds each call that takes no timeout. By default only the heartbeat timeout does.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_set_request_timeout(
    options: Option<&mut coord_options>,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| {
        required(options, "options")?.request_timeout = Some(seconds(timeout, "timeout")?);
        Ok(())
    })
}

/// Frees options. What was connected with them does not need them.
#[unsafe(no_mangle)]
pub extern "C" fn coord_options_free(options: Option<Box<coord_options>>) {
    drop(options);
}
