//! The key that NCCL's watchdog checks on every rank each second, to hear that another rank has timed out.
//!
//! Behind a relay, a watch of it stands in for those checks. The key is only a signal that is polled, so hearing
//! of another connection's write a moment later changes nothing. No other key is treated so.

use crossbeam_channel::TryRecvError;

use super::keys::Keys;
use super::wire::Call;
use crate::agent::Watch;
use crate::error::Result;

const POLLED: &[u8] = b"/exception_dump";
/// A watch takes one of the agent's calls, so it ends once its connection has been idle for so many seconds.
pub const IDLE_SECONDS: i64 = 5;

/// One connection's watch, since the key was last found absent.
#[derive(Default)]
pub struct Poll(Option<Watch>);

impl Poll {
    pub fn is_watching(&self) -> bool {
        self.0.is_some()
    }

    /// Give it every call. Returns whether the key is present, if that is what the call asks.
    pub fn take(&mut self, keys: &Keys, call: &Call) -> Result<Option<bool>> {
        match call {
            Call::Check(wanted) if wanted == &[POLLED] => return self.check(keys).map(Some),
            Call::Check(_) | Call::Get(_) | Call::Wait(_) => {}
            // A connection must see its own write.
            _ => self.0 = None,
        }
        Ok(None)
    }

    fn check(&mut self, keys: &Keys) -> Result<bool> {
        let is_quiet = |watch: &Watch| watch.events().try_recv() == Err(TryRecvError::Empty);
        if self.0.as_ref().is_some_and(is_quiet) {
            return Ok(false);
        }
        self.0 = None;
        let is_present = keys.check(&[POLLED.to_vec()])?;
        if !is_present {
            // A new watch reports a key that has been written since.
            self.0 = keys.watch_if_relayed(POLLED);
        }
        Ok(is_present)
    }
}
