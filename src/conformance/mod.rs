//! The conformance suite, which holds every op of any back end to the reference.
//!
//! The tests run it on the CPU, on a PTX interpreter and on a real GPU, and `sparse-vd check` runs
//! it on yours. Outputs start as NaN inside a margin of NaN, and a NaN never passes.
//!
//! ```
//! let device = sparse_vd::Device::cpu()?;
//! for case in sparse_vd::conformance::cases().iter().filter(|case| case.group() == "kl") {
//!     case.run(&device)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod geometries;
mod known;
mod known_layers;
mod passes;
mod products;
mod pruning;
mod rig;
mod sparse;
mod state;
mod units;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::ops::ImageLayout;
use crate::{Activation, Device, Error, Estimator, Noise};
use products::{Product, Variant};
use rig::{Placement, Rig};

/// Noise with every coordinate in use.
const NOISE: Noise =
    Noise { key: 0x0123_4567_89AB_CDEF, draw: 0x8000_0007, row_offset: 0x8000_0003 };

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The device returned an error.
    #[error(transparent)]
    Device(#[from] Error),
    /// The device returned wrong values.
    #[error("{0}")]
    Mismatch(String),
}

type Run = Box<dyn Fn(&Device) -> Result<(), Failure> + Send + Sync>;

type Exercised = dyn Fn(&mut Rig) -> Result<(), Failure> + Send + Sync;

/// One check of one op.
pub struct Case {
    group: &'static str,
    name: String,
    /// The size of its output.
    values: usize,
    run: Run,
}

impl Case {
    /// The op that it checks, or `known_values`.
    pub fn group(&self) -> &'static str {
        self.group
    }

    /// What sets it apart in its group.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is one of the few cases that take most of the time.
    pub fn is_large(&self) -> bool {
        self.values > 100_000
    }

    /// Runs it at the device's precision.
    pub fn run(&self, device: &Device) -> Result<(), Failure> {
        (self.run)(device)
    }
}

const VARIANTS: [Variant; 4] = [
    Variant::Full,
    Variant::Integers,
    Variant::Bare(Activation::Relu),
    Variant::Bare(Activation::Tanh),
];
const PLACEMENTS: [Placement; 3] = [Placement::Whole, Placement::Padded, Placement::Unaligned];

/// Sizes of products, as rows, columns and depth, each with how it is placed and exercised.
fn product_settings() -> Vec<(Product, Placement)> {
    let mut settings = Vec::new();
    for (seed, estimator) in (0..).zip(Estimator::ALL.map(Some).into_iter().chain([None])) {
        let mut add = |size: [usize; 3], variant, placement| {
            // The reference makes per-example noise one value at a time.
            // The mean shares its kernels with a shared sample.
            if matches!(estimator, Some(own) if own != Estimator::PerExample)
                || size.iter().product::<usize>() < 400_000
            {
                settings.push((Product { size, convolution: None, estimator, variant }, placement));
            }
        };
        for size in [[1, 1, 1], [3, 5, 7], [64, 64, 64], [65, 33, 131], [100, 10, 300]] {
            // With LRT, every variant meets every placement.
            for turn in 0..if estimator == Some(Estimator::Lrt) { 12 } else { 4 } {
                add(size, VARIANTS[turn % 4], PLACEMENTS[turn % 3]);
            }
        }
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        for turn in 0..8 {
            add(
                [(); 3].map(|()| random.random_range(1..160)),
                VARIANTS[turn % 4],
                PLACEMENTS[turn % 3],
            );
        }
        for size in [[0, 4, 4], [4, 0, 4], [4, 4, 0], [1, 700, 9], [700, 1, 9], [3, 9, 8200]] {
            add(size, Variant::Full, Placement::Padded);
        }
        // Outputs that the copy engine stores, in boxes that overhang them.
        add([20, 40, 24], Variant::Bare(Activation::Relu), Placement::Padded);
        // Past one tile of the CPU's, both ways.
        add([401, 419, 70], Variant::Bare(Activation::Relu), Placement::Unaligned);
        add([9, 300, 140], Variant::Bare(Activation::Relu), Placement::Padded);
        // More large tiles than a GPU has multiprocessors.
        if estimator == Some(Estimator::Lrt) {
            add([1450, 1530, 137], Variant::Full, Placement::Padded);
        }
    }
    settings
}

const LAYOUTS: [ImageLayout; 2] = [ImageLayout::ChannelsFirst, ImageLayout::ChannelsLast];

