//! The client side: a task's agent, stores and groups, over sessions that outlive their connections.

mod arrivals;
mod barriers;
mod builder;
mod collectives;
mod group;
mod handle;
pub mod host;
mod item;
mod join;
mod lock;
mod member;
mod operator;
mod pending;
mod resilience;
pub(crate) mod session;
mod store;
mod tracker;
mod watch;

#[cfg(test)]
mod tests;

pub use builder::{AgentBuilder, StoreBuilder};
pub(crate) use builder::{ConnectOptions, HostPlan, Hosted};
pub use collectives::{Gathered, Number};
pub use group::Group;
pub use handle::Agent;
pub(crate) use handle::Host;
pub use item::ItemGuard;
pub use lock::LockGuard;
pub use member::AgentState;
pub use pending::Pending;
pub use resilience::Section;
pub use store::Store;
pub use tracker::Tracker;
pub use watch::{Watch, WatchEvent};
