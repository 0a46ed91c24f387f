"""The models of the comparison. This file runs in LiteRT's environment too, so it imports nothing of etx."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Entry:
    """``int8`` is ``static``, ``dynamic``, or None where the weights are random and accuracy would mean nothing."""

    title: str
    kind: str
    source: str
    int8: str | None


MODELS = {
    "resnet18": Entry("ResNet-18", "timm", "resnet18.a1_in1k", "static"),
    "mobilenetv3": Entry("MobileNetV3-small", "timm", "mobilenetv3_small_100", None),
    "convnext": Entry("ConvNeXt-tiny", "timm", "convnext_tiny", None),
    "minilm": Entry("MiniLM", "embedding", "sentence-transformers/all-MiniLM-L6-v2", "dynamic"),
    "distilbert": Entry("DistilBERT", "text", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dynamic"),
    "whisper": Entry("Whisper-tiny encoder", "speech", "openai/whisper-tiny", "dynamic"),
    "vit": Entry("ViT-base", "image", "google/vit-base-patch16-224", "dynamic"),
}


def load(entry: Entry) -> Any:
    """A module from positional tensors to one tensor."""
    import torch

    torch.manual_seed(0)
    if entry.kind == "timm":
        import timm

        return _unremarkable(timm.create_model(entry.source, pretrained=bool(entry.int8)).eval(), entry)
    import transformers

    class Embedding(torch.nn.Module):
        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
            total = torch.bmm(attention_mask[:, None].to(tokens.dtype), tokens)[:, 0]
            return torch.nn.functional.normalize(total, dim=-1)

    class Text(torch.nn.Module):
        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    class First(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return self.model(x)[0]

    wrapper, make = {
        "embedding": (Embedding, lambda name: transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)),
        "text": (Text, transformers.AutoModelForSequenceClassification.from_pretrained),
        "image": (First, transformers.AutoModelForImageClassification.from_pretrained),
        "speech": (First, lambda name: transformers.WhisperModel.from_pretrained(name).encoder),
    }[entry.kind]
    module = wrapper()
    module.model = make(entry.source)
    return module.eval()


def _unremarkable(module: Any, entry: Entry) -> Any:
    """A fresh network has zero biases, unit norms and layer scales of 1e-6, which a converter could drop."""
    if not entry.int8:
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.data.uniform_(0.25, 0.75)
    return module
