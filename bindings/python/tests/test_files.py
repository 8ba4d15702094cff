"""Model files, pruning and ONNX."""

import copy
import gzip
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from plain import METHODS, close, scrambled
from torch import nn

import sparse_vd.torch as svd

DIGITS = Path(__file__).parents[3] / "data/digits"


def digits():
    def read(name, header):
        data = gzip.decompress((DIGITS / f"test-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 64).float(), read("labels-idx1", 8).long()


def nll(model):
    x, labels = digits()
    with torch.no_grad():
        return float(nn.functional.cross_entropy(model(x), labels))


def convolutional(threshold=-2.0, padding=1):
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 4, (2, 1), padding=padding),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Sequential(nn.Linear(4 * (2 + 2 * padding) * (4 + 2 * padding), 9), nn.ReLU()),
        nn.Linear(9, 3, bias=False),
    )
    model = scrambled(svd.convert(model, threshold=threshold)).eval()
    # A dead channel, and a constant one.
    model[3].weight.data[:, 0], model[0].weight.data[1], model[0].bias.data[1] = 0, 0, 0.5
    return model


@pytest.mark.parametrize(
    "flags",
    [
        "--model mlp:20 --threshold 1",
        "--model cnn:3:8 --method mean-field",
        "--model cnn:3:8 --activation gelu --pool average",
        "--model mlp:9 --method variational-dropout --noise correlated",
    ],
)
def test_a_file_goes_from_the_command_line_to_pytorch_and_back(flags, command, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    command("train", *flags.split(), "--epochs", 3, "--out", first)
    trained = command("eval", first, "--samples", 0)
    model = svd.load(first)
    assert nll(model) == pytest.approx(trained["nll"], 1e-5)
    assert svd.compression(model) == pytest.approx(trained["compression"])
    svd.save(model, second)
    assert first.read_bytes() == second.read_bytes()
    command("prune", first, "--out", second)
    assert nll(svd.load(second)) == pytest.approx(trained["nll"], 1e-5)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_the_command_line_scores_a_model_from_pytorch(method, command, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 10))
    model = scrambled(svd.convert(model, method=method)).eval()
    svd.save(model, tmp_path / "model", input_shape=(1, 8, 8), input_scale=1 / 16)
    want = nll(lambda x: model(x.view(-1, 1, 8, 8) / 16))
    assert command("eval", tmp_path / "model", "--samples", 0)["nll"] == pytest.approx(want, 1e-5)
    assert svd.load(tmp_path / "model").state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("finish", [lambda model: model, svd.prune], ids=["whole", "pruned"])
def test_pixels_are_refused_until_their_scale_is_known(finish, command, tmp_path, capfd):
    model, path = svd.Linear(64, 10).eval(), tmp_path / "model"
    want = pytest.approx(nll(lambda x: model(x / 16)), 1e-5)
    svd.save(finish(model), path)
    with pytest.raises(subprocess.CalledProcessError):
        command("eval", path)
    assert "--input-scale" in capfd.readouterr().err
    assert command("eval", path, "--input-scale", 1 / 16)["nll"] == want
    svd.save(finish(model), path, input_scale=1 / 16)
    assert command("eval", path)["nll"] == want


def test_a_saved_regression_reads_a_table_by_place_or_by_name(command, tmp_path):
    layer, path, table = svd.Linear(2, 1, bias=False), tmp_path / "model", tmp_path / "table.csv"
    layer.weight.data = torch.tensor([[2.0, 3.0]])
    table.write_text("a,b\n1,10\n")

    def predicted(**raw):
        svd.save(layer, path, likelihood=svd.GaussianLikelihood(1, 0.3), **raw)
        return command("predict", path, "--data", table, "--samples", 0)["mean"][0][0]

    assert predicted() == 32
    assert predicted(features=["b", "a"], input_offset=[1, 0]) == 21
    assert predicted(target_mean=5, target_deviation=2) == 69


def test_a_loaded_model_of_timestamps_keeps_their_digits(command, tmp_path):
    table, path = tmp_path / "table.csv", tmp_path / "model"
    table.write_text("t,y\n" + "".join(f"{1.7e9 + t},{1.7e9 + 2.5 * t}\n" for t in range(60)))
    command("train", "--data", table, "--method", "dense", "--model", "mlp:", "--out", path)
    command("prune", path, "--out", tmp_path / "small")
    t = torch.tensor([[1.7e9 + 10]], dtype=torch.float64)
    for file in path, tmp_path / "small":
        assert svd.load(file)(t).item() == pytest.approx(1.7e9 + 25, abs=0.1)


def test_a_gaussian_likelihood_is_saved(tmp_path):
    svd.save(
        nn.Sequential(svd.Linear(3, 2)),
        tmp_path / "model",
        likelihood=svd.GaussianLikelihood(2, 0.3),
    )
    close(svd.load(tmp_path / "model").likelihood.log_variance.exp(), torch.tensor([0.09, 0.09]))


