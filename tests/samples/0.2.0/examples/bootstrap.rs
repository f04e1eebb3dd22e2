//! Start-up as a communication library does it: share an id, exchange addresses, and form a ring.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use coordination_service::{Agent, Result};

const TIMEOUT: Duration = Duration::from_secs(60);

pub fn main() -> Result<()> {
    Agent::connect_from_env()?.run(|agent| {
        let (world, rank, size) = (agent.world(), agent.rank(), agent.world_size());
        // Every task gets rank 0's id, and the others' are ignored.
        let id = world.broadcast("id", 0, Some(&rand::random::<[u8; 128]>()), TIMEOUT)?;

        let listener = TcpListener::bind((agent.local_ip(), 0))?;
        let own_address = listener.local_addr()?.to_string();
        let addresses = world.all_gather("addresses", own_address, TIMEOUT)?;
        let next_address = String::from_utf8_lossy(&addresses[(rank + 1) % size]);
        let mut next = TcpStream::connect(next_address.as_ref())?;
        world.barrier("connected", TIMEOUT)?;
        let (mut previous, _) = listener.accept()?;
        previous.set_read_timeout(Some(TIMEOUT))?;

        // Rank 0 starts a count, and each task adds one as it passes.
        let mut count = [0; 8];
        if rank > 0 {
            previous.read_exact(&mut count)?;
        }
        next.write_all(&(u64::from_be_bytes(count) + 1).to_be_bytes())?;
        if rank == 0 {
            previous.read_exact(&mut count)?;
        }
        let hops = u64::from_be_bytes(count);
        println!("rank {rank} of {size}: id {:02x?}, {hops} hops", &id[..4]);
        Ok(())
    })
}
