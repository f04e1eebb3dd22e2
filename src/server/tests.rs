//! Races between the coordinator's threads, in which the test plays the thread that is starved.

use std::thread;
use std::time::Duration;

use crate::budget::Payload;
use crate::protocol::Request;
use crate::state::{CallId, Input};
use crate::{Agent, Coordinator};

#[test]
fn a_stop_does_not_overtake_the_replies_to_a_shutdown() {
    let builder = Coordinator::builder().reconnect_grace(Duration::ZERO);
    let coordinator = builder.tasks(2).bind("127.0.0.1:0").unwrap();
    let shared = &coordinator.shared;
    let [first, last] = [0, 1].map(|rank| Agent::builder(coordinator.address(), rank));
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| first.connect()?.shutdown());
        let last = last.connect().unwrap();
        while coordinator.status().parked_calls == 0 {
            thread::sleep(Duration::from_millis(1));
        }

        // The last arrival's thread finishes the generation, and stalls with the replies in hand.
        let arrival = Input::Request {
            call: CallId {
                client: last.incarnation(),
                slot: 1,
            },
            sequence: 1,
            request: Request::Shutdown,
            payload: Ok(Payload::new(Vec::new(), &shared.front.budget)),
        };
        let mut core = shared.core.lock();
        let mut output = shared.step(&mut core, arrival);
        let mut replies = Default::default();
        core.routes
            .address(std::mem::take(&mut output.replies), &mut replies);
        shared.carry_out(core, output);

        coordinator.wait().unwrap();
        scope.spawn(|| coordinator.stop());
        // Past both the wait for the tasks and the wait for the last writes, of 250 ms each.
        thread::sleep(Duration::from_secs(1));
        replies.send();
        assert_eq!(shutdown.join().unwrap(), Ok(()));
    });
}

#[cfg(feature = "state-dir")]
mod with_a_state_directory {
    use std::path::PathBuf;

    use super::*;
    use crate::error::error;

    const LONG: Duration = Duration::from_secs(10);

    fn running_task() -> (PathBuf, Coordinator, Agent) {
        let path = std::env::temp_dir().join(format!("state-{}", rand::random::<u64>()));
        let builder = Coordinator::builder()
            .tasks(1)
            .state_dir(&path)
            .fsync(false);
        let builder = builder.heartbeat_timeout(Duration::from_secs(3));
        let coordinator = builder.bind("127.0.0.1:0").unwrap();
        let agent = Agent::builder(coordinator.address(), 0).connect().unwrap();
        (path, coordinator, agent)
    }

    #[test]
    fn a_failed_commit_does_not_undo_an_abort() {
        let (path, coordinator, agent) = running_task();
        let mut disk = coordinator.shared.disk_fault.lock();
        *disk = Some(error!(ResourceExhausted, "the disk is full"));
        coordinator.abort("enough");
        drop(disk);
        let cause = agent.errors().recv_timeout(LONG).unwrap();
        assert!(cause.message().contains("enough"), "{cause}");
        drop((agent, coordinator));
        std::fs::remove_dir_all(path).unwrap();
    }

    #[cfg(feature = "cli")]
    #[test]
    fn a_failed_commit_leaves_the_history_file_equal_to_the_history() {
        use crate::output::history_file::HistoryFile;
        use crate::status::{HistoryEntry, HistoryKind};

        let (path, coordinator, agent) = running_task();
        let file_path = path.with_extension("history");
        let mut file = HistoryFile::open(&file_path).unwrap();
        let mut disk = coordinator.shared.disk_fault.lock();
        *disk = Some(error!(ResourceExhausted, "the disk is full"));
        coordinator.abort("enough");
        // The entry of the failure is about to be undone, and its id given to another.
        file.update(&coordinator);
        drop(disk);
        agent.errors().recv_timeout(LONG).unwrap();
        file.update(&coordinator);
        coordinator.stop();
        file.close(&coordinator);

        let text = std::fs::read_to_string(&file_path).unwrap();
        let entry = |line: &str| HistoryEntry::from_json(line.as_bytes()).unwrap();
        let kinds = text.lines().map(|line| entry(line).kind);
        let kinds = Vec::from_iter(kinds.filter(|kind| *kind != HistoryKind::Reconnected));
        assert_eq!(
            kinds,
            [
                HistoryKind::Formed,
                HistoryKind::Refused,
                HistoryKind::Failed
            ]
        );
        let history = coordinator.history_after(0);
        assert!(
            text.lines().eq(history.iter().map(HistoryEntry::to_json)),
            "{text}"
        );
        assert!(
            text.contains("the disk is full") && !text.contains("is back"),
            "{text}"
        );
        drop((agent, coordinator));
        std::fs::remove_dir_all(path).unwrap();
        std::fs::remove_file(file_path).unwrap();
    }

    #[test]
    fn a_stop_does_not_overtake_a_root_cause_that_waits_for_the_disk() {
        let (path, coordinator, agent) = running_task();
        let disk = coordinator.shared.disk_fault.lock();
        coordinator.abort("enough");
        coordinator.shared.apply(Input::Stop);
        // There is a heartbeat meanwhile.
        let early = agent.errors().recv_timeout(Duration::from_millis(1200));
        drop(disk);
        let cause = early
            .or_else(|_| agent.errors().recv_timeout(LONG))
            .unwrap();
        assert!(cause.message().contains("enough"), "{cause}");
        drop((agent, coordinator));
        std::fs::remove_dir_all(path).unwrap();
    }
}
