//! Two-dimensional tensor maps of 16-bit values, and copies through them. A box's rows are 64 or 128
//! bytes long, and have the swizzle of that size.

use crate::shared::Shared;
use crate::{Fault, Memory};

const MAGIC: u64 = 0x7E45_0A3A_9000_0001;

/// Moves a shared address's 16-byte chunk within its row, as TMA and wgmma both do.
pub(crate) fn swizzle(address: u64, row_bytes: u64) -> u64 {
    address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4
}

/// What `cuTensorMapEncodeTiled` is told. Pairs are columns, then rows.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    /// The first element.
    pub address: u64,
    /// The matrix's size.
    pub sizes: [u64; 2],
    /// Bytes from one row to the next.
    pub pitch: u64,
    /// The size of one copy.
    pub boxed: [u64; 2],
}

impl TensorMap {
    /// The opaque form, if the driver's rules allow the map.
    pub fn encode(self) -> Result<[u8; 128], Fault> {
        let Self { address, sizes, pitch, boxed } = self;
        let valid = (address | pitch).is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && (2 * sizes[0]..1 << 40).contains(&pitch)
            && matches!(boxed[0], 32 | 64)
            && (1..=256).contains(&boxed[1]);
        let mut bytes = [0; 128];
        let words = [MAGIC, address, sizes[0], sizes[1], pitch, boxed[0], boxed[1]];
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(words)
            .for_each(|(to, word)| *to = word.to_le_bytes());
        if valid { Ok(bytes) } else { Err(format!("{self:?} breaks the rules of a tensor map")) }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let words: Vec<_> =
            bytes.as_chunks().0.iter().take(7).copied().map(u64::from_le_bytes).collect();
        match words[..] {
            [MAGIC, address, cols, rows, pitch, width, height] => {
                Ok(Self { address, sizes: [cols, rows], pitch, boxed: [width, height] })
            }
            _ => Err("this is not a tensor map".into()),
        }
    }

    fn box_bytes(&self) -> usize {
        (2 * self.boxed[0] * self.boxed[1]) as usize
    }

    /// Calls `visit` for each chunk of a box that lies in the matrix, with its global address, and
    /// with its bytes' place in the box at the shared address `shared`.
    fn for_each_chunk(
        &self,
        global: &mut Memory,
        [col0, row0]: [u64; 2],
        shared: u64,
        mut visit: impl FnMut(&mut Memory, u64, std::ops::Range<usize>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let row_bytes = 2 * self.boxed[0];
        let len = 2 * self.sizes[0].saturating_sub(col0).min(self.boxed[0]);
        for row in row0..self.sizes[1].min(row0 + self.boxed[1]) {
            let start = self.address + row * self.pitch + 2 * col0;
            if let Some(traffic) = &mut global.traffic {
                traffic.global(&[(0, start, len as usize)], true);
            }
            for byte in (0..len).step_by(16) {
                let at = swizzle(shared + (row - row0) * row_bytes + byte, row_bytes) - shared;
                visit(global, start + byte, at as usize..(at + (len - byte).min(16)) as usize)?;
            }
        }
        Ok(())
    }

    /// The box at a corner, as it will lie at the shared address `to`. Outside the matrix it is zero.
    pub(crate) fn read(
        &self,
        global: &mut Memory,
        corner: [u64; 2],
        to: u64,
    ) -> Result<Vec<u8>, Fault> {
        let mut bytes = vec![0; self.box_bytes()];
        self.for_each_chunk(global, corner, to, |global, address, place| {
            global.read(address, &mut bytes[place])
        })?;
        Ok(bytes)
    }
}

/// A store in flight. It reads its box when it starts and again when it is waited for, and only the
/// second reading reaches the matrix.
#[derive(Clone)]
pub(crate) struct BoxStore {
    pub map: TensorMap,
    pub corner: [u64; 2],
    pub from: u64,
}

impl BoxStore {
    pub(crate) fn read(&self, shared: &mut Shared, warp: usize) -> Result<Vec<[u8; 16]>, Fault> {
        let chunks = (0..self.map.box_bytes() as u64).step_by(16);
        chunks.map(|offset| shared.read_async(self.from + offset, warp)).collect()
    }

    pub(crate) fn finish(
        &self,
        shared: &mut Shared,
        global: &mut Memory,
        warp: usize,
    ) -> Result<(), Fault> {
        let chunks = self.read(shared, warp)?;
        self.map.for_each_chunk(global, self.corner, self.from, |global, address, place| {
            global.write(address, &chunks.as_flattened()[place])
        })
    }
}
