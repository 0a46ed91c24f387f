"""Train demo:digits and rewrite its file: ``python core/scripts/train_digits.py`` (needs scikit-learn).

Data: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, UCI Machine Learning
Repository, CC BY 4.0, as scikit-learn ships it.
"""

from pathlib import Path

import safetensors.torch
import torch
from sklearn.datasets import load_digits

from etx_builtins.demo import digits

HELD_OUT, CALIBRATION, EPOCHS = 200, 128, 40


def main() -> None:
    torch.manual_seed(0)
    data = load_digits()
    order = torch.randperm(len(data.images))
    images, labels = torch.tensor(data.images, dtype=torch.uint8)[order, None], torch.tensor(data.target)[order]
    model = digits.Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in (HELD_OUT + torch.randperm(len(images) - HELD_OUT)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch] / 16), labels[batch], label_smoothing=0.05).backward()
            optimizer.step()
        schedule.step()
    accuracy = (model(images[:HELD_OUT] / 16).argmax(1) == labels[:HELD_OUT]).float().mean()
    print(f"held-out accuracy: {accuracy:.1%}")
    tensors = {f"weights.{name}": value for name, value in model.state_dict().items()} | {
        "held_out": images[:HELD_OUT].clone(),
        "held_out_labels": labels[:HELD_OUT].to(torch.uint8),
        "calibration": images[HELD_OUT : HELD_OUT + CALIBRATION].clone(),
    }
    safetensors.torch.save_file(tensors, Path(digits.__file__).with_name("digits.safetensors"))


if __name__ == "__main__":
    main()