/// Every case, grouped by op.
pub fn cases() -> Vec<Case> {
    type Exercise = fn(Product, &mut Rig) -> Result<(), Failure>;
    let products: [(_, Exercise); 4] = [
        ("forward", Product::forward),
        ("backward_input", Product::backward_input),
        ("backward_weight", Product::backward_weight),
        ("backward_update", Product::backward_update),
    ];
    let mut cases = Vec::new();
    let mut add = |group, name, values, placement: Placement, case: Box<Exercised>| {
        let run: Run = Box::new(move |device| Rig::compare(device, placement, &case));
        cases.push(Case { group, name: format!("{name} {placement:?}"), values, run });
    };
    for (group, exercise) in products {
        for (product @ Product { size: [rows, cols, depth], estimator, variant, .. }, placement) in
            product_settings()
        {
            // The reference's optimiser is too slow for the largest.
            if group == "backward_update"
                && (rows * cols > 1 << 20 || estimator.is_none() && rows > 9)
            {
                continue;
            }
            let name = format!("{} {rows}x{cols}x{depth} {variant:?}", name_of(estimator));
            add(group, name, rows * cols, placement, Box::new(move |rig| exercise(product, rig)));
        }
    }
    for (pass, (_, exercise)) in products.into_iter().take(3).enumerate() {
        for (turn, (of, batch)) in geometries::convolutions().into_iter().enumerate() {
            let estimators = [
                Some(Estimator::Lrt),
                Some(Estimator::Flipout),
                Some(Estimator::Lrt),
                Some(Estimator::Shared),
                None,
            ];
            let estimator = estimators[turn % 5];
            let variant = VARIANTS[turn % 4];
            let depth =
                [of.weights()[1], of.group()[0] * of.window.taps(), batch * of.positions()][pass];
            let product =
                Product { size: [0, 0, depth], convolution: Some((of, batch)), estimator, variant };
            for layout in LAYOUTS {
                let op = products[pass].0;
                let name =
                    format!("{op} {} {batch} x {of:?} {variant:?} {layout:?}", name_of(estimator));
                let run = move |rig: &mut Rig| {
                    rig.device = rig.device.with_layout(layout);
                    exercise(product, rig)
                };
                let values = batch * of.positions() * of.out_channels;
                add("convolution", name, values, PLACEMENTS[turn % 3], Box::new(run));
            }
        }
    }
    for (turn, (convolution, batch)) in geometries::convolutions().into_iter().take(14).enumerate()
    {
        let layout = LAYOUTS[turn % 2];
        let run = move |rig: &mut Rig| {
            rig.device = rig.device.with_layout(layout);
            passes::forward_mean(rig, Some(convolution), [batch, 0, 0])
        };
        let values = batch * convolution.positions() * convolution.out_channels;
        let name = format!("{batch} x {convolution:?} {layout:?}");
        add("forward_mean", name, values, PLACEMENTS[turn % 3], Box::new(run));
    }
    let sizes = [[1, 1, 1], [1, 75, 530], [3, 20, 41], [0, 4, 4], [37, 401, 270]];
    for (size @ [batch, outputs, _], placement) in
        sizes.into_iter().zip(PLACEMENTS.into_iter().cycle())
    {
        let run = move |rig: &mut Rig| passes::forward_mean(rig, None, size);
        add("forward_mean", format!("{size:?}"), batch * outputs, placement, Box::new(run));
    }
    for (pooling, placement) in
        geometries::poolings().into_iter().zip(PLACEMENTS.into_iter().cycle())
    {
        let average = Box::new(move |rig: &mut Rig| units::average_pool(rig, pooling));
        add("average_pool", format!("{pooling:?}"), 1, placement, average);
        add(
            "max_pool",
            format!("{pooling:?}"),
            1,
            placement,
            Box::new(move |rig| units::max_pool(rig, pooling)),
        );
    }
    for (chain, placement) in sparse::chains().into_iter().zip(PLACEMENTS.into_iter().cycle()) {
        add(
            "sparse_forward",
            format!("{chain:?}"),
            chain.batch,
            placement,
            Box::new(move |rig| chain.run(rig)),
        );
    }
    let shapes =
        [[1, 1], [3, 7], [0, 5], [5, 0], [40, 64], [37, 300], [2, 2051], [1100, 3], [530, 521]];
    for (group, pass) in passes::ALL.into_iter().chain(units::ALL) {
        for (shape @ [rows, cols], placement) in
            shapes.into_iter().zip(PLACEMENTS.into_iter().cycle())
        {
            add(
                group,
                format!("{rows}x{cols}"),
                rows * cols,
                placement,
                Box::new(move |rig| pass(rig, shape)),
            );
        }
    }
    let known = |&(name, run): &(&str, known::Known)| Case {
        group: "known_values",
        name: name.into(),
        values: 1,
        run: Box::new(run),
    };
    cases.extend(known::ALL.iter().chain(known_layers::ALL).map(known));
    let groups = Vec::from_iter(cases.iter().map(Case::group));
    cases.sort_by_cached_key(|case| groups.iter().position(|&group| group == case.group));
    cases
}

fn name_of(estimator: Option<Estimator>) -> String {
    estimator.map_or("mean".into(), |estimator| estimator.to_string())
}

/// Fails, listing the first few, unless each value is within `allowed(want)` of its counterpart.
fn expect_close(
    name: &str,
    got: &[f64],
    want: &[f64],
    cols: usize,
    allowed: impl Fn(f64) -> f64,
) -> Result<(), Failure> {
    let close = |at: usize| {
        got.get(at)
            .is_some_and(|got| *got == want[at] || (got - want[at]).abs() <= allowed(want[at]))
    };
    let wrong: Vec<_> = (0..want.len()).filter(|&at| !close(at)).collect();
    if wrong.is_empty() {
        return Ok(());
    }
    let describe = |&at: &usize| {
        format!(
            "[{}, {}] is {:e}, not {:e}",
            at / cols,
            at % cols,
            got.get(at).unwrap_or(&f64::NAN),
            want[at]
        )
    };
    let first: Vec<_> = wrong.iter().take(4).map(describe).collect();
    Err(Failure::Mismatch(format!(
        "`{name}` is wrong in {} of {} values: {}",
        wrong.len(),
        want.len(),
        first.join("; ")
    )))
}
