//! What each instruction does to a warp's registers and to memory.

use std::collections::VecDeque;

use crate::decode::{Address, BarrierOp, Op, Space, Transfer};
use crate::mbarrier::Barriers;
use crate::program::Register;
use crate::shared::Shared;
use crate::tensor_map::BoxStore;
use crate::wgmma::Started;
use crate::{Fault, Kernel, Lanes, Memory, TensorMap, lanes_of, tensor_core};

/// The memory that a block's warps see.
pub(crate) struct Spaces<'a> {
    pub global: &'a mut Memory,
    pub shared: Shared,
    pub barriers: Barriers,
    pub kernel: &'a Kernel,
    pub parameters: &'a [u8],
}

/// Asynchronous work: what has been started, and the groups that have been committed.
#[derive(Clone)]
struct Groups<T> {
    open: Vec<T>,
    committed: VecDeque<Vec<T>>,
}

impl<T> Groups<T> {
    fn new() -> Self {
        Self { open: Vec::new(), committed: VecDeque::new() }
    }

    fn commit(&mut self) {
        self.committed.push_back(std::mem::take(&mut self.open));
    }

    fn is_empty(&self) -> bool {
        self.open.is_empty() && self.committed.iter().all(Vec::is_empty)
    }

    /// Takes all but the newest `pending` groups.
    fn finish(&mut self, pending: usize) -> impl Iterator<Item = T> {
        self.committed.drain(..self.committed.len().saturating_sub(pending)).flatten()
    }
}

/// A warp's state, apart from where its lanes are in the code.
pub(crate) struct Threads {
    pub warp: usize,
    pub registers: Vec<Lanes>,
    /// Each lane's copies, as their shared addresses and sizes.
    copies: Vec<Groups<(u64, usize)>>,
    /// Each lane's stores through tensor maps.
    stores: Vec<Groups<BoxStore>>,
    wgmmas: Groups<Started>,
    /// Whether `wgmma.fence` has run since registers were last loaded from shared memory.
    fenced: bool,
}

impl Threads {
    pub(crate) fn new(warp: usize, registers: Vec<Lanes>) -> Self {
        Self {
            warp,
            registers,
            copies: vec![Groups::new(); 32],
            stores: vec![Groups::new(); 32],
            wgmmas: Groups::new(),
            fenced: false,
        }
    }

    fn set(&mut self, register: Register, values: Lanes, active: u32) {
        if active == u32::MAX {
            self.registers[register] = values;
        } else {
            lanes_of(active).for_each(|lane| self.registers[register][lane] = values[lane]);
        }
    }

    fn address(&self, address: Address, lane: usize, alignment: usize) -> Result<u64, Fault> {
        let address = self.registers[address.base][lane].wrapping_add(address.offset);
        if address.is_multiple_of(alignment as u64) {
            return Ok(address);
        }
        Err(format!("misaligned access: {address:#x} is no multiple of {alignment}"))
    }

    fn tensor_map(&self, at: Address, lane: usize, parameters: &[u8]) -> Result<TensorMap, Fault> {
        let start = self.address(at, lane, 64)? as usize;
        TensorMap::decode(parameters.get(start..).unwrap_or_default())
    }

    fn thread(&self, lane: usize) -> usize {
        32 * self.warp + lane
    }

