//! A job that hosts run, as `coordinator run` does. Only a launcher needs this module.
//!
//! The coordinator has a [`Policy`], and decides which hosts run each generation. Each host's process
//! enlists as a [`Host`], carries out its [`Order`]s, and sends [`Report`]s.
//!
//! ```
//! use coordination_service::hosts::{Host, Offer, Order, Policy, Report};
//! use coordination_service::{Coordinator, Store};
//!
//! let coordinator = Coordinator::builder().hosts(Policy::new(1, 1)).bind("127.0.0.1:0")?;
//! let host = Host::enlist(Store::connect(coordinator.address())?, Offer::new("n01", 8))?;
//! let status = loop {
//!     match host.next_order()? {
//!         Order::Wait { roll_call, .. } => host.report(Report::Ready { roll_call, port: 0 })?,
//!         // Start the tasks here, report each exit, and kill them if the lease runs out.
//!         Order::Run { placement, .. } => host.report(Report::Idle { generation: placement.generation })?,
//!         Order::Stop { generation, .. } => host.report(Report::Stopped { generation, output: vec![] })?,
//!         Order::Exit { status, .. } => break status,
//!         _ => {}
//!     }
//! };
//! assert_eq!(status, 0);
//! # Ok::<(), coordination_service::Error>(())
//! ```

pub use crate::agent::host::Host;
pub use crate::environment::MeetingPoint;
pub use crate::protocol::hosts::{
    Demand, ExitKind, Failure, Notice, Offer, Order, Placement, Policy, Report, RolePlace,
    TaskOrder,
};
