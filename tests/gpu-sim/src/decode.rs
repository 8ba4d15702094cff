//! From one instruction's text to what it does.

use crate::Fault;
use crate::alu::{self, Alu};
use crate::program::{Instruction, Names, Register, number};
use crate::tensor_core::MmaType;
use crate::wgmma::{Described, LeftOperand, Wgmma};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Global,
    Shared,
    Param,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub base: Register,
    pub offset: u64,
}

/// A load or a store of one value, or of a vector of them.
pub(crate) struct Transfer {
    pub space: Space,
    pub address: Address,
    pub values: Vec<Register>,
    /// The bytes of each value.
    pub width: usize,
}

pub(crate) enum BarrierOp {
    Init { arrivals: Register },
    Invalidate,
    Arrive { bytes: Register },
    Wait { done: Register, parity: Register },
    CopyBox { to: Address, map: Address, corner: [Register; 2] },
}

pub(crate) enum Op {
    Alu {
        run: Alu,
        to: Register,
        from: [Register; 4],
    },
    Pack {
        to: Register,
        halves: [Register; 2],
        bits: u32,
    },
    Unpack {
        halves: [Register; 2],
        from: Register,
        bits: u32,
    },
    Load(Transfer),
    Store(Transfer),
    CopyAsync {
        to: Address,
        from: Address,
        size: usize,
        valid: Register,
    },
    CommitCopies,
    WaitForCopies {
        pending: usize,
    },
    Branch {
        target: usize,
    },
    Return,
    Barrier,
    SyncWarp,
    /// It has no effect where blocks run one after another, and registers are without limit.
    Nothing {
        collective: bool,
    },
    Atomic {
        /// Otherwise it counts up to its operand, and then starts again.
        adds: bool,
        to: Register,
        address: Address,
        operand: Register,
    },
    Elect {
        elected: Register,
    },
    FenceProxy,
    StoreBox {
        map: Address,
        corner: [Register; 2],
        from: Address,
    },
    CommitStores,
    WaitForStores {
        pending: usize,
    },
    Mbarrier {
        address: Address,
        op: BarrierOp,
    },
    FenceWgmma,
    Wgmma(Wgmma<Register>),
    CommitWgmmas,
    WaitForWgmmas {
        pending: usize,
    },
    Shuffle {
        to: Register,
        in_range: Option<Register>,
        from: Register,
        source: Register,
        butterfly: bool,
    },
    LoadMatrices {
        to: Vec<Register>,
        address: Address,
        transposed: bool,
    },
    Mma {
        kind: MmaType,
        d: [Register; 4],
        a: [Register; 4],
        b: [Register; 2],
        c: [Register; 4],
    },
}

impl Op {
    /// Whether all of a warp's threads must execute it together.
    pub(crate) fn is_collective(&self) -> bool {
        matches!(
            self,
            Self::Barrier
                | Self::SyncWarp
                | Self::Nothing { collective: true }
                | Self::Elect { .. }
                | Self::FenceWgmma
                | Self::Wgmma(_)
                | Self::CommitWgmmas
                | Self::WaitForWgmmas { .. }
                | Self::Shuffle { .. }
                | Self::LoadMatrices { .. }
                | Self::Mma { .. }
        )
    }
}

/// An instruction's operands, taken from the left.
struct Operands<'a> {
    rest: &'a str,
    names: &'a mut Names,
}

impl<'a> Operands<'a> {
    fn text(&mut self) -> Result<&'a str, Fault> {
        let from = match self.rest.chars().next() {
            Some('{') => self.rest.find('}'),
            Some('[') => self.rest.find(']'),
            _ => None,
        }
        .unwrap_or(0);
        let end = self.rest[from..].find(',').map_or(self.rest.len(), |comma| from + comma);
        let (first, rest) = self.rest.split_at(end);
        self.rest = rest.trim_start_matches(',').trim();
        Some(first.trim())
            .filter(|first| !first.is_empty())
            .ok_or_else(|| "too few operands".into())
    }

    fn register(&mut self) -> Result<Register, Fault> {
        let text = self.text()?;
        self.names.operand(text)
    }

    fn constant(&mut self) -> Result<u64, Fault> {
        number(self.text()?).ok_or_else(|| "expected a constant".into())
    }

    /// An operand that must be a register holding this constant, or the constant itself.
    fn expect(&mut self, value: u32) -> Result<(), Fault> {
        let text = self.text()?;
        match number(text) {
            Some(found) if found as u32 != value => {
                Err(format!("only {value:#x} is supported, not {text}"))
            }
            _ => Ok(()),
        }
    }

    fn vector(&mut self) -> Result<Vec<Register>, Fault> {
        let text = self.text()?.trim_matches(['{', '}']);
        text.split(',').map(|part| self.names.operand(part.trim())).collect()
    }

    fn array<const N: usize>(&mut self) -> Result<[Register; N], Fault> {
        self.vector()?.try_into().map_err(|_| format!("expected a vector of {N}"))
    }

    fn map_and_corner(&mut self) -> Result<(Address, [Register; 2]), Fault> {
        let rest = self.text()?.trim_matches(['[', ']']);
        let mut inner = Operands { rest, names: self.names };
        Ok((inner.address()?, inner.array()?))
    }

    fn address(&mut self) -> Result<Address, Fault> {
        let text = self.text()?.trim_matches(['[', ']']);
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        let offset = number(offset.trim()).ok_or("expected an offset")?;
        Ok(Address { base: self.names.operand(base.trim())?, offset })
    }
}

