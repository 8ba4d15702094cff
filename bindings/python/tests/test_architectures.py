"""The whole job on small, randomly initialised Hugging Face models."""

import copy

import pytest
import torch
from plain import close
from torch import nn

import sparse_vd.torch as svd

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:convert leaves out")

ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
MODELS = {
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
    },
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.1, "finegrained_output": False},
    "ViTForImageClassification": ENCODER | {"image_size": 32, "patch_size": 8},
    "BertForSequenceClassification": ENCODER | {"vocab_size": 40},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 40},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
    | {"num_layers": 1, "vocab_size": 40},
}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        needs_more = self.model.config.is_encoder_decoder
        return self.model(x, **{"decoder_input_ids": x} if needs_more else {}).logits


def fresh(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name], use_cache=False)).eval()


def inputs(name):
    return torch.randn(4, 3, 32, 32) if "Image" in name else torch.randint(40, (4, 6))


def trained(name):
    model, x = fresh(name), inputs(name)
    run = Logits(model)
    # Fresh batch norms would let the signal fade to nothing.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    run.train()(x)
    before = run.eval()(x)
    assert svd.convert(model, embeddings=name.startswith("GPT2")) is model
    close(run(x), before, 1e-3)

    schedule = svd.Schedule(model.train(), steps=4, examples=100, sparsity=0.8)
    adam = torch.optim.AdamW(svd.parameter_groups(model, lr=1e-3))
    for _ in range(4):
        adam.zero_grad()
        ((run(x) - 1).square().mean() + schedule.penalty()).backward()
        adam.step()
        schedule.step()
    run(x)
    assert svd.summary(model).sparsity == pytest.approx(0.8, abs=1e-3)
    return model.eval(), x


@pytest.mark.parametrize("name", MODELS)
def test_every_way_out_agrees_with_the_masked_model(name, tmp_path):
    model, x = trained(name)
    left_out = [row.name for row in svd.summary(model).rows if not row.is_converted]
    assert all("embed" in each or "relative_attention_bias" in each for each in left_out)
    fused = [own for own in svd.weights(model) if not isinstance(own.layer, svd.NoisyWeight)]
    assert all(own.layer.weight is own.theta for own in fused)

    plain = svd.to_plain(model)
    plain.save_pretrained(tmp_path / "folder")
    svd.save_state(model, tmp_path / "state")
    pruned = svd.prune(model)
    other = svd.prune(model, threshold=-40.0)
    other.load_state_dict(copy.deepcopy(pruned.state_dict()))
    reloaded = type(plain).from_pretrained(tmp_path / "folder")
    with torch.no_grad():
        want = Logits(model)(x)
        assert want.std() > 1e-3
        for result in plain, reloaded, pruned, svd.load_state(fresh(name), tmp_path / "state"):
            close(Logits(result)(x) / want.std(), want / want.std(), 1e-3)
        if "Image" not in name and not name.startswith("GPT2"):
            close(Logits(other)(x), want)


@pytest.mark.parametrize("name", ["ResNetForImageClassification", "GPT2LMHeadModel"])
@pytest.mark.filterwarnings("ignore")
def test_a_plain_model_runs_in_onnxruntime(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = trained(name)
    torch.onnx.export(Logits(svd.to_plain(model)).eval(), (x,), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    other = inputs(name)
    [got] = session.run(None, {"x": other.numpy()})
    close(torch.from_numpy(got), Logits(model)(other), 1e-4)


def test_gpt2s_layers_run_fused_and_take_the_pattern_along_their_inputs():
    model = svd.convert(fresh("GPT2LMHeadModel"))
    layer = model.transformer.h[0].mlp.c_fc
    assert isinstance(layer, svd.TransposedLinear) and layer.weight.shape == (16, 64)
    adam = svd.Adam(model)
    schedule = svd.Schedule(model.train(), steps=2, examples=100, pattern="2:4", optimizer=adam)
    for _ in range(2):
        Logits(model)(inputs("GPT2")).square().mean().backward()
        adam.step()
        schedule.step()
    weight = svd.to_plain(model).transformer.h[0].mlp.c_fc.weight
    assert weight.is_contiguous() and (weight.view(4, 4, 64).count_nonzero(1) == 2).all()


def test_a_wrapped_model_has_uncertainty():
    name = "BertForSequenceClassification"
    model, x = Logits(fresh(name)), inputs(name)
    assert svd.predict(model, x, samples=5).model_variance.min() > 0
    posterior = svd.laplace(model, x, size=20, prior_precision=1.0)
    assert posterior.predict(x).model_variance.min() > 0
    with pytest.raises(TypeError, match="SequenceClassifierOutput, not one tensor; wrap it"):
        svd.predict(model.model, {"input_ids": x})
