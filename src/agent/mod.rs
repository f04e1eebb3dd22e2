//! The client side: a task's agent, stores and groups, over sessions that outlive their connections.

mod alarm;
mod barriers;
mod builder;
mod call;
mod collectives;
mod dial;
mod group;
mod handle;
mod heartbeat;
mod link;
mod member;
mod pending;
mod resilience;
mod search;
mod sections;
mod session;
mod store;
mod watch;

pub use builder::{AgentBuilder, StoreBuilder};
pub(crate) use builder::{Host, HostPlan, Reach};
pub use collectives::{Gathered, Number};
pub use group::Group;
pub use handle::Agent;
pub use member::AgentState;
pub use pending::Pending;
pub use resilience::Section;
pub use store::Store;
pub use watch::{Watch, WatchEvent};