    /// Returns false if the instruction has to wait, and has done nothing.
    pub(crate) fn execute(
        &mut self,
        op: &Op,
        active: u32,
        spaces: &mut Spaces<'_>,
    ) -> Result<bool, Fault> {
        self.count_traffic(op, active, spaces.global);
        let registers = &self.registers;
        let get = |register: Register| &registers[register];
        match *op {
            Op::Alu { ref run, to, from } => self.set(to, run(from.map(get)), active),
            Op::Pack { to, halves, bits } => {
                let [low, high] =
                    halves.map(|half| get(half).map(|value| value & ((1 << bits) - 1)));
                self.set(to, std::array::from_fn(|lane| high[lane] << bits | low[lane]), active);
            }
            Op::Unpack { halves, from, bits } => {
                let whole = *get(from);
                self.set(halves[0], whole.map(|value| value & ((1 << bits) - 1)), active);
                self.set(halves[1], whole.map(|value| value >> bits & ((1 << bits) - 1)), active);
            }
            Op::Load(ref transfer) => {
                lanes_of(active).try_for_each(|lane| self.load(transfer, lane, spaces))?
            }
            Op::Store(ref transfer) => {
                lanes_of(active).try_for_each(|lane| self.store(transfer, lane, spaces))?
            }
            Op::Atomic { adds, to, address, operand } => {
                for lane in lanes_of(active) {
                    let (address, mut bytes) = (self.address(address, lane, 4)?, [0; 4]);
                    spaces.global.read(address, &mut bytes)?;
                    let before = u32::from_le_bytes(bytes);
                    let operand = self.registers[operand][lane] as u32;
                    let after = match adds {
                        true => before.wrapping_add(operand),
                        false if before >= operand => 0,
                        false => before + 1,
                    };
                    spaces.global.write(address, &after.to_le_bytes())?;
                    self.registers[to][lane] = before.into();
                }
            }
            Op::CopyAsync { to, from, size, valid } => {
                for lane in lanes_of(active) {
                    let (to, from) =
                        (self.address(to, lane, size)?, self.address(from, lane, size)?);
                    let (mut bytes, valid) = ([0; 16], self.registers[valid][lane] as u32 as usize);
                    let source = bytes[..size]
                        .get_mut(..valid)
                        .ok_or("the source size passes the copy's size")?;
                    if valid > 0 {
                        spaces.global.read(from, source)?;
                    }
                    spaces.shared.start_copy(to, &bytes[..size], self.thread(lane))?;
                    self.copies[lane].open.push((to, size));
                }
            }
            Op::CommitCopies => lanes_of(active).for_each(|lane| self.copies[lane].commit()),
            Op::WaitForCopies { pending } => lanes_of(active).for_each(|lane| {
                let thread = self.thread(lane);
                self.copies[lane]
                    .finish(pending)
                    .for_each(|(address, size)| spaces.shared.finish_copy(address, size, thread));
            }),
            Op::Shuffle { to, in_range, from, source, butterfly } => {
                let source = |lane: usize| {
                    (get(source)[lane] as usize % 32) ^ if butterfly { lane } else { 0 }
                };
                self.set(to, std::array::from_fn(|lane| get(from)[source(lane)]), active);
                in_range.inspect(|&predicate| self.set(predicate, [1; 32], active));
            }
            Op::Elect { elected } => {
                self.set(elected, std::array::from_fn(|lane| u64::from(lane == 0)), active)
            }
            Op::SyncWarp => _ = spaces.shared.release(self.warp),
            Op::FenceProxy => spaces.shared.fence_proxy(self.warp),
            Op::StoreBox { map, corner, from } => {
                for lane in lanes_of(active) {
                    let store = BoxStore {
                        map: self.tensor_map(map, lane, spaces.parameters)?,
                        corner: corner.map(|at| u64::from(self.registers[at][lane] as u32)),
                        from: u64::from(self.address(from, lane, 128)? as u32),
                    };
                    store.read(&mut spaces.shared, self.warp)?;
                    self.stores[lane].open.push(store);
                }
            }
            Op::CommitStores => lanes_of(active).for_each(|lane| self.stores[lane].commit()),
            Op::WaitForStores { pending } => {
                for lane in lanes_of(active) {
                    for store in self.stores[lane].finish(pending) {
                        store.finish(&mut spaces.shared, spaces.global, self.warp)?;
                    }
                }
            }
            Op::Return if lanes_of(active).any(|lane| !self.stores[lane].is_empty()) => {
                return Err("a thread ends while its store still reads shared memory".into());
            }
            Op::LoadMatrices { ref to, address, transposed } => {
                let mut rows = [[0; 16]; 32];
                for (lane, row) in rows.iter_mut().enumerate() {
                    spaces.shared.read(self.address(address, lane, 16)?, row, self.thread(lane))?;
                }
                for (&register, matrix) in to.iter().zip(rows.chunks(8)) {
                    self.set(register, tensor_core::distribute(matrix, transposed), active);
                }
                self.fenced = false;
            }
            Op::Mma { kind, d, a, b, c } => {
                for (register, values) in
                    d.into_iter().zip(kind.multiply(a.map(get), b.map(get), c.map(get)))
                {
                    self.set(register, values, active);
                }
            }
            Op::FenceWgmma => self.fenced = true,
            Op::Wgmma(_) if !self.fenced => {
                return Err("wgmma with no wgmma.fence before it".into());
            }
            Op::Wgmma(ref wgmma) => {
                self.wgmmas.open.push(wgmma.start(registers, &mut spaces.shared, self.warp)?)
            }
            Op::CommitWgmmas => self.wgmmas.commit(),
            Op::WaitForWgmmas { pending } => {
                self.wgmmas.finish(pending).try_for_each(|wgmma| {
                    wgmma.finish(
                        &mut self.registers,
                        &mut spaces.shared,
                        self.warp,
                        spaces.kernel.renames_registers,
                    )
                })?;
            }
            Op::Mbarrier { address, ref op } => {
                for lane in lanes_of(active) {
                    if !self.use_barrier(self.address(address, lane, 8)?, op, lane, spaces)? {
                        return Ok(false);
                    }
                }
            }
            Op::Branch { .. } | Op::Return | Op::Barrier | Op::Nothing { .. } => {}
        }
        Ok(true)
    }