pub(crate) fn decode(line: usize, text: &str, names: &mut Names) -> Result<Instruction, Fault> {
    fn first_word(text: &str) -> (&str, &str) {
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        (word, rest.trim())
    }
    let (guard, text) = match text.strip_prefix('@').map(first_word) {
        Some((predicate, rest)) => {
            let register = names.operand(predicate.trim_start_matches('!'))?;
            (Some((register, !predicate.starts_with('!'))), rest)
        }
        None => (None, text),
    };
    let (mnemonic, rest) = first_word(text);
    let mut operands = Operands { rest, names };
    let op = operation(&mnemonic.split('.').collect::<Vec<_>>(), &mut operands)?;
    if !operands.rest.is_empty() {
        return Err("too many operands".into());
    }
    Ok(Instruction { line, guard, op })
}

fn operation(mnemonic: &[&str], operands: &mut Operands<'_>) -> Result<Op, Fault> {
    Ok(match *mnemonic {
        ["ret"] => Op::Return,
        ["bra"] | ["bra", "uni"] => {
            let label = operands.text()?;
            Op::Branch { target: operands.names.label(label)? }
        }
        ["bar", "sync"] => operands.expect(0).map(|()| Op::Barrier)?,
        ["bar", "warp", "sync"] => operands.expect(u32::MAX).map(|()| Op::SyncWarp)?,
        ["membar", "gl"] | ["fence", "sc" | "acq_rel", "gpu"] => Op::Nothing { collective: false },
        ["prefetch", "global", "L2"] => {
            operands.address().map(|_| Op::Nothing { collective: false })?
        }
        ["atom", "global", kind @ ("inc" | "add"), "u32"] => Op::Atomic {
            adds: kind == "add",
            to: operands.register()?,
            address: operands.address()?,
            operand: operands.register()?,
        },
        ["elect" | "setmaxnreg" | "fence" | "mbarrier" | "wgmma", ..]
        | ["cp", "async", "bulk", ..] => hopper(mnemonic, operands)?,
        ["ld", space, ref rest @ ..] => {
            let (values, address) = (operands.vector()?, operands.address()?);
            Op::Load(transfer(space, rest, address, values)?)
        }
        ["st", space, ref rest @ ..] => {
            Op::Store(transfer(space, rest, operands.address()?, operands.vector()?)?)
        }
        ["cp", "async", "ca" | "cg", "shared", "global", ref hint @ ..]
            if matches!(hint, [] | ["L2::128B"]) =>
        {
            let (to, from, size) = (operands.address()?, operands.address()?, operands.constant()?);
            let valid = match operands.rest {
                "" => operands.names.operand(&size.to_string()),
                _ => operands.register(),
            };
            Op::CopyAsync { to, from, size: size as usize, valid: valid? }
        }
        ["cp", "async", "commit_group"] => Op::CommitCopies,
        ["cp", "async", "wait_group"] => {
            Op::WaitForCopies { pending: operands.constant()? as usize }
        }
        ["shfl", "sync", mode @ ("bfly" | "idx"), "b32"] => {
            let targets = operands.text()?.split('|').map(|name| operands.names.operand(name));
            let targets = targets.collect::<Result<Vec<_>, _>>()?;
            let (from, source) = (operands.register()?, operands.register()?);
            operands.expect(31).and_then(|()| operands.expect(u32::MAX))?;
            Op::Shuffle {
                to: targets[0],
                in_range: targets.get(1).copied(),
                from,
                source,
                butterfly: mode == "bfly",
            }
        }
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", ref order @ .., "shared", "b16"]
            if matches!(order, [] | ["trans"]) =>
        {
            Op::LoadMatrices {
                to: operands.array::<4>()?.into(),
                address: operands.address()?,
                transposed: !order.is_empty(),
            }
        }
        ["mma", "sync", "aligned", shape, "row", "col", "f32", left, right, "f32"] => {
            let kind = match (shape, left, right) {
                ("m16n8k16", "bf16", "bf16") => MmaType::Bf16,
                ("m16n8k16", "f16", "f16") => MmaType::F16,
                ("m16n8k8", "tf32", "tf32") => MmaType::Tf32,
                _ => return Err("unknown instruction".into()),
            };
            Op::Mma {
                kind,
                d: operands.array()?,
                a: operands.array()?,
                b: operands.array()?,
                c: operands.array()?,
            }
        }
        ["mov", kind @ ("b32" | "b64")] if operands.rest.contains('{') => {
            let bits = if kind == "b32" { 16 } else { 32 };
            if operands.rest.starts_with('{') {
                Op::Unpack { halves: operands.array()?, from: operands.register()?, bits }
            } else {
                Op::Pack { to: operands.register()?, halves: operands.array()?, bits }
            }
        }
        _ => {
            let run = alu::lookup(mnemonic).ok_or("unknown instruction")?;
            let (to, mut from) = (operands.register()?, [0; 4]);
            for source in &mut from {
                if !operands.rest.is_empty() {
                    *source = operands.register()?;
                }
            }
            Op::Alu { run, to, from }
        }
    })
}

