//! Instructions that map registers to a register, each lane on its own.

use half::{bf16, f16};

use crate::Lanes;

pub(crate) type Alu = Box<dyn Fn([&Lanes; 4]) -> Lanes + Send + Sync>;

/// A type that a register can hold, in its low bits.
trait Value: Copy + 'static {
    fn read(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! values {
    ($($type:ty: |$bits:ident| $read:expr, |$value:ident| $write:expr;)+) => {
        $(impl Value for $type {
            fn read($bits: u64) -> Self {
                $read
            }
            fn bits(self) -> u64 {
                let $value = self;
                $write
            }
        })+
    };
}

values! {
    bool: |bits| bits & 1 == 1, |value| value.into();
    u16: |bits| bits as u16, |value| value.into();
    i16: |bits| bits as i16, |value| (value as u16).into();
    u32: |bits| bits as u32, |value| value.into();
    i32: |bits| bits as i32, |value| (value as u32).into();
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: |bits| f64::from_bits(bits), |value| value.to_bits();
}

/// Lifts a closure over typed values to one over a warp's registers.
macro_rules! lanes {
    (|$($name:ident: $type:ty),+| $body:expr) => {
        Some(Box::new(move |registers: [&Lanes; 4]| {
            let [$($name),+, ..] = registers;
            std::array::from_fn(|lane| {
                $(let $name = <$type>::read($name[lane]);)+
                Value::bits($body)
            })
        }))
    };
}

fn compare<T: Value + PartialOrd>(test: &str) -> Option<Alu> {
    // Whether it holds for less, equal, greater and unordered operands.
    let mut holds = match test.trim_end_matches('u') {
        "eq" => [false, true, false, false],
        "ne" => [true, false, true, false],
        "lt" => [true, false, false, false],
        "le" => [true, true, false, false],
        "gt" => [false, false, true, false],
        "ge" => [false, true, true, false],
        "nan" => [false; 4],
        _ => return None,
    };
    holds[3] = test.ends_with('u') || test == "nan";
    lanes!(|a: T, b: T| holds[a.partial_cmp(&b).map_or(3, |order| (order as i32 + 1) as usize)])
}

/// The integer instructions of type `$T`, whose wide products have type `$Wide`.
macro_rules! integer {
    ($op:expr, $T:ty, $Wide:ty) => {
        match *$op {
            ["add"] => lanes!(|a: $T, b: $T| a.wrapping_add(b)),
            ["sub"] => lanes!(|a: $T, b: $T| a.wrapping_sub(b)),
            ["neg"] => lanes!(|a: $T| a.wrapping_neg()),
            ["mul", "lo"] => lanes!(|a: $T, b: $T| a.wrapping_mul(b)),
            ["mad", "lo"] => lanes!(|a: $T, b: $T, c: $T| a.wrapping_mul(b).wrapping_add(c)),
            ["mul", "wide"] if <$T>::BITS < 64 => {
                lanes!(|a: $T, b: $T| <$Wide>::from(a).wrapping_mul(b.into()))
            }
            ["mad", "wide"] if <$T>::BITS < 64 => {
                lanes!(|a: $T, b: $T, c: $Wide| <$Wide>::from(a)
                    .wrapping_mul(b.into())
                    .wrapping_add(c))
            }
            ["div"] => lanes!(|a: $T, b: $T| a.checked_div(b).unwrap_or(!0)),
            ["rem"] => lanes!(|a: $T, b: $T| a.checked_rem(b).unwrap_or(!0)),
            ["min"] => lanes!(|a: $T, b: $T| a.min(b)),
            ["max"] => lanes!(|a: $T, b: $T| a.max(b)),
            ["and"] => lanes!(|a: $T, b: $T| a & b),
            ["or"] => lanes!(|a: $T, b: $T| a | b),
            ["xor"] => lanes!(|a: $T, b: $T| a ^ b),
            ["not"] => lanes!(|a: $T| !a),
            ["shl"] => lanes!(|a: $T, by: u32| a.unbounded_shl(by)),
            ["shr"] => lanes!(|a: $T, by: u32| a.unbounded_shr(by)),
            ["bfe"] => lanes!(|a: $T, at: u32, len: u32| {
                let spare = <$T>::BITS.saturating_sub(len);
                a.unbounded_shr(at).unbounded_shl(spare).unbounded_shr(spare)
            }),
            ["bfi"] => lanes!(|field: $T, into: $T, at: u32, len: u32| {
                let mask = (!(!(0 as $T)).unbounded_shl(len)).unbounded_shl(at);
                into & !mask | field.unbounded_shl(at) & mask
            }),
            ["setp", test] => compare::<$T>(test),
            ["cvt", "u16"] => lanes!(|a: $T| a as u16),
            ["cvt", "u32" | "s32"] => lanes!(|a: $T| a as u32),
            ["cvt", "u64" | "s64"] => lanes!(|a: $T| a as u64),
            ["cvt", "rn", "f32"] => lanes!(|a: $T| a as f32),
            ["cvt", "rn", "f64"] => lanes!(|a: $T| a as f64),
            _ => None,
        }
    };
}

/// The nearest f32 that is no greater.
fn round_down(exact: f64) -> f32 {
    let nearest = exact as f32;
    if f64::from(nearest) > exact { nearest.next_down() } else { nearest }
}

pub(crate) fn round_toward_zero(exact: f64) -> f32 {
    let nearest = exact as f32;
    f32::from_bits(nearest.to_bits() - u32::from(f64::from(nearest).abs() > exact.abs()))
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0.0f32.copysign(value) } else { value }
}