    fn use_barrier(
        &mut self,
        address: u64,
        op: &BarrierOp,
        lane: usize,
        spaces: &mut Spaces<'_>,
    ) -> Result<bool, Fault> {
        let (Spaces { global, shared, barriers, parameters, .. }, thread) =
            (spaces, self.thread(lane));
        let value = |register: Register| self.registers[register][lane] as u32;
        match *op {
            BarrierOp::Init { arrivals } => {
                barriers.init(shared, address, value(arrivals), thread)?
            }
            BarrierOp::Invalidate => barriers.invalidate(shared, address, thread)?,
            BarrierOp::Arrive { bytes } => {
                barriers.arrive(shared, address, value(bytes), thread)?
            }
            BarrierOp::Wait { done, parity } => {
                let complete = barriers.test(shared, address, value(parity) & 1, thread)?;
                self.registers[done][lane] = complete.into();
                return Ok(complete);
            }
            BarrierOp::CopyBox { to, map, corner } => {
                let to = u64::from(self.address(to, lane, 128)? as u32);
                let map = self.tensor_map(map, lane, parameters)?;
                let bytes = map.read(global, corner.map(|register| value(register).into()), to)?;
                shared.start_copy(to, &bytes, thread)?;
                barriers.add_copy(shared, address, (to, bytes.len()), thread)?;
            }
        }
        Ok(true)
    }

    fn count_traffic(&self, op: &Op, active: u32, global: &mut Memory) {
        let Some(traffic) = &mut global.traffic else { return };
        let accesses = |address: Address, size: &dyn Fn(usize) -> usize| {
            let one = |lane: usize| {
                (lane, self.registers[address.base][lane].wrapping_add(address.offset), size(lane))
            };
            lanes_of(active).map(one).collect::<Vec<_>>()
        };
        match *op {
            Op::Load(ref transfer) | Op::Store(ref transfer) => {
                let all = accesses(transfer.address, &|_| transfer.width * transfer.values.len());
                match transfer.space {
                    Space::Shared => traffic.shared(&all),
                    Space::Global => traffic.global(&all, false),
                    Space::Param => {}
                }
            }
            Op::LoadMatrices { address, .. } => traffic.shared(&accesses(address, &|_| 16)),
            Op::CopyAsync { to, from, size, valid } => {
                traffic.shared(&accesses(to, &|_| size));
                traffic.global(
                    &accesses(from, &|lane| self.registers[valid][lane] as u32 as usize),
                    true,
                );
            }
            _ => {}
        }
    }

    fn load(
        &mut self,
        transfer: &Transfer,
        lane: usize,
        spaces: &mut Spaces<'_>,
    ) -> Result<(), Fault> {
        let bytes = &mut [0; 32][..transfer.width * transfer.values.len()];
        let address = self.address(transfer.address, lane, bytes.len())?;
        match transfer.space {
            Space::Global => spaces.global.read(address, bytes)?,
            Space::Shared => spaces.shared.read(address, bytes, self.thread(lane))?,
            Space::Param => {
                let from = spaces
                    .parameters
                    .get(address as usize..)
                    .and_then(|rest| rest.get(..bytes.len()));
                bytes.copy_from_slice(from.ok_or("out-of-bounds parameter access")?);
            }
        }
        for (&register, value) in transfer.values.iter().zip(bytes.chunks(transfer.width)) {
            self.registers[register][lane] =
                value.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
        }
        Ok(())
    }

    fn store(
        &self,
        transfer: &Transfer,
        lane: usize,
        spaces: &mut Spaces<'_>,
    ) -> Result<(), Fault> {
        let bytes = &mut [0; 32][..transfer.width * transfer.values.len()];
        let address = self.address(transfer.address, lane, bytes.len())?;
        for (&register, value) in transfer.values.iter().zip(bytes.chunks_mut(transfer.width)) {
            value.copy_from_slice(&self.registers[register][lane].to_le_bytes()[..transfer.width]);
        }
        match transfer.space {
            Space::Global => spaces.global.write(address, bytes),
            Space::Shared => spaces.shared.write(address, bytes, self.thread(lane)),
            Space::Param => Err("parameters are read-only".into()),
        }
    }
}
