//! Answering the reads that may wait for keys. Only the first to ask a question pays for its keys.

use std::time::Duration;

use super::Store;
use super::gets::{Contents, Get};
use super::question::Question;
use crate::budget::Payload;
use crate::error::Result;
use crate::state::answer::Answer;
use crate::state::call::{Caller, Outcome, Step, Time, Wait};

impl Store {
    pub(super) fn contents(&self) -> Contents<'_> {
        Contents {
            keys: &self.keys,
            queues: &self.queues,
        }
    }

    /// Without a timeout it does not wait, and its answer is 0 if a key is absent.
    pub(super) fn read(
        &mut self,
        now: Time,
        caller: &Caller,
        question: Question,
        timeout: Option<Duration>,
    ) -> Outcome {
        if let Some(answer) = self.keys.answers.get(&question) {
            return Ok(Step::Done(answer.clone()));
        }
        let mut first = None;
        if !self.gets.is_asked(&question) {
            let mut get = self.new_get(question.clone())?;
            if let Some(answer) = get.advance(self.contents()) {
                get.leave_answer(&answer, &mut self.keys);
                return answer.map(Step::Done);
            }
            first = Some(get);
        }
        let Some(timeout) = timeout else {
            return Ok(Step::Done(Answer::number(0)));
        };
        caller.check_may_wait()?;
        if let Some(get) = first {
            let charge = self.budget.overdraw(get.cost())?;
            self.gets.open(get, charge);
        }
        self.gets.add(caller.call, &question);
        self.deadlines.set(caller.call, now, timeout);
        Ok(Step::Wait(Wait::Store))
    }

    fn new_get(&self, question: Question) -> Result<Get> {
        let keys: Result<_> = question.keys.iter().map(|path| self.key(path)).collect();
        let empty = || Payload::new(Vec::new(), &self.budget).keep_anyway();
        let queues_value = question.counts_queues.then(empty);
        Ok(Get::new(question, keys?, queues_value))
    }

    /// Moves on the gets that waited for a key or a queue of this name.
    pub(super) fn serve_gets(&mut self, name: &str) {
        (self.gets).serve(name, &mut self.keys, &self.queues, &mut self.completed);
    }
}