fn hopper(mnemonic: &[&str], operands: &mut Operands<'_>) -> Result<Op, Fault> {
    let barrier = |address, op| Op::Mbarrier { address, op };
    Ok(match *mnemonic {
        ["elect", "sync"] => {
            let (_, elected) = operands.text()?.split_once('|').ok_or("expected a predicate")?;
            operands.expect(u32::MAX)?;
            Op::Elect { elected: operands.names.operand(elected)? }
        }
        ["setmaxnreg", "inc" | "dec", "sync", "aligned", "u32"] => match operands.constant()? {
            count @ 24..=256 if count % 8 == 0 => Op::Nothing { collective: true },
            _ => return Err("the count must be a multiple of 8 from 24 to 256".into()),
        },
        ["fence", "proxy", "async", "shared::cta"] => Op::FenceProxy,
        ["mbarrier", ref action @ .., "shared" | "shared::cta", "b64"] => match action {
            ["init"] => {
                barrier(operands.address()?, BarrierOp::Init { arrivals: operands.register()? })
            }
            ["inval"] => barrier(operands.address()?, BarrierOp::Invalidate),
            ["arrive"] | ["arrive", "expect_tx"] if operands.text()? == "_" => {
                let address = operands.address()?;
                let bytes = if action.len() == 2 {
                    operands.register()
                } else {
                    operands.names.operand("0")
                }?;
                barrier(address, BarrierOp::Arrive { bytes })
            }
            ["try_wait", "parity"] => {
                let done = operands.register()?;
                barrier(operands.address()?, BarrierOp::Wait { done, parity: operands.register()? })
            }
            _ => return Err("unknown instruction".into()),
        },
        [
            "cp",
            "async",
            "bulk",
            "tensor",
            "2d",
            "shared::cluster",
            "global",
            "mbarrier::complete_tx::bytes",
        ] => {
            let (to, (map, corner)) = (operands.address()?, operands.map_and_corner()?);
            barrier(operands.address()?, BarrierOp::CopyBox { to, map, corner })
        }
        ["cp", "async", "bulk", "tensor", "2d", "global", "shared::cta", "bulk_group"] => {
            let (map, corner) = operands.map_and_corner()?;
            Op::StoreBox { map, corner, from: operands.address()? }
        }
        ["cp", "async", "bulk", "commit_group"] => Op::CommitStores,
        ["cp", "async", "bulk", "wait_group", "read"] => {
            Op::WaitForStores { pending: operands.constant()? as usize }
        }
        ["wgmma", "fence", "sync", "aligned"] => Op::FenceWgmma,
        ["wgmma", "commit_group", "sync", "aligned"] => Op::CommitWgmmas,
        ["wgmma", "wait_group", "sync", "aligned"] => {
            Op::WaitForWgmmas { pending: operands.constant()? as usize }
        }
        [
            "wgmma",
            "mma_async",
            "sync",
            "aligned",
            "m64n64k16" | "m64n128k16",
            "f32",
            "bf16",
            "bf16",
        ] => {
            let (sums, left, right) =
                (operands.vector()?, operands.vector()?, operands.register()?);
            let accumulate = operands.register()?;
            operands.expect(1).and_then(|()| operands.expect(1))?;
            let mut described = |descriptor| {
                operands.constant().map(|flag| Described { descriptor, transposed: flag == 1 })
            };
            let left = match left[..] {
                [a, b, c, d] => LeftOperand::Registers([a, b, c, d]),
                _ => LeftOperand::Shared(described(left[0])?),
            };
            Op::Wgmma(Wgmma { sums, left, right: described(right)?, accumulate })
        }
        _ => return Err("unknown instruction".into()),
    })
}

fn transfer(
    space: &str,
    modifiers: &[&str],
    address: Address,
    values: Vec<Register>,
) -> Result<Transfer, Fault> {
    let space = match space {
        "global" => Space::Global,
        "shared" => Space::Shared,
        "param" => Space::Param,
        _ => return Err("unknown instruction".into()),
    };
    // Caching in L2 alone changes no value here.
    let cached = modifiers.strip_prefix(&["cg"]).or(modifiers.strip_prefix(&["nc"]));
    let width = match (cached.unwrap_or(modifiers), values.len()) {
        ([kind], 1) | (["v2", kind], 2) | (["v4", kind], 4) => match *kind {
            "u8" | "b8" => 1,
            "u16" | "b16" => 2,
            "u32" | "b32" | "f32" => 4,
            "u64" | "b64" | "f64" => 8,
            _ => return Err("unknown type".into()),
        },
        _ => return Err("unknown instruction".into()),
    };
    Ok(Transfer { space, address, values, width })
}
