"""The layers under each of PyTorch's features."""

import copy
import linecache
import pickle
import subprocess
import sys
import threading
import time

import pytest
import torch
from plain import METHODS, close, scrambled
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparse_vd.torch as svd
from sparse_vd import _native


def network(device, **options):
    layers = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)]
    return scrambled(svd.convert(nn.Sequential(*layers), **options)).to(device)


def images(device, count=6):
    return torch.randn(count, 2, 4, 4).to(device)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([own.grad.flatten() for own in model.parameters()])


@pytest.fixture
def filled_memory():
    """A workspace has padding that nothing writes, and opcheck would compare it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("method", [METHODS[index] for index in (0, 2, 8, 9)], ids=str)
def test_opcheck_passes(method, device, filled_memory):
    ops, model = torch.ops.sparse_vd, network(device, method=method)
    for layer, x in [(model[0], images(device)), (model[3], torch.randn(5, 16).to(device))]:
        key, parameters = (
            torch.tensor(5).to(device),
            [own.detach() for own in layer.slots() if own is not None],
        )
        for noise in key, None:
            torch.library.opcheck(
                ops.layer,
                (x.requires_grad_(), *layer.slots(), noise, None, layer._configs.usual, -1),
            )
        y, saved = ops.layer(x, *layer.slots(), key, None, layer._configs.usual, -1)
        torch.library.opcheck(
            ops.layer_backward,
            (
                y.detach(),
                saved,
                x.detach(),
                parameters,
                key,
                None,
                layer._configs.usual,
                -1,
                True,
                True,
            ),
        )
        if layer._spreads:
            torch.library.opcheck(ops.kl, (*layer.slots(), None, None, layer._configs.usual))
            torch.library.opcheck(
                ops.kl_backward,
                (
                    torch.ones(2, dtype=torch.float64).to(device),
                    parameters,
                    [],
                    layer._configs.usual,
                ),
            )


def test_it_compiles_with_no_graph_break(device):
    model = network(device)

    def loss(x):
        return model(x).square().sum() + svd.kl(model) / 10

    compiled, x = torch.compile(loss, fullgraph=True), images(device)
    assert compiled(x) != compiled(x)
    for step, count in enumerate([6, 6, 9]):
        svd.set_noise(model, step)
        x = images(device, count)
        close(gradients(model, compiled(x)), gradients(model, loss(x)))


def test_new_keys_and_batch_sizes_do_not_keep_compiling():
    model, graphs = network("cpu"), []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for step in range(12):
        svd.set_noise(model, step, 3)
        compiled(images("cpu", 2 + step))
    assert len(graphs) <= 3


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_the_same_noise(reentrant, device):
    model, x = network(device), images(device).requires_grad_()

    def run(forward):
        torch.manual_seed(1)
        y = forward(x)
        model(x)
        return gradients(model, y.square().sum())

    assert torch.equal(run(lambda x: checkpoint(model, x, use_reentrant=reentrant)), run(model))


def test_the_seed_fixes_the_noise_and_each_call_draws_afresh(device):
    model, x = network(device), images(device)
    torch.manual_seed(3)
    first, second = model(x), model(x)
    torch.manual_seed(3)
    assert torch.equal(model(x), first) and (first != second).all()


@pytest.mark.parametrize("estimator", ["lrt", "shared", "per-example", "flipout"])
def test_accumulated_micro_batches_give_the_gradients_of_one_batch(estimator, device):
    model, x = network(device, estimator=estimator), images(device)
    svd.set_noise(model, 4)
    whole = gradients(model, model(x).square().sum())
    model.zero_grad()
    for start in 0, 2, 4:
        svd.set_noise(model, 4, start)
        model(x[start : start + 2]).square().sum().backward()
    close(torch.cat([own.grad.flatten() for own in model.parameters()]), whole)


def test_copies_and_moves_keep_the_model(device):
    model, x = network(device, threshold=-2.0).eval(), images(device)
    assert list(model.state_dict())[:3] == ["0.weight", "0.bias", "0.log_sigma2"]
    loaded = network(device, threshold=-2.0).eval()
    loaded.load_state_dict(model.state_dict())
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(x), model(x))
    close(copy.deepcopy(model).to("cpu")(x.cpu()), model(x))
    for layer in model[0], model[3]:
        layer.threshold = None
    close(copy.deepcopy(model).to(torch.bfloat16)(x.bfloat16()), model(x), 3e-2)


def test_what_it_cannot_do_is_said(device):
    layer, x = svd.Linear(3, 2).to(device), torch.randn(4, 3).to(device).requires_grad_()
    with pytest.raises(TypeError, match="float64"):
        layer(x.double())
    with pytest.raises(TypeError, match="float64"):
        copy.deepcopy(layer).double()(x)
    with pytest.raises(NotImplementedError, match="not on meta"):
        layer(x.to("meta"))
    for loss, leaf in [(layer(x).square().sum(), x), (svd.kl(layer), layer.weight)]:
        with pytest.raises(NotImplementedError, match="double backward"):
            torch.autograd.grad(loss, leaf, create_graph=True)[0].sum().backward()
    with pytest.raises(ValueError, match="takes 3 features"):
        layer(x.T)
    with pytest.raises(ValueError, match="unknown variant `best`"):
        layer.estimator = "best"
    assert layer.estimator == "lrt"
    with pytest.raises(ValueError, match="spans 5x5 pixels, which leaves no output on a 4x4 image"):
        svd.Conv2d(2, 2, 5).to(device)(images(device))
    with pytest.raises(ValueError, match="2 groups must divide both the 3 input"):
        svd.Conv2d(3, 2, 1, groups=2)
    layer.weight.data = torch.zeros(2, 2).to(device)
    with pytest.raises(ValueError, match="has 4 values, but the layer needs 2x3"):
        layer(x)


def test_the_threads_never_change_a_result():
    layer, x, before = svd.Linear(300, 200), torch.randn(100, 300), torch.get_num_threads()
    svd.set_noise(layer, 0)
    outputs = [torch.set_num_threads(threads) or layer(x) for threads in (1, 3, before)]
    assert torch.equal(outputs[0], outputs[1])


def test_other_python_threads_run_during_a_call():
    layer, x = svd.Linear(512, 512, estimator="per-example"), torch.randn(100, 512)
    worker, frames = threading.Thread(target=layer, args=(x,)), set()
    worker.start()
    while worker.is_alive():
        frame = sys._current_frames().get(worker.ident)
        frames.add(frame and linecache.getline(frame.f_code.co_filename, frame.f_lineno))
        time.sleep(1e-4)
    assert any("native.forward" in line for line in frames if line)


def test_convert_keeps_outputs_and_shared_weights():
    shared = nn.Linear(8, 8)
    twin = nn.Linear(8, 8)
    twin.weight = shared.weight
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.Sequential(shared, block, twin, shared).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        before = model(x)
        assert svd.convert(model, threshold=None) is model and not model[0].training
        close(model(x), before)
        assert model[0] is model[3] and model[0].log_sigma2 is model[2].log_sigma2
        close(svd.kl(model), model[0].kl() + svd.kl(block))
        # Its fast path would read the weights without their mask.
        block.linear1.threshold = -40.0
        assert (model(x) - before).abs().max() > 1e-2


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_adam_follows_torchs_with_the_kl_in_the_loss_or_in_the_step(method, device):
    start, x = network(device, method=method), images(device)
    start[0].to(memory_format=torch.channels_last)
    start[3].bias.requires_grad_(False)
    weight = 0.01 if start[0]._spreads else 0.0

    def train(make, in_loss):
        model = copy.deepcopy(start)
        adam = make(model)
        for step in range(4):
            svd.set_noise(model, step)
            adam.zero_grad()
            (model(x).square().mean() + in_loss * svd.kl(model)).backward()
            adam.step()
            state, adam = copy.deepcopy(adam.state_dict()), make(model)
            adam.load_state_dict(state)
        return nn.utils.parameters_to_vector(own.contiguous() for own in model.parameters())

    want = train(lambda model: torch.optim.Adam(model.parameters(), 0.01), weight)
    close(train(lambda model: svd.Adam(model.parameters(), 0.01), weight), want, 1e-4)
    close(train(lambda model: svd.Adam(model, 0.01, kl_weight=weight), 0.0), want, 1e-4)


def test_a_step_invalidates_a_graph_that_saved_the_old_weights():
    layer = svd.Linear(3, 2)
    loss = layer(torch.randn(4, 3)).sum()
    loss.backward(retain_graph=True)
    svd.Adam(layer.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_on_another_stream_replays_with_fresh_noise():
    model, x, graph = network("cuda"), images("cuda"), torch.cuda.CUDAGraph()
    model(x)
    with torch.no_grad(), torch.cuda.graph(graph):
        y = model(x)
    first, second = (graph.replay() or y.clone() for _ in range(2))
    assert first.isfinite().all() and (first != second).all()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_with_the_latest_fixed_key():
    model, x, graph = network("cuda"), images("cuda"), torch.cuda.CUDAGraph()
    svd.set_noise(model, 1)
    model(x)
    with torch.no_grad(), torch.cuda.graph(graph):
        y = model(x)
    svd.set_noise(model, None)
    svd.set_noise(model, 2)
    graph.replay()
    assert torch.equal(y, model(x))


def test_a_new_key_keeps_the_tensor_that_a_graph_reads_and_spares_a_pending_backward_pass():
    layer, x = svd.Linear(3, 2, estimator="per-example", initial_spread=0.0), torch.randn(4, 3)
    svd.set_noise(layer, 1)
    tensor = layer.noise[0]
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.log_sigma2)
    loss = layer(x).sum()
    svd.set_noise(layer, None)
    svd.set_noise(layer, 2)
    assert layer.noise[0] is tensor and tensor == 2
    close(torch.autograd.grad(loss, layer.log_sigma2)[0], expected)


def test_a_tensor_with_no_memory_is_refused_and_a_lazy_negation_is_applied():
    layer, x = svd.Linear(3, 2), torch.randn(4, 3)
    small = svd.prune(layer)
    close(small(torch._neg_view(x)), small(-x))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(NotImplementedError, match="freed"):
        layer(x)
    rows = x[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(NotImplementedError, match="freed"):
        small(rows)


def test_a_mode_sees_the_ops_and_gets_the_results_of_the_short_way():
    model, x, seen = network("cpu"), images("cpu"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **(kwargs or {}))

    svd.set_noise(model, 1)
    plain = gradients(model, model(x).square().sum() + svd.kl(model))
    with Watch():
        watched = gradients(model, model(x).square().sum() + svd.kl(model))
    assert torch.equal(plain, watched)
    names = "layer", "layer_backward", "kl", "kl_backward"
    assert {f"sparse_vd.{name}.default" for name in names} <= seen


@pytest.mark.parametrize("setting", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
def test_tf32_follows_either_of_torchs_settings(setting):
    script = f"""
