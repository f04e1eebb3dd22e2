//! A recoverable job that goes on without a task that dies, and lets its replacement in.
//!
//! ```sh
//! coordinator run -n 3 --recoverable worker --max-restarts 5 -- target/release/examples/rejoin
//! ```
//!
//! Kill a worker while it runs. The others carry on, and hand the new process their state.

use std::thread;
use std::time::Duration;

use coordination_service::{Agent, Code, Group, Reduction, Result};

const STEPS: i64 = 500;
const TIMEOUT: Duration = Duration::from_secs(120);

/// Stands for a model, of which every member has the same copy.
#[derive(Default)]
struct State {
    step: i64,
    total: i64,
}

/// Gives every member the newest state. Both numbers only rise, so the greatest are the newest.
fn catch_up(group: &Group, state: &mut State) -> Result<()> {
    let own = [state.step, state.total];
    let newest = group.all_reduce("state", &own, Reduction::Max, TIMEOUT)?;
    state.step = newest[0];
    state.total = newest[1];
    Ok(())
}

/// Works with one group, until the job is done or the group must change.
fn work_with(group: &Group, state: &mut State) -> Result<()> {
    catch_up(group, state)?;
    println!("in a group of {} from step {}", group.size(), state.step);
    while state.step < STEPS {
        // Stands for real work.
        thread::sleep(Duration::from_millis(10));
        let sum = group.all_reduce("gradient", &[1], Reduction::Sum, TIMEOUT)?;
        state.total += sum[0];
        state.step += 1;
        // Every member gets the same answer, so all stop after the same step.
        if group.has_newcomers("newcomers", TIMEOUT)? {
            break;
        }
    }
    Ok(())
}

pub fn main() -> Result<()> {
    Agent::connect_from_env()?.run(|agent| {
        let mut state = State::default();
        while state.step < STEPS {
            let group = agent.live_group(TIMEOUT)?;
            // A process that comes too late gets a group without the others, and must not start over.
            if agent.store().try_get("finished")?.is_some() {
                println!("the job has already finished");
                return Ok(());
            }
            match work_with(&group, &mut state) {
                // A member has died. Every survivor sees that at the same round.
                Err(error) if error.code() == Code::Internal => {}
                outcome => outcome?,
            }
        }
        agent.store().set("finished", "")?;
        println!("finished with the total {}", state.total);
        Ok(())
    })
}
