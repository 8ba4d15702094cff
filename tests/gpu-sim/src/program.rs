//! From PTX text to a kernel: its parameters, variables, labels and instructions.

use std::collections::HashMap;

use crate::Fault;
use crate::decode::{Op, decode};

/// An index into a warp's registers. Constants and special registers have one too.
pub(crate) type Register = usize;

pub(crate) struct Instruction {
    pub line: usize,
    /// A predicate, and the value at which a thread executes the instruction.
    pub guard: Option<(Register, bool)>,
    pub op: Op,
}

/// The registers that hold a thread's coordinates, in the order of their indices.
pub(crate) const SPECIALS: [&str; 5] = ["%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x", "%nctaid.x"];

/// What the names in a kernel stand for.
#[derive(Default)]
pub(crate) struct Names {
    registers: HashMap<String, Register>,
    pub constants: HashMap<u64, Register>,
    /// The addresses of parameters and of shared variables.
    symbols: HashMap<String, u64>,
    /// Inline assembly repeats its labels, so one name may have several places.
    labels: HashMap<String, Vec<usize>>,
    /// The instruction being decoded.
    position: usize,
}

impl Names {
    pub(crate) fn register_count(&self) -> usize {
        SPECIALS.len() + self.registers.len() + self.constants.len()
    }

    /// The register that holds an operand.
    pub(crate) fn operand(&mut self, text: &str) -> Result<Register, Fault> {
        let next = self.register_count();
        if let Some(special) = SPECIALS.iter().position(|name| *name == text) {
            return Ok(special);
        }
        if let Some(value) = self.symbols.get(text).copied().or_else(|| number(text)) {
            return Ok(*self.constants.entry(value).or_insert(next));
        }
        // Compilers number their registers, and what inline assembly declares has no `%`.
        let numbered = text.ends_with(|c: char| c.is_ascii_digit()) && !text.contains('.');
        if text.starts_with('%') && numbered {
            return Ok(*self.registers.entry(text.into()).or_insert(next));
        }
        self.registers.get(text).copied().ok_or_else(|| format!("unknown operand `{text}`"))
    }

    pub(crate) fn label(&self, name: &str) -> Result<usize, Fault> {
        let places = self.labels.get(name).into_iter().flatten().copied();
        places
            .min_by_key(|place| place.abs_diff(self.position))
            .ok_or_else(|| format!("unknown label `{name}`"))
    }
}

/// An integer, or the bits of a float.
pub(crate) fn number(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => {
            u64::from_str_radix(digits, 16).ok()
        }
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}

/// A decoded entry point.
#[derive(Default)]
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) names: Names,
    /// Each parameter's bytes within the parameter space.
    pub(crate) parameters: Vec<std::ops::Range<usize>>,
    /// The bytes of static shared memory, after which dynamic shared memory starts.
    pub(crate) static_shared: usize,
    /// The most shared memory that a block gets on every GPU that can run the kernel.
    pub(crate) max_shared: usize,
    /// Lets the code overwrite a wgmma's register operand before the wait. Triton does, and leaves
    /// it to the assembler to give each value a register of its own.
    pub renames_registers: bool,
    pub(crate) max_threads: Option<u32>,
}

/// A module's non-empty lines without their comments, with their numbers.
fn statements(ptx: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    (1..).zip(lines).filter(|(_, line)| !line.is_empty())
}

fn entry_name(line: &str) -> Option<&str> {
    line.strip_prefix(".visible .entry ")?.split('(').next()
}

/// The name, size and alignment in a declaration such as `.shared .align 8 .b8 name[128];`.
fn declaration(line: &str) -> Result<(&str, usize, usize), Fault> {
    let words: Vec<_> = line.trim_end_matches([',', ';']).split_whitespace().collect();
    let bits =
        words.iter().find_map(|word| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok());
    let size = bits.ok_or_else(|| format!("no type in `{line}`"))? / 8;
    // After `.ptr`, an alignment is the pointee's.
    let stated = words
        .iter()
        .take_while(|word| **word != ".ptr")
        .skip_while(|word| **word != ".align")
        .nth(1);
    let alignment = stated.and_then(|word| word.parse().ok()).unwrap_or(size);
    let last = words[words.len() - 1];
    let (name, count) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
    Ok((name, size * count.parse().unwrap_or(0), alignment))
}

