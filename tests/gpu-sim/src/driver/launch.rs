//! Modules, launches and graphs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;

use super::{
    CAPTURE_UNSUPPORTED, INVALID_VALUE, Out, Stream, compute_capability, count, driver, lock,
    need_context, report, setting,
};
use crate::{Kernel, Launch, run};

const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const LAUNCH_FAILED: u32 = 719;

/// The dynamic shared memory that a kernel gets without asking for more.
const DEFAULT_SHARED_BYTES: usize = 48 * 1024;

struct Module {
    ptx: &'static str,
    functions: Mutex<Vec<*mut Function>>,
}

struct Function {
    ptx: &'static str,
    kernel: Kernel,
    shared_limit: AtomicUsize,
}

/// Every module ever loaded, with its kernels that have not been launched.
static UNLAUNCHED: Mutex<BTreeMap<&'static str, Vec<&'static str>>> = Mutex::new(BTreeMap::new());

/// The start of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
struct NodeParams {
    function: *const Function,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    arguments: *const *const u8,
}

/// A checked launch, with its own copy of the arguments.
#[derive(Clone)]
struct Call {
    function: *const Function,
    launch: Launch,
    arguments: Vec<Vec<u8>>,
}

#[derive(Clone)]
enum Node {
    Kernel(Call),
    Fill { address: u64, len: usize, value: u8 },
}

/// A node's handle is its position, from 1.
#[derive(Clone, Default)]
struct Graph {
    nodes: Vec<Node>,
    /// The positions that each node waits for.
    waits: Vec<Vec<usize>>,
}

impl Graph {
    /// Of the nodes that are ready, the last always goes first, so that a missing edge shows.
    fn run(&self, stream: &Stream) -> Result<(), u32> {
        let mut done = vec![false; self.nodes.len()];
        let is_ready = |done: &[bool], at: usize| self.waits[at].iter().all(|&other| done[other]);
        while let Some(at) = (0..done.len()).rfind(|&at| !done[at] && is_ready(&done, at)) {
            self.nodes[at].run(stream)?;
            count(|counters| counters.overtakings += u64::from(done[..at].contains(&false)));
            done[at] = true;
        }
        Ok(())
    }
}

thread_local! {
    /// What this thread has captured so far, if it is capturing.
    static CAPTURE: RefCell<Option<Graph>> = const { RefCell::new(None) };
}

pub(super) fn is_capturing() -> bool {
    CAPTURE.with_borrow(Option::is_some)
}

impl Node {
    fn run(&self, stream: &Stream) -> Result<(), u32> {
        match *self {
            Self::Kernel(ref call) => call.run(stream),
            Self::Fill { address, len, value } => {
                lock(stream).fill(address, len, value).map_err(report(INVALID_VALUE))
            }
        }
    }

    fn queue(self, stream: &Stream) -> Result<(), u32> {
        if !is_capturing() {
            return self.run(stream);
        }
        CAPTURE.with_borrow_mut(|graph| {
            let graph = graph.get_or_insert_default();
            graph.waits.push(Vec::from_iter(graph.nodes.len().checked_sub(1)));
            graph.nodes.push(self);
        });
        Ok(())
    }
}

impl Call {
    fn new(params: &NodeParams) -> Result<Self, u32> {
        need_context()?;
        // SAFETY: the handle is that of a loaded module's function.
        let Function { kernel, shared_limit, .. } = unsafe { &*params.function };
        let ([x, y, z], [threads, threads_y, threads_z]) = (params.grid, params.block);
        let launch = Launch { grid: [x, y], threads, shared_bytes: params.shared_bytes as usize };
        launch.check(kernel).map_err(report(INVALID_VALUE))?;
        if [z, threads_y, threads_z] != [1; 3]
            || launch.shared_bytes > shared_limit.load(Ordering::Relaxed)
        {
            return Err(INVALID_VALUE);
        }
        let arguments = kernel.parameters.iter().enumerate().map(|(index, range)| {
            // SAFETY: there is one pointer per parameter, to a value of its size.
            unsafe { std::slice::from_raw_parts(*params.arguments.add(index), range.len()) }
                .to_vec()
        });
        Ok(Self { function: params.function, launch, arguments: arguments.collect() })
    }

    fn run(&self, stream: &Stream) -> Result<(), u32> {
        // SAFETY: a module outlives the launches of its functions.
        let Function { ptx, kernel, .. } = unsafe { &*self.function };
        let arguments: Vec<_> = self.arguments.iter().map(Vec::as_slice).collect();
        if setting("GPU_SIM_PRINT_LAUNCHES", 0) == 1 {
            let (Launch { grid, threads, .. }, parameters) =
                (self.launch, kernel.lay_out(&arguments));
            let launch = json!({"name": kernel.name, "ptx": ptx, "blocks": grid[0], "threads": threads, "parameters": parameters});
            println!("{launch}");
            return Ok(());
        }
        run(kernel, self.launch, &arguments, &mut lock(stream)).map_err(report(LAUNCH_FAILED))?;
        count(|counters| counters.kernels += 1);
        // Comparing addresses spares a comparison of whole modules at each launch.
        for (_, names) in lock(&UNLAUNCHED).iter_mut().filter(|(key, _)| std::ptr::eq(**key, *ptx))
        {
            names.retain(|name| *name != kernel.name);
        }
        Ok(())
    }
}