import torch
from sparse_vd.torch._ops import allows_tf32
assert not allows_tf32()
torch.backends.cuda.matmul.{setting}
assert allows_tf32()"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_tracing_and_inference_mode_keep_the_outputs():
    model, x = network("cpu").eval(), images("cpu")
    wanted = model(2 * x)
    for pre_dispatch in True, False:
        assert torch.equal(make_fx(model, pre_dispatch=pre_dispatch)(x)(2 * x), wanted)
    with torch.inference_mode(), torch.enable_grad():
        assert torch.equal(model(2 * x), wanted)


def test_the_kl_counts_each_parametrised_layer_and_the_first_of_tied_ones():
    model = nn.Sequential(*[svd.Linear(8, 8) for _ in range(6)], svd.Linear(8, 8, method="dense"))
    model[6].weight, wanted = model[5].weight, sum(layer.kl() for layer in model)
    for layer in model[:5]:
        nn.utils.parametrizations.weight_norm(layer)
    close(svd.kl(model), wanted)


def test_a_build_without_kernels_names_the_fix_when_a_gpu_is_first_used():
    try:
        _native.workspace_bytes(0)
    except RuntimeError as error:
        if "no CUDA kernels" in str(error):
            assert "NVCC unset, run `pip install" in str(error)
            return
    pytest.skip("this build has kernels")
