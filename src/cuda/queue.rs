//! A stream, and the kernels that are being held back from it to make a graph.
//!
//! The stream is reached only through [`Queue::stream`], which first launches what is held back.
//! Copies and frees therefore keep their place in the order, and no memory is freed under a kernel.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaStream, DriverError};

use super::call::Call;
use super::driver::failed;
use super::footprint;
use super::graph::Graph;
use crate::Result;
use crate::tensor::Location;

/// The graphs kept for reuse. A trainer needs one, and another if its last batch plans differently.
const GRAPHS: usize = 16;

#[derive(Default)]
struct State {
    /// How many graph scopes are open.
    depth: usize,
    held: Vec<Call>,
    /// From the least recently used on.
    graphs: Vec<Graph>,
}

pub(super) struct Queue {
    state: Mutex<State>,
    stream: Arc<CudaStream>,
}

impl Queue {
    pub(super) fn new(stream: Arc<CudaStream>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), stream })
    }

    pub(super) fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
    }

    pub(super) fn location(&self) -> Location {
        Location::Cuda { ordinal: self.ordinal(), stream: self.stream.cu_stream().addr() }
    }

    /// Makes the context current on this thread.
    pub(super) fn bind(&self) -> Result<()> {
        self.stream.context().bind_to_thread().map_err(failed("select the GPU"))
    }

    /// The stream, with every earlier kernel on it.
    pub(super) fn stream(&self) -> Result<&Arc<CudaStream>> {
        self.release(&mut self.lock(), false).map(|()| &self.stream)
    }

    /// Waits for the kernels that have been launched, and goes on holding the others back.
    pub(super) fn wait_for_launched(&self) -> Result<()> {
        self.stream.synchronize().map_err(failed("finish the queued work"))
    }

    /// As `stream`, for a caller that cannot fail. The next call reports what went wrong.
    pub(super) fn settle(&self) {
        let mut state = self.lock();
        let context = self.stream.context();
        context.record_err(context.bind_to_thread().and_then(|()| self.launch(&mut state, false)));
        state.held.clear();
    }

    pub(super) fn push(&self, call: Call) -> Result<()> {
        let mut state = self.lock();
        state.held.push(call);
        if state.depth == 0 { self.release(&mut state, false) } else { Ok(()) }
    }

    pub(super) fn begin_graph(&self) {
        self.lock().depth += 1;
    }

    pub(super) fn end_graph(&self) -> Result<()> {
        let mut state = self.lock();
        state.depth -= 1;
        let as_graph = state.held.len() > 1;
        if state.depth == 0 { self.release(&mut state, as_graph) } else { Ok(()) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Launches the held calls. After a failure the rest are dropped, as their memory may go next.
    fn release(&self, state: &mut State, as_graph: bool) -> Result<()> {
        let outcome = self
            .bind()
            .and_then(|()| self.launch(state, as_graph).map_err(failed("launch a kernel")));
        state.held.clear();
        outcome
    }

    fn launch(
        &self,
        State { held, graphs, .. }: &mut State,
        as_graph: bool,
    ) -> Result<(), DriverError> {
        let stream = self.stream.cu_stream();
        if !as_graph {
            // SAFETY: the calls are for this stream, and any free would have released them first.
            return held.iter().try_for_each(|call| unsafe { call.launch(stream) });
        }
        let order =
            footprint::order(&Vec::from_iter(held.iter().map(|call| &call.arguments.footprint)));
        let known = graphs.iter().position(|graph| graph.fits(held, &order));
        let mut graph =
            known.map_or_else(|| Graph::new(held, &order), |index| Ok(graphs.remove(index)))?;
        // SAFETY: as above, and the graph fits.
        unsafe { graph.launch(held, stream) }?;
        graphs.push(graph);
        if graphs.len() > GRAPHS {
            graphs.remove(0);
        }
        Ok(())
    }
}
