//! Runs a launch: one block after another, and a block's warps in turn, each until it must wait.

use crate::execute::Spaces;
use crate::mbarrier::Barriers;
use crate::shared::{Shared, WARPS};
use crate::warp::{Pause, Warp};
use crate::{Fault, Kernel, Memory};

/// A grid of one-dimensional blocks.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Blocks along x and y.
    pub grid: [u32; 2],
    /// Threads per block, in whole warps.
    pub threads: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: usize,
}

impl Launch {
    pub(crate) fn check(&self, kernel: &Kernel) -> Result<(), Fault> {
        let within = (1..1 << 31).contains(&self.grid[0])
            && (1..1 << 16).contains(&self.grid[1])
            && (1..=kernel.max_threads.unwrap_or(1024).min(32 * WARPS as u32))
                .contains(&self.threads)
            && self.threads.is_multiple_of(32)
            && kernel.static_shared + self.shared_bytes <= kernel.max_shared;
        if within {
            Ok(())
        } else {
            Err(format!("{}: {self:?} is past the launch limits", kernel.name))
        }
    }
}

/// Runs a kernel to its end, with one byte string for each of its parameters.
pub fn run(
    kernel: &Kernel,
    launch: Launch,
    arguments: &[&[u8]],
    global: &mut Memory,
) -> Result<(), Fault> {
    launch.check(kernel)?;
    if !arguments
        .iter()
        .map(|bytes| bytes.len())
        .eq(kernel.parameters.iter().map(|range| range.len()))
    {
        return Err(format!("{}: the arguments do not match the parameters", kernel.name));
    }
    let parameters = kernel.lay_out(arguments);
    let mut warps: Vec<_> =
        (0..launch.threads as usize / 32).map(|index| Warp::new(kernel, index)).collect();
    for y in 0..launch.grid[1] {
        for x in 0..launch.grid[0] {
            warps.iter_mut().for_each(|warp| warp.start([x, y, launch.threads, launch.grid[0]]));
            let shared = Shared::new(kernel.static_shared + launch.shared_bytes);
            run_block(
                kernel,
                &mut warps,
                &mut Spaces {
                    kernel,
                    global,
                    shared,
                    barriers: Barriers::default(),
                    parameters: &parameters,
                },
            )
            .map_err(|fault| format!("{}, block ({x}, {y}), {fault}", kernel.name))?;
        }
    }
    Ok(())
}

fn run_block(kernel: &Kernel, warps: &mut [Warp], spaces: &mut Spaces<'_>) -> Result<(), Fault> {
    let mut pauses = vec![None; warps.len()];
    loop {
        let changes = spaces.barriers.changes;
        for (warp, pause) in warps.iter_mut().zip(&mut pauses) {
            if matches!(pause, None | Some(Pause::Mbarrier(_))) {
                *pause = Some(warp.run(kernel, spaces)?);
            }
        }
        let all = || pauses.iter().flatten().copied();
        if let Some(Pause::Mbarrier(line)) = all().find(|pause| matches!(pause, Pause::Mbarrier(_)))
        {
            if spaces.barriers.changes == changes {
                return Err(format!(
                    "PTX line {line}: deadlock: no warp can complete this mbarrier's phase"
                ));
            }
            continue;
        }
        let Some(Pause::Barrier(line)) = all().find(|pause| *pause != Pause::Exited) else {
            return Ok(());
        };
        if all().any(|pause| pause != Pause::Barrier(line)) {
            return Err(format!(
                "PTX line {line}: divergent barrier: only some of the block's warps arrive"
            ));
        }
        spaces.shared.pass_barrier();
        pauses.fill(None);
    }
}
