//! A block's mbarriers. Copies complete on one only when a thread is waiting for them.

use crate::Fault;
use crate::shared::{AGENTS, Clock, Shared, WARPS, merge};

struct Barrier {
    address: Option<u32>,
    arrivals: u32,
    pending: u32,
    /// The bytes expected, less those that have landed.
    bytes: i64,
    /// The phases completed.
    phases: u32,
    /// The shared address and size of each copy in flight.
    copies: Vec<(u64, usize)>,
    /// What all who have arrived knew.
    arrived: Clock,
    /// The same, as of the last completed phase.
    published: Clock,
}

#[derive(Default)]
pub(crate) struct Barriers {
    barriers: Vec<Barrier>,
    /// Counts every change, so that a deadlock can be told from a wait.
    pub changes: u64,
}

impl Barriers {
    pub(crate) fn init(
        &mut self,
        shared: &mut Shared,
        address: u64,
        arrivals: u32,
        thread: usize,
    ) -> Result<(), Fault> {
        if WARPS + self.barriers.len() == AGENTS {
            return Err("too many mbarriers for the interpreter".into());
        }
        self.barriers.push(Barrier {
            address: Some(address as u32),
            arrivals,
            pending: arrivals,
            bytes: 0,
            phases: 0,
            copies: Vec::new(),
            arrived: [0; AGENTS],
            published: [0; AGENTS],
        });
        shared.write(address, &[0; 8], thread)
    }

    /// Using a barrier reads its memory, so a use that races with its initialisation is caught.
    fn find(&mut self, shared: &mut Shared, address: u64, thread: usize) -> Result<usize, Fault> {
        shared.read(address, &mut [0; 8], thread)?;
        let index =
            self.barriers.iter().rposition(|barrier| barrier.address == Some(address as u32));
        index.ok_or_else(|| format!("there is no mbarrier at shared address {}", address as u32))
    }

    pub(crate) fn invalidate(
        &mut self,
        shared: &mut Shared,
        address: u64,
        thread: usize,
    ) -> Result<(), Fault> {
        self.find(shared, address, thread).map(|index| self.barriers[index].address = None)
    }

    pub(crate) fn arrive(
        &mut self,
        shared: &mut Shared,
        address: u64,
        expected_bytes: u32,
        thread: usize,
    ) -> Result<(), Fault> {
        let index = self.find(shared, address, thread)?;
        self.complete(shared, index);
        let barrier = &mut self.barriers[index];
        barrier.pending =
            barrier.pending.checked_sub(1).ok_or("more arrivals than the mbarrier counts")?;
        barrier.bytes += i64::from(expected_bytes);
        merge(&mut barrier.arrived, &shared.release(thread / 32));
        self.changes += 1;
        Ok(())
    }

    pub(crate) fn add_copy(
        &mut self,
        shared: &mut Shared,
        address: u64,
        copy: (u64, usize),
        thread: usize,
    ) -> Result<(), Fault> {
        let index = self.find(shared, address, thread)?;
        self.barriers[index].copies.push(copy);
        self.changes += 1;
        Ok(())
    }

    /// Whether the phase with this parity is complete.
    pub(crate) fn test(
        &mut self,
        shared: &mut Shared,
        address: u64,
        parity: u32,
        thread: usize,
    ) -> Result<bool, Fault> {
        let index = self.find(shared, address, thread)?;
        // A phase with no copies ends with its last arrival, whoever is waiting.
        if self.barriers[index].phases % 2 == parity || self.barriers[index].bytes == 0 {
            self.complete(shared, index);
        }
        let barrier = &self.barriers[index];
        if barrier.phases % 2 != parity {
            shared.acquire(thread / 32, &barrier.published);
        }
        Ok(barrier.phases % 2 != parity)
    }

    /// Once all have arrived, lands the oldest copies until no byte is owed, and ends the phase.
    fn complete(&mut self, shared: &mut Shared, index: usize) {
        let barrier = &mut self.barriers[index];
        while barrier.pending == 0 && barrier.bytes > 0 && !barrier.copies.is_empty() {
            let (address, len) = barrier.copies.remove(0);
            shared.finish_bulk_copy(address, len, WARPS + index, barrier.phases + 1);
            barrier.bytes -= len as i64;
        }
        if barrier.pending == 0 && barrier.bytes == 0 {
            barrier.phases += 1;
            barrier.arrived[WARPS + index] = barrier.phases;
            (barrier.pending, barrier.published) = (barrier.arrivals, barrier.arrived);
        }
    }
}
