//! Holds the interpreter to PTX that it shares no author with, and shows that it catches faults.

use gpu_sim::{Fault, Kernel, Launch, Memory, TensorMap, Traffic, run};
use serde_json::Value;

const ROWS: usize = 128;
const COLS: usize = 128;
const DEPTH: usize = 320;

struct Witness {
    ptx: String,
    launch: Value,
    renames_registers: bool,
}

fn witnesses() -> Vec<Witness> {
    let read = |name: &str| std::fs::read_to_string(format!("witness/{name}")).unwrap();
    let launches: Vec<Value> = serde_json::from_str(&read("launches.json")).unwrap();
    let load = |launch: Value| Witness {
        ptx: read(launch["file"].as_str().unwrap()),
        launch,
        renames_registers: true,
    };
    launches.into_iter().map(load).collect()
}

/// A small integer with no symmetry between its coordinates, so that every product is exact.
fn element(salt: usize, outer: usize, depth: usize) -> f32 {
    ((outer * 7919 + depth * 104_729 + outer * depth * 31 + salt) % 1009 % 15) as f32 - 7.0
}

impl Witness {
    fn is_mapped(&self) -> bool {
        self.launch["boxes"][0].is_array()
    }

    /// The arguments for side 0 or 1: a pointer, or a tensor map with its shape and strides.
    fn operand(&self, memory: &mut Memory, side: usize) -> Vec<Vec<u8>> {
        let (salt, outer, layout) = [(1, ROWS, "left_along"), (2, COLS, "right_along")][side];
        let along = self.launch[layout].as_bool().unwrap();
        let skipped = if self.launch["dtype"] == "bf16" { 2 } else { 0 };
        let bytes = (0..outer * DEPTH).flat_map(|at| {
            let (i, k) = if along { (at / DEPTH, at % DEPTH) } else { (at % outer, at / outer) };
            element(salt, i, k).to_le_bytes().into_iter().skip(skipped)
        });
        let bytes: Vec<_> = bytes.collect();
        let address = memory.allocate(bytes.len());
        memory.write(address, &bytes).unwrap();
        if !self.is_mapped() {
            return vec![address.to_le_bytes().into()];
        }
        let sizes = if along { [DEPTH, outer] } else { [outer, DEPTH] }.map(|size| size as u64);
        let boxed = [1, 0].map(|axis| self.launch["boxes"][side][axis].as_u64().unwrap());
        let map = TensorMap { address, sizes, pitch: 2 * sizes[0], boxed }.encode().unwrap();
        vec![map.into(), vec![0; 4], vec![0; 4], vec![0; 8], vec![0; 8]]
    }

