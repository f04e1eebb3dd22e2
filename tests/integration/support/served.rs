//! A coordinator for one test, which its clients reach directly or, with `THROUGH_RELAY` set, through a relay.

use std::net::SocketAddr;
use std::ops::Deref;

use coordination_service::internal::client_of;
use coordination_service::{Coordinator, CoordinatorBuilder, Relay};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const THROUGH_RELAY: &str = "THROUGH_RELAY";

/// A function that takes a `&Coordinator` sees the coordinator's own address, so one that connects takes this.
#[derive(Debug)]
pub struct Served {
    /// It is dropped first, so that its clients hear of its stop.
    coordinator: Coordinator,
    relay: Option<Relay>,
}

impl Served {
    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        (self.relay.as_ref()).map_or(self.coordinator.address(), Relay::address)
    }
}

impl Deref for Served {
    type Target = Coordinator;

    fn deref(&self) -> &Coordinator {
        &self.coordinator
    }
}

pub fn serve(builder: CoordinatorBuilder) -> Served {
    let mut served = serve_directly(builder);
    if std::env::var_os(THROUGH_RELAY).is_some() {
        let relay = Relay::builder(client_of(&served));
        served.relay = Some(relay.bind("127.0.0.1:0").unwrap());
    }
    served
}

/// For a test of the coordinator's own connections, which a relay would take over.
pub fn serve_directly(builder: CoordinatorBuilder) -> Served {
    // Tests share one process, and so one descriptor limit.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
    Served {
        coordinator: builder.bind("127.0.0.1:0").unwrap(),
        relay: None,
    }
}