driver! {
    fn cuModuleLoadData(module: Out<Box<Module>>, image: *const c_char) {
        let device = need_context()?;
        // SAFETY: PTX is passed as a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_str().map_err(|_| INVALID_PTX)?;
        // CUDA 12.x reads PTX up to 8.x, and 13.x up to 9.x.
        let driver = setting("GPU_SIM_DRIVER", 13000);
        if ptx_version(text).ok_or(INVALID_PTX)? > (driver / 1000 - 4, driver % 1000 / 10) {
            return Err(UNSUPPORTED_PTX_VERSION);
        }
        if driver < 12030 && is_capturing() {
            return Err(CAPTURE_UNSUPPORTED);
        }
        std::thread::sleep(Duration::from_millis(setting("GPU_SIM_COMPILE_MS", 0) as u64));
        if Kernel::is_for_hopper(text) && compute_capability(device) != Some(90) {
            return Err(INVALID_PTX);
        }
        let mut known = lock(&UNLAUNCHED);
        let ptx = known.get_key_value(text).map_or_else(|| &*text.to_owned().leak(), |(ptx, _)| *ptx);
        known.entry(ptx).or_insert_with(|| Kernel::entries(ptx).collect());
        module.write(Box::new(Module { ptx, functions: Mutex::default() }));
    }

    fn cuModuleUnload(module: Box<Module>) {
        // SAFETY: each pointer came from `Box::into_raw`, and dies with its module.
        lock(&module.functions).drain(..).for_each(|function| drop(unsafe { Box::from_raw(function) }));
    }

    fn cuModuleGetFunction(function: Out<*mut Function>, module: &Module, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let kernel = Kernel::parse(module.ptx, &name).map_err(report(INVALID_PTX))?;
        let new = Function { ptx: module.ptx, kernel, shared_limit: DEFAULT_SHARED_BYTES.into() };
        lock(&module.functions).push(*function.write(Box::into_raw(Box::new(new))));
    }

    fn cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: &Function) {
        const NUM_REGS: u32 = 4;
        // The most that a lone block can have, which is what ptxas gives a kernel with `setmaxnreg`.
        let threads = function.kernel.max_threads.filter(|_| attribute == NUM_REGS).ok_or(INVALID_VALUE)?;
        value.write(setting("GPU_SIM_REGISTERS", 65536 / threads as usize / 8 * 8) as i32);
    }

    fn cuFuncSetAttribute(function: &Function, attribute: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value as usize > function.kernel.max_shared {
            return Err(INVALID_VALUE);
        }
        function.shared_limit.store(value as usize, Ordering::Relaxed);
    }

    fn cuLaunchKernel(
        function: *const Function,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32,
        stream: &Stream,
        arguments: *const *const u8,
        _extra: *const c_void,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        count(|counters| counters.launches += 1);
        Node::Kernel(Call::new(&NodeParams { function, grid, block, shared_bytes, arguments })?).queue(stream)?;
    }

    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: &Stream) {
        need_context()?;
        count(|counters| counters.host_calls += 1);
        Node::Fill { address, len, value }.queue(stream)?;
    }

    fn cuStreamBeginCapture_v2(_stream: &Stream, _mode: u32) {
        CAPTURE.set(Some(Graph::default()));
    }

    fn cuStreamEndCapture(_stream: &Stream, graph: Out<Box<Graph>>) {
        graph.write(CAPTURE.take().ok_or(INVALID_VALUE)?.into());
    }

    fn cuGraphCreate(graph: Out<Box<Graph>>, _flags: u32) {
        graph.write(Box::default());
    }

    fn cuGraphAddKernelNode_v2(node: Out<usize>, graph: &mut Graph, after: *const usize, count: usize, params: &NodeParams) {
        // SAFETY: `after` holds `count` handles.
        let handles = (0..count).map(|index| unsafe { *after.add(index) });
        let waits = Vec::from_iter(handles.map(|handle| handle.wrapping_sub(1)));
        if waits.iter().any(|&at| at >= graph.nodes.len()) {
            return Err(INVALID_VALUE);
        }
        graph.nodes.push(Node::Kernel(Call::new(params)?));
        graph.waits.push(waits);
        node.write(graph.nodes.len());
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Box<Graph>>, graph: &Graph, _flags: u64) {
        count(|counters| counters.host_calls += 1);
        executable.write(Box::new(graph.clone()));
    }

    fn cuGraphExecKernelNodeSetParams_v2(executable: &mut Graph, node: usize, params: &NodeParams) {
        *executable.nodes.get_mut(node - 1).ok_or(INVALID_VALUE)? = Node::Kernel(Call::new(params)?);
    }

    fn cuGraphLaunch(executable: &Graph, stream: &Stream) {
        need_context()?;
        count(|counters| counters.launches += 1);
        executable.run(stream)?;
    }

    fn cuGraphExecDestroy(executable: Box<Graph>) {
        drop(executable);
    }

    fn cuGraphDestroy(graph: Box<Graph>) {
        drop(graph);
    }
}

fn ptx_version(ptx: &str) -> Option<(usize, usize)> {
    let (major, minor) =
        ptx.lines().find_map(|line| line.strip_prefix(".version "))?.split_once('.')?;
    Some((major.parse().ok()?, minor.trim().parse().ok()?))
}

#[unsafe(no_mangle)]
extern "C" fn gpu_sim_launched_kernels() -> usize {
    let launched =
        |(ptx, unlaunched): (&&str, &Vec<&str>)| Kernel::entries(ptx).count() - unlaunched.len();
    lock(&UNLAUNCHED).iter().map(launched).sum()
}
