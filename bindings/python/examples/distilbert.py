"""Converts a pretrained DistilBERT, checks its outputs, and takes training steps.

It needs `transformers`, and downloads the model (270 MB) unless the argument names a folder.
"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparse_vd.torch as svd

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The size of SST-2, which the model was tuned on.
EXAMPLES = 67_349
REVIEWS = {
    "A warm, funny film that earns its ending.": 1,
    "Two hours that I will never get back.": 0,
    "The cast is wonderful from start to finish.": 1,
    "Dull, loud and far too long.": 0,
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else NAME
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(name).to(device).eval()
    batch = AutoTokenizer.from_pretrained(name)(
        list(REVIEWS), padding=True, return_tensors="pt"
    ).to(device)
    labels = torch.tensor(list(REVIEWS.values()), device=device)

    with torch.no_grad():
        before = model(**batch).logits
        svd.convert(model, threshold=None, initial_spread=-14.0)
        after = model(**batch).logits
    layers = [module for module in model.modules() if isinstance(module, svd.Layer)]
    print(f"{len(layers)} layers converted; the logits moved by {(after - before).abs().max():.1e}")
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4)

    adam = svd.Adam(model.train(), lr=1e-5, kl_weight=0.01 / EXAMPLES)
    for step in range(5):
        adam.zero_grad()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        adam.step()
        print(f"step {step}: loss {loss.item():.4f}, KL {svd.kl(model).item():.6e}")

    for layer in layers:
        layer.threshold = 3.0
    predictions = svd.prune(model)(**batch).logits.argmax(1)
    print(f"pruned to {svd.compression(model):.2f}x, it predicts {predictions.tolist()}")


if __name__ == "__main__":
    main()