impl Kernel {
    /// The names of a module's entry points.
    pub fn entries(ptx: &str) -> impl Iterator<Item = &str> {
        statements(ptx).filter_map(|(_, line)| entry_name(line))
    }

    pub(crate) fn is_for_hopper(ptx: &str) -> bool {
        statements(ptx).take(3).any(|(_, line)| line == ".target sm_90a")
    }

    /// Decodes one entry point of a module.
    pub fn parse(ptx: &str, name: &str) -> Result<Self, Fault> {
        let mut lines = statements(ptx).skip_while(|(_, line)| entry_name(line) != Some(name));
        lines.next().ok_or_else(|| format!("there is no kernel `{name}`"))?;
        let mut kernel = Self {
            name: name.into(),
            max_shared: if Self::is_for_hopper(ptx) { 227 } else { 99 } * 1024,
            ..Self::default()
        };
        // A shared variable that several kernels use is declared outside them, with no indent.
        for line in ptx.lines().filter(|line| line.starts_with(".shared")) {
            kernel.declare(line)?;
        }
        let (mut depth, mut body) = (0, Vec::new());
        for (number, line) in lines {
            let scope = |brace| line.matches(brace).count();
            depth = depth + scope('{') - scope('}');
            if depth == 0 && line == "}" {
                break;
            }
            for statement in
                line.split(';').map(|part| part.trim_start_matches(['{', '}', ' ', '\t']))
            {
                if let Some(label) = statement.strip_suffix(':') {
                    kernel.names.labels.entry(label.into()).or_default().push(body.len());
                } else if statement.starts_with('.') {
                    kernel
                        .declare(statement)
                        .map_err(|fault| format!("{name}, PTX line {number}: {fault}"))?;
                } else if !matches!(statement, "" | ")") {
                    body.push((number, statement));
                }
            }
        }
        for (_, line) in statements(ptx).filter(|(_, line)| line.starts_with(".extern .shared")) {
            let (symbol, _, alignment) = declaration(line)?;
            kernel.static_shared = kernel.static_shared.next_multiple_of(alignment);
            kernel.names.symbols.insert(symbol.into(), kernel.static_shared as u64);
        }
        for (line, text) in body {
            kernel.names.position = kernel.instructions.len();
            let decoded = decode(line, text, &mut kernel.names);
            kernel.instructions.push(
                decoded.map_err(|fault| format!("{name}, PTX line {line}: {fault} in `{text}`"))?,
            );
        }
        Ok(kernel)
    }

    /// The parameter space, from one byte string for each parameter.
    pub(crate) fn lay_out(&self, arguments: &[&[u8]]) -> Vec<u8> {
        let mut space = vec![0; self.parameters.last().map_or(0, |last| last.end)];
        for (range, bytes) in self.parameters.iter().zip(arguments) {
            space[range.clone()].copy_from_slice(bytes);
        }
        space
    }

    fn declare(&mut self, statement: &str) -> Result<(), Fault> {
        let words: Vec<_> =
            statement.split([' ', '\t', ',']).filter(|word| !word.is_empty()).collect();
        match words[0] {
            ".param" => {
                let (name, size, alignment) = declaration(statement)?;
                let start =
                    self.parameters.last().map_or(0, |last| last.end).next_multiple_of(alignment);
                self.names.symbols.insert(name.into(), start as u64);
                self.parameters.push(start..start + size);
            }
            ".shared" => {
                let (name, size, alignment) = declaration(statement)?;
                let start = self.static_shared.next_multiple_of(alignment);
                self.names.symbols.insert(name.into(), start as u64);
                self.static_shared = start + size;
            }
            ".reg" => {
                for name in words[2..].iter().filter(|name| !name.contains('<')) {
                    let next = self.names.register_count();
                    self.names.registers.entry((*name).into()).or_insert(next);
                }
            }
            ".maxntid" | ".reqntid" => self.max_threads = words[1].parse().ok(),
            ".minnctapersm" | ".pragma" => {}
            other => return Err(format!("unknown directive `{other}`")),
        }
        Ok(())
    }
}