    /// Runs `ptx` in the witness's place, with an output that lacks `missing` bytes.
    fn product(&self, ptx: &str, missing: usize) -> Result<Vec<f32>, Fault> {
        let mut memory = Memory::default();
        let mut arguments = [self.operand(&mut memory, 0), self.operand(&mut memory, 1)].concat();
        let mut bytes = vec![0; 4 * ROWS * COLS - missing];
        let out = memory.allocate(bytes.len());
        arguments.push(out.to_le_bytes().into());
        arguments.extend([ROWS, COLS, DEPTH].map(|size| (size as u32).to_le_bytes().into()));
        let number = |key: &str| self.launch[key].as_u64().unwrap() as usize;
        let launch = Launch {
            grid: [ROWS, COLS >> u8::from(self.is_mapped())]
                .map(|size| (size / number("side")) as u32),
            threads: number("threads") as u32,
            shared_bytes: number("shared_bytes"),
        };
        // Triton appends two scratch pointers, which these kernels never use.
        arguments.extend([vec![0; 8], vec![0; 8]]);
        let mut kernel = Kernel::parse(ptx, Kernel::entries(ptx).next().unwrap())?;
        kernel.renames_registers = self.renames_registers;
        run(&kernel, launch, &Vec::from_iter(arguments.iter().map(Vec::as_slice)), &mut memory)?;
        memory.read(out, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }
}

#[track_caller]
fn assert_fault<T>(result: Result<T, Fault>, words: &str) {
    let fault = result.err().expect("the fault goes unnoticed");
    assert!(fault.contains(words) && fault.contains("PTX line"), "{fault}");
}

#[test]
fn every_witness_gives_the_exact_product() {
    assert_eq!(witnesses().len(), 12);
    for witness in witnesses() {
        let left = |i, k| element(1, i, k).powi(1 + i32::from(witness.is_mapped()));
        let exact =
            |at: usize| (0..DEPTH).map(|k| left(at / COLS, k) * element(2, at % COLS, k)).sum();
        let exact: Vec<f32> = (0..ROWS * COLS).map(exact).collect();
        assert!(witness.product(&witness.ptx, 0).unwrap() == exact, "{}", witness.launch);
    }
}

#[test]
fn dropping_either_barrier_of_the_mainloop_is_a_race() {
    for witness in &witnesses()[..6] {
        let loop_start = witness.ptx.find("cp.async.wait_group").unwrap();
        for (at, _) in witness.ptx[loop_start..].match_indices("bar.sync").take(2) {
            let mut broken = witness.ptx.clone();
            broken.insert_str(loop_start + at, "// ");
            assert_fault(witness.product(&broken, 0), "race");
        }
    }
}

#[test]
fn a_wait_that_leaves_too_many_copies_pending_is_caught() {
    for witness in &witnesses()[..6] {
        let broken = witness.ptx.replace("wait_group \t2;", "wait_group \t3;");
        assert_fault(witness.product(&broken, 0), "in flight");
    }
}

#[test]
fn faults_in_a_hopper_pipeline_are_caught() {
    for witness in witnesses().into_iter().filter(Witness::is_mapped) {
        let with = |from, to| witness.product(&witness.ptx.replace(from, to), 0);
        assert_fault(
            with("mbarrier.try_wait.parity.shared.b64 complete,", "mov.pred complete, 1; //"),
            "in flight",
        );
        assert_fault(with("], 16384;", "], 16400;"), "deadlock");
        assert_fault(with("wgmma.fence", "// "), "wgmma.fence");
        // Without its waits, a wgmma still reads a stage after the next copy to it has started.
        assert_fault(
            with("wait_group.sync.aligned 3;", "wait_group.sync.aligned 99;"),
            "in flight",
        );
        let strict = Witness { renames_registers: false, ..witness };
        assert_fault(strict.product(&strict.ptx, 0), "operand changed");
    }
}

#[test]
fn an_overrun_of_four_bytes_is_caught() {
    for witness in witnesses() {
        assert_fault(witness.product(&witness.ptx, 4), "out-of-bounds global");
    }
}

/// Runs the witness of a TMA store, on a matrix of 24 by 48 that its box overhangs.
fn store_box(ptx: &str) -> Result<Vec<u16>, Fault> {
    let mut memory = Memory::default();
    let values = Vec::from_iter((1..=16 * 32u16).flat_map(u16::to_le_bytes));
    let from = memory.allocate(values.len());
    memory.write(from, &values)?;
    let mut bytes = vec![0; 2 * 24 * 48];
    let address = memory.allocate(bytes.len());
    memory.write(address, &bytes)?;
    let map = TensorMap { address, sizes: [48, 24], pitch: 96, boxed: [32, 16] }.encode()?;
    // The map's shape and strides, and two scratch pointers, go unused.
    let unused = [4, 4, 8, 8, 8, 8].map(|size| &[0; 8][..size]);
    let from = from.to_le_bytes();
    let arguments = [&[&from[..], &map][..], &unused].concat();
    let launch = Launch { grid: [1, 1], threads: 32, shared_bytes: 1024 };
    run(&Kernel::parse(ptx, "mapped_store")?, launch, &arguments, &mut memory)?;
    memory.read(address, &mut bytes)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect())
}

