//! Parsers of the values that flags take.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use sparse_vd::ops::MAX_RATE;
use sparse_vd::optim::{MAX_KL_WEIGHT, Sparsity};
use sparse_vd::{Method, Threshold};

fn number(text: &str, expected: &str, valid: impl Fn(f64) -> bool) -> Result<f64, String> {
    let value = text.parse().ok().filter(|&value: &f64| value.is_finite() && valid(value));
    value.ok_or_else(|| format!("expected {expected}"))
}

pub fn positive(text: &str) -> Result<f64, String> {
    number(text, "a positive number", |value| value > 0.0)
}

pub fn not_negative(text: &str) -> Result<f64, String> {
    number(text, "a number that is not negative", |value| value >= 0.0)
}

pub fn kl_weight(text: &str) -> Result<f64, String> {
    number(text, &format!("a number from 0 to {MAX_KL_WEIGHT}"), |value| {
        (0.0..=MAX_KL_WEIGHT).contains(&value)
    })
}

pub fn rate(text: &str) -> Result<f32, String> {
    number(text, &format!("a number from 0 to {MAX_RATE}"), |value| {
        (0.0..=MAX_RATE).contains(&(value as f32))
    })
    .map(|rate| rate as f32)
}

pub fn fraction(text: &str) -> Result<f64, String> {
    number(text, "a number between 0 and 1", |value| value > 0.0 && value < 1.0)
}

pub fn threshold(text: &str) -> Result<Threshold, String> {
    Threshold::new(number(text, "a number", |_| true)? as f32).map_err(|error| error.to_string())
}

pub fn share(text: &str) -> Result<f64, String> {
    number(text, "a number from 0 to 1", |value| (0.0..=1.0).contains(&value))
}

pub fn sparsity(text: &str) -> Result<Sparsity, String> {
    let expected = "a fraction from 0 to below 1, such as 0.9";
    number(text, expected, |value| (0.0..1.0).contains(&value)).map(Sparsity::Fraction)
}

pub fn pattern() -> impl TypedValueParser<Value = Sparsity> {
    PossibleValuesParser::new(["2:4"]).map(|_| Sparsity::TwoOfFour)
}

/// A method by its name, with its default settings.
pub fn method() -> impl TypedValueParser<Value = Method> {
    PossibleValuesParser::new(Method::DEFAULTS.map(Method::name))
        .try_map(|name| Method::named(&name.to_lowercase()).ok_or("there is no such method"))
}