def test_what_a_file_cannot_hold_is_said_and_nothing_is_written(tmp_path):
    path = tmp_path / "model"
    with pytest.raises(ValueError, match="cannot hold GELU"):
        svd.save(nn.Sequential(svd.Linear(3, 2), nn.GELU("tanh"), svd.Linear(2, 2)), path)
    with pytest.raises(ValueError, match="needs `input_shape`"):
        svd.save(svd.Conv2d(1, 1, 1), path)
    with pytest.raises(ValueError, match="has 2 outputs, but layer 1 takes 3"):
        svd.save(nn.Sequential(svd.Linear(3, 2), svd.Linear(3, 2)), path)
    with pytest.raises(FileNotFoundError):
        svd.load(path)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("threshold", [-40.0, -3.0, -1.0, None])
def test_a_pruned_model_gives_the_masked_outputs(threshold, padding, device):
    model, x = convolutional(threshold, padding).to(device), torch.randn(37, 2, 6, 8).to(device)
    small = svd.prune(model)
    assert isinstance(small, svd.Pruned)
    for other in small, copy.deepcopy(small), pickle.loads(pickle.dumps(small)):
        close(other(x), model(x))
        close(other(x[:1]), model(x[:1]))
    assert small.compression() > svd.compression(model) or threshold == -40
    with pytest.raises(ValueError, match=r"takes \[2, 6, 8\]"):
        small(x[..., :7])


@pytest.mark.parametrize(
    ("tail", "is_a_chain"),
    [
        ([nn.GELU(), nn.AvgPool2d(2)], True),
        ([nn.GELU(), nn.MaxPool2d(2)], True),
        ([nn.ReLU(), nn.Identity(), nn.AvgPool2d((3, 2), 2, (1, 0))], True),
        ([nn.MaxPool2d(2), nn.GELU()], False),
        ([nn.AvgPool2d(2), nn.ReLU()], False),
        ([nn.ReLU(), nn.AvgPool2d(3, 2, 1, count_include_pad=False)], False),
    ],
    ids=str,
)
def test_gelu_and_average_pooling_keep_their_order(tail, is_a_chain, tmp_path):
    head = [nn.Conv2d(6, 4, 2), nn.Flatten(), nn.Linear(24, 9), nn.GELU(), nn.Linear(9, 3)]
    model = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), *tail, *head)
    model, x = scrambled(svd.convert(model, threshold=-2.0)).eval(), torch.randn(5, 2, 6, 8)
    # A constant channel, which padding changes at the borders.
    model[0].weight.data[1], model[0].bias.data[1] = 0, 0.5
    small, path = svd.prune(model), str(tmp_path / "model")
    close(small(x), model(x))
    assert isinstance(small, svd.Pruned) == is_a_chain
    if not is_a_chain:
        with pytest.raises(ValueError, match=r"out of place|cannot hold AvgPool2d"):
            svd.save(model, path, input_shape=(2, 6, 8))
        return
    svd.save(model, path, input_shape=(2, 6, 8))
    close(svd.load(path)(x), model(x))
    small.export_onnx(path)
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    (y,) = session.run(None, {"input": x.flatten(1).numpy()})
    close(torch.from_numpy(y), model(x))


def test_any_model_is_pruned_layer_by_layer(device):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = (
        scrambled(svd.convert(nn.Sequential(nn.Linear(5, 8), nn.GELU(), block))).to(device).eval()
    )
    small, x = svd.prune(model, threshold=-1.0), torch.randn(2, 3, 5).to(device)
    assert isinstance(small[2].linear1, svd.PrunedLinear) and isinstance(model[0], svd.Linear)
    for layer in model[0], block.linear1, block.linear2:
        layer.threshold = -1.0
    close(small(x), model(x))
    other = svd.prune(model, threshold=9.0)
    other.load_state_dict(small.state_dict())
    close(other(x), model(x))
    with pytest.raises(RuntimeError, match="no gradients"):
        small(x.requires_grad_())


@pytest.mark.parametrize("threshold", [-40.0, -2.0, None])
def test_onnxruntime_gives_the_pruned_outputs(threshold, tmp_path):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    model, x, path = convolutional(threshold), torch.randn(5, 2, 6, 8), str(tmp_path / "model.onnx")
    svd.prune(model, input_shape=(2, 6, 8)).export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    (y,) = runtime.InferenceSession(path).run(None, {"input": x.flatten(1).numpy()})
    close(torch.from_numpy(y), model(x))


def test_the_command_lines_onnx_takes_raw_examples(command, tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), str(tmp_path / "model.onnx")
    trained = command("train", "--model", "mlp:20", "--epochs", 100, "--out", tmp_path / "model")
    command("prune", tmp_path / "model", "--onnx", path)
    run = runtime.InferenceSession(path).run
    assert nll(lambda x: torch.from_numpy(run(None, {"input": x.numpy()})[0])) == pytest.approx(
        trained["nll"], 1e-5
    )
