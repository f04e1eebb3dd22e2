//! The calls that outlast their callers: those that were given up, and a departure that is not yet confirmed.

use std::time::Duration;

use super::Session;
use crate::error::Result;

impl Session {
    pub fn set_settling(&self, slot: u32, is_settling: bool) {
        self.state.lock().slots.set_settling(slot, is_settling);
        self.changed.notify_all();
    }

    /// Waits until no call that was given up has anything left to undo, which a departed task could not do.
    pub fn await_settling(&self) -> Result<()> {
        self.wait_while(Duration::MAX, |state| {
            !state.slots.are_settled() && state.ended.is_none()
        })
        .map(drop)
    }

    pub fn set_departing(&self, slot: u32) {
        self.state.lock().slots.set_departing(slot);
    }

    /// Ends every call but the departure and those that are settling, without the coordinator's help.
    pub fn dismiss_calls(&self) {
        self.state.lock().slots.dismiss();
        self.changed.notify_all();
    }

    pub fn is_dismissed(&self, slot: u32) -> bool {
        self.state.lock().slots.is_dismissed(slot)
    }
}
