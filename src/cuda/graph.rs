//! A sequence of kernels as a CUDA graph, in which those that share no memory run side by side.
//!
//! Every launch is given its calls afresh, so a graph never runs on a stale pointer or a stale draw.

use std::ptr::null_mut;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUgraphNode, CUstream};

use super::call::Call;
use super::footprint::Waits;

pub(super) struct Graph {
    graph: CUgraph,
    executable: CUgraphExec,
    /// Each node, and the call that the executable graph holds for it.
    nodes: Vec<(CUgraphNode, Call)>,
    order: Vec<Waits>,
}

// SAFETY: a graph may be used from any thread, one at a time, and every use takes `&mut self`.
unsafe impl Send for Graph {}

impl Graph {
    /// The context must be current.
    pub(super) fn new(calls: &[Call], order: &[Waits]) -> Result<Self, DriverError> {
        let graph = null_mut();
        let executable = null_mut();
        let mut this = Self { graph, executable, nodes: Vec::new(), order: order.into() };
        // SAFETY: the pointer is valid for one write.
        unsafe { sys::cuGraphCreate(&mut this.graph, 0) }.result()?;
        for (place, (call, waits)) in calls.iter().zip(order).enumerate() {
            let earlier = Vec::from_iter(waits.places(place).map(|place| this.nodes[place].0));
            let after = if earlier.is_empty() { std::ptr::null() } else { earlier.as_ptr() };
            let mut node = null_mut();
            // SAFETY: `after` holds that many nodes of this graph.
            call.as_node(|params| unsafe {
                sys::cuGraphAddKernelNode_v2(&mut node, this.graph, after, earlier.len(), params)
            })?;
            this.nodes.push((node, call.clone()));
        }
        // SAFETY: the graph is valid, and the pointer is valid for one write.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut this.executable, this.graph, 0) }
            .result()?;
        Ok(this)
    }

    /// Whether it has these calls' kernels, in this order.
    pub(super) fn fits(&self, calls: &[Call], order: &[Waits]) -> bool {
        let kernel = |call: &Call| call.function.cu_function();
        self.order == order
            && self.nodes.iter().map(|(_, call)| kernel(call)).eq(calls.iter().map(kernel))
    }

    /// # Safety
    /// It must fit the calls, and [`Call::launch`] must be safe for each.
    pub(super) unsafe fn launch(
        &mut self,
        calls: &[Call],
        stream: CUstream,
    ) -> Result<(), DriverError> {
        for ((node, held), call) in self.nodes.iter_mut().zip(calls) {
            if held.launch != call.launch || held.arguments.bytes != call.arguments.bytes {
                // SAFETY: the node is this graph's. Launches that are already queued keep theirs.
                call.as_node(|params| unsafe {
                    sys::cuGraphExecKernelNodeSetParams_v2(self.executable, *node, params)
                })?;
                held.clone_from(call);
            }
        }
        // SAFETY: the graph now holds exactly these calls.
        unsafe { sys::cuGraphLaunch(self.executable, stream) }.result()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: each handle is null or ours. The driver lets a running graph finish first.
        unsafe {
            if !self.executable.is_null() {
                sys::cuGraphExecDestroy(self.executable);
            }
            if !self.graph.is_null() {
                sys::cuGraphDestroy(self.graph);
            }
        }
    }
}
