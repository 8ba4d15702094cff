//! Sparse VD's linear layer in candle's own ops, to compare with.

use candle_core::{Result, Tensor};
use sparse_vd_candle::Parameters;

/// `xi` is the noise of each output.
pub fn forward(all: Parameters<&Tensor>, x: &Tensor, xi: &Tensor) -> Result<Tensor> {
    let s = all.spread.expect("Sparse VD has a spread").exp()?;
    let kept = all.theta.detach().sqr()?.gt(&(s.detach() * (-3f64).exp())?)?.to_dtype(x.dtype())?;
    let mean =
        x.matmul(&(all.theta * kept)?.t()?)?.broadcast_add(all.bias.expect("it has a bias"))?;
    mean + ((x.sqr()?.matmul(&s.t()?)? + 1e-30)?.sqrt()? * xi)?
}

pub fn kl(all: Parameters<&Tensor>) -> Result<Tensor> {
    let log_alpha =
        (all.spread.expect("Sparse VD has a spread") - (all.theta.sqr()? + 1e-16)?.log()?)?;
    let fit = (candle_nn::ops::sigmoid(&log_alpha.affine(-1.48695, -1.87320)?)? * 0.63576)?;
    (fit + ((log_alpha.neg()?.exp()? + 1.0)?.log()? * 0.5)?)?.sum_all()
}
