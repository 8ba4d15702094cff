//! A block's shared memory, which knows who last touched each part of it.
//!
//! Two accesses race if one writes and no chain of barriers orders them. Each warp carries a vector
//! clock, so a race is found whatever order the interpreter happens to run the warps in.

use crate::Fault;

/// The most warps in a block.
pub(crate) const WARPS: usize = 16;
/// The warps, and then the mbarriers, which stand for the copies that complete on them.
pub(crate) const AGENTS: usize = WARPS + 24;

/// How much of each agent's past is known to have happened.
pub(crate) type Clock = [u32; AGENTS];

/// Stands for more than one lane.
const SEVERAL: u8 = u8::MAX;

pub(crate) fn merge(into: &mut Clock, from: &Clock) {
    into.iter_mut().zip(from).for_each(|(into, from)| *into = (*into).max(*from));
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    /// Any reader may see it.
    #[default]
    Copied,
    /// TMA and wgmma see it only after the writer's proxy fence.
    Stored,
    /// An asynchronous copy has started, and has not been waited for.
    InFlight,
}

/// The last write to two bytes. The default is none.
#[derive(Clone, Copy, Default)]
struct Write {
    time: u32,
    agent: u8,
    lane: u8,
    kind: Kind,
}

/// Each warp's last read of 16 bytes, with its lane.
#[derive(Clone, Copy, Default)]
struct Reads {
    times: [u32; WARPS],
    lanes: [u8; WARPS],
}

pub(crate) struct Shared {
    bytes: Vec<u8>,
    writes: Vec<Write>,
    reads: Vec<Reads>,
    clocks: [Clock; WARPS],
    /// When each warp last fenced for the asynchronous proxy.
    fences: [u32; WARPS],
}

impl Shared {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            bytes: vec![0xFF; size],
            writes: vec![Write::default(); size.div_ceil(2)],
            reads: vec![Reads::default(); size.div_ceil(16)],
            clocks: std::array::from_fn(|warp| {
                std::array::from_fn(|agent| u32::from(agent == warp))
            }),
            fences: [0; WARPS],
        }
    }

    /// Ends a stretch of a warp's work, which orders its lanes, and returns what it knows.
    pub(crate) fn release(&mut self, warp: usize) -> Clock {
        let known = self.clocks[warp];
        self.clocks[warp][warp] += 1;
        known
    }

    pub(crate) fn acquire(&mut self, warp: usize, known: &Clock) {
        merge(&mut self.clocks[warp], known);
    }

    pub(crate) fn pass_barrier(&mut self) {
        let mut known = [0; AGENTS];
        (0..WARPS).for_each(|warp| merge(&mut known, &self.release(warp)));
        (0..WARPS).for_each(|warp| self.acquire(warp, &known));
    }

    pub(crate) fn fence_proxy(&mut self, warp: usize) {
        self.fences[warp] = self.release(warp)[warp];
    }

    /// Checks an access against the past, and returns its range.
    fn check(
        &self,
        address: u64,
        len: usize,
        thread: usize,
        writes: bool,
    ) -> Result<std::ops::Range<usize>, Fault> {
        // Shared addresses are 32 bits wide, whatever register holds them.
        let (start, size) = (address as u32 as usize, self.bytes.len());
        if start + len > size {
            return Err(format!("out-of-bounds shared access: {len} bytes at {start} of {size}"));
        }
        let (warp, known) = (thread / 32, &self.clocks[thread / 32]);
        let ordered = |agent: usize, time: u32, lane: u8| {
            time < known[agent]
                || time == known[agent] && (agent != warp || usize::from(lane) == thread % 32)
        };
        let earlier = &self.writes[start / 2..(start + len).div_ceil(2)];
        if earlier.iter().any(|write| write.kind == Kind::InFlight) {
            return Err(format!(
                "shared address {start} is used while an asynchronous copy to it is in flight"
            ));
        }
        let after_reads =
            |reads: &Reads| (0..WARPS).all(|by| ordered(by, reads.times[by], reads.lanes[by]));
        if earlier.iter().all(|write| ordered(write.agent.into(), write.time, write.lane))
            && (!writes
                || self.reads[start / 16..(start + len).div_ceil(16)].iter().all(after_reads))
        {
            return Ok(start..start + len);
        }
        Err(format!(
            "race on shared address {start}: another thread used it with no barrier between"
        ))
    }

    /// An aligned read of up to 16 bytes.
    pub(crate) fn read(&mut self, address: u64, to: &mut [u8], thread: usize) -> Result<(), Fault> {
        let (range, warp, lane) =
            (self.check(address, to.len(), thread, false)?, thread / 32, (thread % 32) as u8);
        let (reads, now) = (&mut self.reads[range.start / 16], self.clocks[warp][warp]);
        reads.lanes[warp] =
            if reads.times[warp] == now && reads.lanes[warp] != lane { SEVERAL } else { lane };
        reads.times[warp] = now;
        to.copy_from_slice(&self.bytes[range]);
        Ok(())
    }

    /// A read by the tensor cores or by TMA, on a warp's behalf.
    pub(crate) fn read_async(&mut self, address: u64, warp: usize) -> Result<[u8; 16], Fault> {
        let mut chunk = [0; 16];
        self.read(address, &mut chunk, 32 * warp)?;
        let unfenced = |write: &Write| {
            write.kind == Kind::Stored && self.fences[usize::from(write.agent)] < write.time
        };
        if self.writes[address as usize / 2..][..8].iter().any(unfenced) {
            return Err(format!(
                "wgmma or TMA reads shared address {address}, which was stored with no proxy fence"
            ));
        }
        Ok(chunk)
    }

    fn write_as(
        &mut self,
        kind: Kind,
        address: u64,
        from: &[u8],
        thread: usize,
    ) -> Result<(), Fault> {
        let range = self.check(address, from.len(), thread, true)?;
        self.bytes[range].copy_from_slice(from);
        self.mark(address, from.len(), self.write_by(thread, kind));
        Ok(())
    }

    fn write_by(&self, thread: usize, kind: Kind) -> Write {
        Write {
            time: self.clocks[thread / 32][thread / 32],
            agent: (thread / 32) as u8,
            lane: (thread % 32) as u8,
            kind,
        }
    }

    fn mark(&mut self, address: u64, len: usize, write: Write) {
        self.writes[address as u32 as usize / 2..][..len.div_ceil(2)].fill(write);
    }

    pub(crate) fn write(&mut self, address: u64, from: &[u8], thread: usize) -> Result<(), Fault> {
        self.write_as(Kind::Stored, address, from, thread)
    }

    /// A copy may land at any time from its start to its wait, so it counts as a write at both.
    pub(crate) fn start_copy(
        &mut self,
        address: u64,
        from: &[u8],
        thread: usize,
    ) -> Result<(), Fault> {
        self.write_as(Kind::InFlight, address, from, thread)
    }

    pub(crate) fn finish_copy(&mut self, address: u64, len: usize, thread: usize) {
        self.mark(address, len, self.write_by(thread, Kind::Copied));
    }

    /// Only those who wait for this phase of the mbarrier will know of the copy.
    pub(crate) fn finish_bulk_copy(&mut self, address: u64, len: usize, agent: usize, phase: u32) {
        self.mark(
            address,
            len,
            Write { time: phase, agent: agent as u8, lane: 0, kind: Kind::Copied },
        );
    }
}
