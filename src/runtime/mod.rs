//! A front with the calls, options and error codes of XLA's distributed runtime service.
//!
//! Nodes are numbered `0..num_nodes`. It uses the same engine and wire as [`Agent`](crate::Agent), so
//! `coordinator status` works on it too. New programs should prefer `Agent`.
//!
//! ```
//! use std::time::Duration;
//! use coordination_service::runtime::{Client, Service};
//!
//! let service = Service::builder(1).bind("127.0.0.1:0")?;
//! let client = Client::builder(service.address(), 0).build()?;
//! client.connect()?;
//! client.key_value_set("id", b"42")?;
//! assert_eq!(client.blocking_key_value_get("id", Duration::from_secs(5))?, b"42");
//! client.shutdown()?;
//! # Ok::<(), coordination_service::Error>(())
//! ```

mod client;
mod service;

pub use client::{Client, ClientBuilder};
pub use service::{Service, ServiceBuilder};
