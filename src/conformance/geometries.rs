//! Chosen and seeded random geometries.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::ops::{Convolution, Pooling, Window};

fn random_windows(seed: u64) -> impl Iterator<Item = ([usize; 4], [usize; 2], Window)> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    std::iter::repeat_with(move || {
        let mut pair = |least, most| [(); 2].map(|()| random.random_range(least..=most));
        let window = Window {
            kernel_size: pair(1, 4),
            stride: pair(1, 3),
            padding: pair(0, 2),
            dilation: pair(1, 2),
        };
        let [inputs, outputs] = pair(1, 7);
        let [groups, batch] = pair(1, 3);
        ([inputs, outputs, groups, batch], pair(1, 13), window)
    })
}

/// Each with its batch size.
pub(super) fn convolutions() -> Vec<(Convolution, usize)> {
    let plain =
        |input, out_channels, window| Convolution { input, out_channels, window, groups: 1 };
    let padded = Window { padding: [1; 2], ..Window::square(3, 1) };
    let mut all = vec![
        // LeNet-5's two, the second with more images than the CPU takes at once.
        (plain([1, 28, 28], 20, Window::square(5, 1)), 2),
        (plain([3, 9, 9], 5, padded), 0),
        (plain([20, 12, 12], 50, Window::square(5, 1)), 5),
        // More channels than any tile has, on either side.
        (plain([70, 3, 4], 400, Window::square(1, 1)), 3),
        (plain([70, 4, 3], 66, padded), 2),
        // Channels that are whole vectors, and others that are not.
        (plain([32, 7, 6], 48, padded), 3),
        (plain([64, 9, 8], 32, Window { stride: [2; 2], ..padded }), 2),
        (plain([16, 6, 7], 24, Window::square(1, 2)), 3),
        (Convolution { groups: 32, ..plain([32, 9, 10], 32, padded) }, 2),
        (
            Convolution {
                groups: 20,
                ..plain([20, 9, 8], 20, Window { stride: [2; 2], ..padded })
            },
            3,
        ),
        (Convolution { groups: 9, ..plain([9, 20, 19], 9, padded) }, 2),
        // Narrow groups: strided rows of several vectors, and an image of several bands.
        (Convolution { groups: 2, ..plain([4, 6, 71], 6, Window { stride: [2; 2], ..padded }) }, 2),
        (plain([1, 70, 61], 1, padded), 1),
        (Convolution { groups: 2, ..plain([4, 5, 5], 70, Window::square(5, 1)) }, 70),
        (
            plain(
                [1, 100, 8],
                8,
                Window { kernel_size: [32, 1], stride: [16, 1], ..Window::square(1, 1) },
            ),
            40,
        ),
        // Whole vectors, and enough of them on every side for a GPU's steady loop.
        (plain([24, 7, 6], 40, padded), 5),
        (
            Convolution {
                groups: 2,
                ..plain([32, 8, 7], 48, Window { dilation: [2, 1], ..padded })
            },
            5,
        ),
        (plain([8, 5, 6], 8, Window { stride: [3, 2], dilation: [2; 2], ..padded }), 2),
        (plain([24, 9, 9], 40, Window { stride: [2, 1], ..padded }), 5),
    ];
    let random =
        random_windows(1).map(|([inputs, outputs, groups, batch], [height, width], window)| {
            (
                Convolution {
                    groups,
                    ..plain([inputs * groups, height, width], outputs * groups, window)
                },
                batch,
            )
        });
    all.extend(random.filter(|(convolution, _)| convolution.check().is_ok()).take(30));
    all
}

pub(super) fn poolings() -> Vec<Pooling> {
    let halved = [[3, 24, 24], [2, 4, 10], [5, 8, 8], [2, 7, 9]]
        .map(|input| Pooling { input, window: Window::square(2, 2) });
    let random = random_windows(2).map(|([channels, ..], [height, width], window)| Pooling {
        input: [channels, height, width],
        window,
    });
    halved.into_iter().chain(random.filter(|pooling| pooling.check().is_ok()).take(20)).collect()
}
