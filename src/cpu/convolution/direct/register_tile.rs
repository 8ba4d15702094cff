//! The sums that the direct kernel holds in registers.

use fearless_simd::prelude::*;

use crate::cpu::lanes::{LANES, Register};

/// The rows of a register tile.
pub(super) const STRIP: usize = 6;

/// A strip of windows times one pass of one panel.
#[derive(Clone, Copy)]
pub(super) struct RegisterTile<'a> {
    pub values: *const f32,
    pub strip: &'a [u32],
    pub terms: &'a [u32],
    pub panel: *const f32,
    pub panel_width: usize,
    /// The rows that the sums start from, and their pitch.
    pub first: Option<(*const f32, usize)>,
    pub out: *mut f32,
    pub out_pitch: usize,
    /// The registers of columns that are left.
    pub registers: usize,
}

impl RegisterTile<'_> {
    /// A depthwise tile whose neighbouring windows share two of each three taps. It loads those once,
    /// and sums in the same order as `run`.
    ///
    /// # Safety
    /// As for `run`. The strip must be whole, and it and each triple of terms must rise by `step`.
    #[inline(always)]
    pub(super) unsafe fn slide<S: Simd, V: Register<S>, const REGISTERS: usize>(
        self,
        simd: S,
        step: usize,
    ) {
        // SAFETY: the caller's promise covers every address below.
        unsafe {
            let corner = self.values.add(self.strip[0] as usize);
            let mut sums = self.first_sums::<S, V, STRIP, REGISTERS>(simd);
            for (triple, terms) in self.terms.as_chunks::<3>().0.iter().enumerate() {
                for index in 0..REGISTERS {
                    let pixels = corner.add(terms[0] as usize + index * V::LEN);
                    let mut taps = [V::splat(simd, 0.0); 3];
                    for (tap, weights) in taps.iter_mut().enumerate() {
                        let row = (3 * triple + tap) * self.panel_width;
                        *weights = read(simd, self.panel.add(row + index * V::LEN));
                    }
                    for pixel in 0..STRIP + 2 {
                        let values: V = read(simd, pixels.add(pixel * step));
                        for (tap, &weights) in taps.iter().enumerate() {
                            if let Some(sums) = sums.get_mut(pixel.wrapping_sub(tap)) {
                                sums[index] = values.mul_add(weights, sums[index]);
                            }
                        }
                    }
                }
            }
            self.write(sums);
        }
    }

    /// # Safety
    /// `first` must have so many rows and registers.
    #[inline(always)]
    unsafe fn first_sums<S: Simd, V: Register<S>, const ROWS: usize, const REGISTERS: usize>(
        self,
        simd: S,
    ) -> [[V; REGISTERS]; ROWS] {
        let mut sums = [[V::splat(simd, 0.0); REGISTERS]; ROWS];
        if let Some((first, pitch)) = self.first {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *sum = unsafe { read(simd, first.add(row * pitch + index * V::LEN)) };
                }
            }
        }
        sums
    }

    /// # Safety
    /// `out` must have so many rows and registers.
    #[inline(always)]
    unsafe fn write<S: Simd, V: Register<S>, const ROWS: usize, const REGISTERS: usize>(
        self,
        sums: [[V; REGISTERS]; ROWS],
    ) {
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                sum.store_slice(unsafe {
                    let out = self.out.add(row * self.out_pitch + index * V::LEN);
                    std::slice::from_raw_parts_mut(out, V::LEN)
                });
            }
        }
    }

    /// # Safety
    /// As for `run`, with no more registers than are left.
    #[inline(always)]
    pub(super) unsafe fn run_up_to<
        S: Simd,
        V: Register<S>,
        const REGISTERS: usize,
        const BY_COLUMN: bool,
    >(
        self,
        simd: S,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.registers {
                1 if V::LEN == LANES => self.run::<S, V, 1, BY_COLUMN>(simd),
                2 if V::LEN == LANES => self.run::<S, V, 2, BY_COLUMN>(simd),
                3 if V::LEN == LANES => self.run::<S, V, 3, BY_COLUMN>(simd),
                _ => self.run::<S, V, REGISTERS, BY_COLUMN>(simd),
            }
        }
    }

    /// # Safety
    /// Each window must be readable at each term, and the panel for as many rows. `first` and `out`
    /// must have a row for each window, of `REGISTERS` registers.
    #[inline(always)]
    unsafe fn run<S: Simd, V: Register<S>, const REGISTERS: usize, const BY_COLUMN: bool>(
        self,
        simd: S,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.strip.len() {
                STRIP => self.sum::<S, V, STRIP, REGISTERS, BY_COLUMN>(simd),
                // The rest of a ragged strip goes in pieces.
                count => {
                    let mut rest = self;
                    if count >= 3 {
                        rest = rest.take::<S, V, 3, REGISTERS, BY_COLUMN>(simd);
                    }
                    match count % 3 {
                        1 => rest.sum::<S, V, 1, REGISTERS, BY_COLUMN>(simd),
                        2 => rest.sum::<S, V, 2, REGISTERS, BY_COLUMN>(simd),
                        _ => {}
                    }
                }
            }
        }
    }

    /// Sums the first rows, and returns the others.
    ///
    /// # Safety
    /// As for `sum`.
    #[inline(always)]
    unsafe fn take<
        S: Simd,
        V: Register<S>,
        const ROWS: usize,
        const REGISTERS: usize,
        const BY_COLUMN: bool,
    >(
        self,
        simd: S,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { self.sum::<S, V, ROWS, REGISTERS, BY_COLUMN>(simd) };
        Self {
            strip: &self.strip[ROWS..],
            first: self.first.map(|(first, pitch)| (first.wrapping_add(ROWS * pitch), pitch)),
            out: self.out.wrapping_add(ROWS * self.out_pitch),
            ..self
        }
    }

    /// # Safety
    /// As for `run`, and the strip must have at least `ROWS` windows.
    #[inline(always)]
    unsafe fn sum<
        S: Simd,
        V: Register<S>,
        const ROWS: usize,
        const REGISTERS: usize,
        const BY_COLUMN: bool,
    >(
        self,
        simd: S,
    ) {
        // SAFETY: the caller's promise covers every address below.
        unsafe {
            let mut windows = [self.values; ROWS];
            for (row, window) in windows.iter_mut().enumerate() {
                *window = window.add(*self.strip.get_unchecked(row) as usize);
            }
            // Hidden from the compiler, each window keeps a register, and a term costs no addition.
            let windows = std::hint::black_box(windows);
            let mut sums = self.first_sums::<S, V, ROWS, REGISTERS>(simd);
            let mut panel = self.panel;
            for &term in self.terms {
                let mut right = [V::splat(simd, 0.0); REGISTERS];
                for (index, right) in right.iter_mut().enumerate() {
                    *right = read(simd, panel.add(index * V::LEN));
                }
                panel = panel.wrapping_add(self.panel_width);
                for (sums, window) in sums.iter_mut().zip(windows) {
                    let element = window.add(term as usize);
                    for (index, sum) in sums.iter_mut().enumerate() {
                        let left: V = if BY_COLUMN {
                            read(simd, element.add(index * V::LEN))
                        } else {
                            V::splat(simd, *element)
                        };
                        *sum = left.mul_add(right[index], *sum);
                    }
                }
            }
            self.write(sums);
        }
    }
}

/// # Safety
/// A whole register must be readable there.
#[inline(always)]
unsafe fn read<S: Simd, V: Register<S>>(simd: S, from: *const f32) -> V {
    // SAFETY: the caller's promise.
    V::from_slice(simd, unsafe { std::slice::from_raw_parts(from, V::LEN) })
}