#[test]
fn a_store_through_a_map_is_unswizzled_and_clipped_and_needs_its_fence() {
    let ptx = std::fs::read_to_string("witness/store_mapped_sm90.ptx").unwrap();
    let value =
        |row: u16, col: u16| if row >= 16 && col >= 32 { 32 * (row - 16) + col - 31 } else { 0 };
    let expected = Vec::from_iter((0..24 * 48).map(|at| value(at / 48, at % 48)));
    assert_eq!(store_box(&ptx).unwrap(), expected);
    assert_fault(store_box(&ptx.replace("fence.proxy", "// ")), "fence");
}

/// Runs a few instructions on 64 threads, with `%r0` the thread and `%rd0` a buffer of 256 bytes.
fn snippet(body: &str) -> Result<(Vec<u8>, Traffic), Fault> {
    let ptx = format!(
        ".visible .entry test(\n.param .u64 buffer\n)\n{{\n.shared .align 4 .b8 tile[8192];\n\
         mov.u32 %r0, %tid.x;\nld.param.u64 %rd0, [buffer];\n{body}\nend:\nret;\n}}"
    );
    let (mut memory, mut bytes) = (Memory::default(), vec![0; 256]);
    let buffer = memory.allocate(bytes.len());
    memory.traffic = Some(Traffic::default());
    let launch = Launch { grid: [1, 1], threads: 64, shared_bytes: 0 };
    run(&Kernel::parse(&ptx, "test")?, launch, &[&buffer.to_le_bytes()], &mut memory)?;
    memory.read(buffer, &mut bytes).map(|()| (bytes, memory.traffic.unwrap()))
}

#[test]
fn a_barrier_that_some_threads_skip_is_caught() {
    for staying in [7, 32] {
        let body = format!("setp.ge.u32 %p0, %r0, {staying};\n@%p0 bra end;\nbar.sync 0;");
        assert_fault(snippet(&body), "divergent barrier");
    }
}

#[test]
fn bad_addresses_are_caught() {
    assert_fault(snippet("ld.global.u32 %r1, [%rd0+2];"), "misaligned");
    assert_fault(snippet("ld.global.u32 %r1, [%rd0+-4];"), "out-of-bounds global");
    assert_fault(snippet("ld.shared.u32 %r1, [tile+8192];"), "out-of-bounds shared");
}

#[test]
fn an_unknown_instruction_is_an_error() {
    assert_fault(snippet("popc.b32 %r1, %r0;"), "unknown instruction");
    assert_fault(snippet("add.sat.s32 %r1, %r0, 1;"), "unknown instruction");
    assert_fault(snippet("mov.u32 %r1, %laneid;"), "unknown operand");
}

#[test]
fn fresh_memory_is_poisoned() {
    let copy = "ld.shared.u32 %r1, [tile];\nst.global.u32 [%rd0], %r1;\nst.global.u8 [%rd0+4], 0;";
    assert_eq!(snippet(copy).unwrap().0[..6], [0xFF, 0xFF, 0xFF, 0xFF, 0, 0xFF]);
}

#[test]
fn bank_conflicts_and_sectors_are_counted() {
    let traffic = |body: String| snippet(&body).unwrap().1;
    let conflicts = |stride| {
        traffic(format!("mul.lo.u32 %r1, %r0, {stride};\nld.shared.u32 %r2, [%r1];")).bank_conflicts
    };
    // Each of the two warps: one word for all, a word each, two words to a bank, and all in one bank.
    assert_eq!([0, 4, 8, 128].map(conflicts), [0, 0, 2, 62]);
    let sectors = |stride| {
        let counted =
            traffic(format!("mad.wide.u32 %rd1, %r0, {stride}, %rd0;\nld.global.u8 %r1, [%rd1];"));
        [counted.direct_bytes, counted.direct_sectors]
    };
    assert_eq!([1, 4].map(sectors), [[64, 2], [64, 8]]);
}
