//! Admitting a client's connection, whether it comes directly or by a relay's link.

use std::net::IpAddr;
use std::sync::Arc;

use super::effects::Effects;
use super::shared::{Core, Shared};
use crate::error::{Code, Result, error};
use crate::front::connection::Connection;
use crate::front::link::LinkId;
use crate::protocol::{Hello, Role, SessionParams};
use crate::state::{Input, Response};

/// The way by which a hello has come.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    Direct(&'a Arc<Connection>),
    Link(LinkId),
}

/// A connection that is to be welcomed.
pub struct Admitted {
    pub rank: Option<u32>,
    pub params: SessionParams,
    /// The direct connection that had the same slot, which the caller must cut.
    pub replaced: Option<Arc<Connection>>,
}

impl Shared {
    /// Gives a hello to the rules. If they welcome it, `route` becomes the client's only route.
    pub fn admit(
        &self,
        core: &mut Core,
        hello: &Hello,
        route: Route<'_>,
        reached_at: Option<IpAddr>,
        effects: &mut Effects,
    ) -> Result<Admitted> {
        core.check_running()?;
        let rank = core.state.config().check_hello(hello)?;
        let is_sentinel = hello.role() == Role::Sentinel;
        if matches!(route, Route::Direct(_)) && !is_sentinel {
            let room = core.registry.check_room(hello, rank);
            let is_new_task = rank.is_some() && hello.slot.is_none() && hello.resume.is_none();
            room.map_err(
                |refusal| match (&self.capacity.shortage, is_new_task, refusal.code()) {
                    // A task would try again until its timeout.
                    (Some(shortage), true, Code::ResourceExhausted) => {
                        error!(FailedPrecondition, "{shortage}")
                    }
                    _ => refusal,
                },
            )?;
        }
        let input = Input::Attach {
            hello: hello.clone(),
            reached_at,
        };
        let output = self.step(core, input);
        let mut replaced = None;
        if let Some(Response::Welcome(_)) = output.response {
            let client = hello.client;
            let former_link = match route {
                Route::Direct(_) if is_sentinel => None,
                Route::Direct(connection) => {
                    // Other threads can post to the connection from here on, and the welcome must be first.
                    connection.hold_posts();
                    replaced = core.registry.insert(hello, rank, connection.clone());
                    core.relayed.remove(client)
                }
                Route::Link(link) => {
                    effects.close(core.registry.remove_client(client));
                    core.registry.end_reservation(rank);
                    core.relayed.insert(link, hello.connection())
                }
            };
            core.dismiss(client, former_link, effects);
        }
        match self.address(core, output, effects) {
            Some(Response::Welcome(params)) => Ok(Admitted {
                rank,
                params,
                replaced,
            }),
            Some(Response::Refusal(refusal)) => Err(refusal),
            _ => unreachable!("the rules welcome or refuse every hello"),
        }
    }
}
