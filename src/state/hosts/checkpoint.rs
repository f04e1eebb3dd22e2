//! Whether tasks that exited after a notice had stopped at its sync point, or had finished their work.
//!
//! Both end with the status 0. But after a notice, each heartbeat says how far its task has come.

use crate::protocol::{Heartbeat, record};

/// How many sync points are kept. Tasks that go on soon rule out all but the latest two.
const KEPT_POINTS: usize = 16;

#[derive(Clone)]
pub struct Point {
    pub step: u64,
    /// The least and the most progress that was past it.
    pub beyond: Option<(u64, u64)>,
}
record!(Point: step, beyond);

impl Point {
    /// A task sends a heartbeat as it reaches the point. So it went on if a later one came further.
    fn was_left_behind(&self) -> bool {
        self.beyond.is_some_and(|(least, most)| least < most)
    }
}

/// What the tasks have done since they were given a notice.
#[derive(Clone, Default)]
pub struct Checkpoint {
    /// An earlier one still counts, since another notice may come while the tasks stop at it.
    pub points: Vec<Point>,
    /// A task has said how far it came in the end.
    pub has_last_word: bool,
}
record!(Checkpoint: points, has_last_word);

impl Checkpoint {
    pub fn settle(&mut self, step: u64) {
        self.points.retain(|point| !point.was_left_behind());
        // The last place is the latest point's.
        self.points.truncate(KEPT_POINTS - 1);
        self.points.push(Point { step, beyond: None });
    }

    pub fn hear(&mut self, heartbeat: &Heartbeat) {
        let Some(progress) = heartbeat.proposal else {
            return;
        };
        self.has_last_word |= heartbeat.goodbye.is_some();
        for point in self
            .points
            .iter_mut()
            .filter(|point| progress.step > point.step)
        {
            let (least, most) = point.beyond.unwrap_or((progress.step, progress.step));
            point.beyond = Some((least.min(progress.step), most.max(progress.step)));
        }
    }

    pub fn has_stopped_them(&self) -> bool {
        self.points.iter().any(|point| match point.beyond {
            Some(_) => !point.was_left_behind(),
            // With the last heartbeats lost, running the end of a job again is better than calling half a job done.
            None => !self.has_last_word,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::sync_point::Proposal;

    #[test]
    fn a_second_notice_does_not_hide_a_stop_at_the_first() {
        let progress = |step, goodbye| Heartbeat {
            proposal: Some(Proposal { notice: 1, step }),
            goodbye,
            ..Heartbeat::default()
        };
        for (last_progress, has_stopped) in [(9, true), (20, false)] {
            let mut checkpoint = Checkpoint::default();
            checkpoint.settle(8);
            checkpoint.hear(&progress(9, None));
            checkpoint.settle(9);
            if !has_stopped {
                checkpoint.hear(&progress(10, None));
            }
            checkpoint.hear(&progress(last_progress, Some(String::new())));
            assert_eq!(checkpoint.has_stopped_them(), has_stopped);
        }
    }
}