fn pack_bf16(low: f32, high: f32) -> u32 {
    u32::from(bf16::from_f32(high).to_bits()) << 16 | u32::from(bf16::from_f32(low).to_bits())
}

pub(crate) fn unpack_bf16(pair: u32) -> [f32; 2] {
    [pair << 16, pair & 0xFFFF_0000].map(f32::from_bits)
}

pub(crate) fn unpack_f16(pair: u32) -> [f32; 2] {
    [pair, pair >> 16].map(|bits| f16::from_bits(bits as u16).into())
}

fn float(op: &[&str]) -> Option<Alu> {
    match *op {
        ["add"] | ["add", "rn"] => lanes!(|a: f32, b: f32| a + b),
        ["add", "rz"] => lanes!(|a: f32, b: f32| round_toward_zero(f64::from(a) + f64::from(b))),
        ["sub"] | ["sub", "rn"] => lanes!(|a: f32, b: f32| a - b),
        ["mul"] | ["mul", "rn"] => lanes!(|a: f32, b: f32| a * b),
        ["fma", "rn"] => lanes!(|a: f32, b: f32, c: f32| a.mul_add(b, c)),
        ["fma", "rm"] => {
            lanes!(|a: f32, b: f32, c: f32| round_down(f64::from(a) * f64::from(b) + f64::from(c)))
        }
        ["div", "rn"] => lanes!(|a: f32, b: f32| a / b),
        // The hardware multiplies by a reciprocal, which is 0 for a divisor past 2^126.
        ["div", "approx"] => {
            lanes!(|a: f32, b: f32| if b.abs() > 2f32.powi(126) { a * 0.0 } else { a / b })
        }
        ["neg"] => lanes!(|a: f32| -a),
        ["abs"] => lanes!(|a: f32| a.abs()),
        ["min"] => lanes!(|a: f32, b: f32| a.min(b)),
        ["max"] => lanes!(|a: f32, b: f32| a.max(b)),
        ["copysign"] => lanes!(|sign: f32, size: f32| size.copysign(sign)),
        ["min", "NaN"] => lanes!(|a: f32, b: f32| if a.is_nan() || a < b { a } else { b }),
        ["max", "NaN"] => lanes!(|a: f32, b: f32| if a.is_nan() || a > b { a } else { b }),
        ["sqrt", "approx", "ftz"] => lanes!(|a: f32| flush(a).sqrt()),
        ["rsqrt", "approx", "ftz"] => lanes!(|a: f32| flush(a).sqrt().recip()),
        ["lg2", "approx", "ftz"] => lanes!(|a: f32| flush(a).log2()),
        ["cvt", "rni", "f32"] => lanes!(|a: f32| a.round_ties_even()),
        ["cvt", "rzi", "f32"] => lanes!(|a: f32| a.trunc()),
        ["sqrt", "rn"] => lanes!(|a: f32| a.sqrt()),
        ["rsqrt", "approx"] => lanes!(|a: f32| a.sqrt().recip()),
        ["rcp", "rn"] => lanes!(|a: f32| a.recip()),
        ["rcp", "approx", "ftz"] => lanes!(|a: f32| flush(flush(a).recip())),
        ["ex2", "approx"] => lanes!(|a: f32| a.exp2()),
        ["ex2", "approx", "ftz"] => lanes!(|a: f32| flush(a.exp2())),
        ["lg2", "approx"] => lanes!(|a: f32| a.log2()),
        ["sin", "approx"] => lanes!(|a: f32| a.sin()),
        ["cos", "approx"] => lanes!(|a: f32| a.cos()),
        ["setp", test] => compare::<f32>(test),
        ["cvt", "f64"] => lanes!(|a: f32| f64::from(a)),
        ["cvt", "sat", "f32"] => lanes!(|a: f32| if a.is_nan() { 0.0 } else { a.clamp(0.0, 1.0) }),
        ["cvt", "rn", "bf16x2"] => lanes!(|high: f32, low: f32| pack_bf16(low, high)),
        ["cvt", "rn", "f16x2"] => {
            lanes!(|high: f32, low: f32| u32::from(f16::from_f32(high).to_bits()) << 16
                | u32::from(f16::from_f32(low).to_bits()))
        }
        ["cvt", "rna", "tf32"] => {
            lanes!(|a: f32| if a.is_finite() {
                (a.to_bits() + 0x1000) & !0x1FFF
            } else {
                a.to_bits()
            })
        }
        _ => None,
    }
}

