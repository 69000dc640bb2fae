"""A plain PyTorch loop, planned by one line. Run it with: python examples/plain_loop.py"""

import tempfile

import torch
from torch.utils.data import DataLoader
from toy_speech import Clips, Recognizer, collate

import preflight

MEMORY = None if torch.cuda.is_available() else "24MiB"  # without a GPU, pretend to have a small one


def main(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Recognizer().to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    loader = DataLoader(Clips(folder, 300), shuffle=True, collate_fn=collate)
    loader = preflight.prepare(loader, step, memory=MEMORY)

    for epoch in range(2):
        losses, clips = zip(*((step(batch), len(batch["audio"])) for batch in loader))
        print(f"Epoch {epoch}: {sum(clips)} clips in {len(losses)} batches, loss {sum(losses) / len(losses):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