/// The instruction with this mnemonic, split at its dots.
pub(crate) fn lookup(mnemonic: &[&str]) -> Option<Alu> {
    let (kind, op) = mnemonic.split_last()?;
    match (op, *kind) {
        (["mov"] | ["cvta", "to", "global"] | ["cvta", "param"], _) => lanes!(|a: u64| a),
        (["selp"], _) => lanes!(|a: u64, b: u64, first: bool| if first { a } else { b }),
        (["and"], "pred") => lanes!(|a: bool, b: bool| a & b),
        (["or"], "pred") => lanes!(|a: bool, b: bool| a | b),
        (["xor"], "pred") => lanes!(|a: bool, b: bool| a ^ b),
        (["not"], "pred") => lanes!(|a: bool| !a),
        (["add"], "f64") => lanes!(|a: f64, b: f64| a + b),
        (["mul"], "f64") => lanes!(|a: f64, b: f64| a * b),
        (["cvt", "rn", "f32"], "f64") => lanes!(|a: f64| a as f32),
        (["cvt", "f32"], "f16") => lanes!(|a: u32| unpack_f16(a)[0]),
        (["fma", "rn"], "bf16x2") => lanes!(|a: u32, b: u32, c: u32| {
            let [a, b, c] = [a, b, c].map(unpack_bf16);
            pack_bf16(a[0] * b[0] + c[0], a[1] * b[1] + c[1])
        }),
        (["prmt"], "b32") => lanes!(|a: u32, b: u32, selectors: u32| {
            let byte = |i: u32| {
                let selector = selectors >> (4 * i);
                let chosen = ((u64::from(b) << 32 | u64::from(a)) >> (selector % 8 * 8)) as i8;
                (if selector & 8 == 0 { chosen } else { chosen >> 7 }) as u8
            };
            u32::from_le_bytes([0, 1, 2, 3].map(byte))
        }),
        (["mul"], "bf16x2") => lanes!(|a: u32, b: u32| {
            let [a, b] = [a, b].map(unpack_bf16);
            pack_bf16(a[0] * b[0], a[1] * b[1])
        }),
        (_, "f32") => float(op),
        (_, "u16" | "b16") => integer!(op, u16, u32),
        (_, "s16") => integer!(op, i16, i32),
        (_, "u32" | "b32") => integer!(op, u32, u64),
        (_, "s32") => integer!(op, i32, i64),
        (_, "u64" | "b64") => integer!(op, u64, u64),
        (_, "s64") => integer!(op, i64, i64),
        _ => None,
    }
}
