"""A small network on scikit-learn's digits, with argparse. It knows nothing of the tuner."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("output"))
parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")


def save(content, path):
    """Beside the target first, so that a kill never leaves half a file."""
    torch.save(content, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)


def main(args):
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    torch.manual_seed(args.seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, args.width), torch.nn.ReLU(), torch.nn.Linear(args.width, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    done, best = 0, 0.0
    if args.resume:
        saved = torch.load(args.resume)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, best = saved["epoch"], saved["best"]
    args.out.mkdir(parents=True, exist_ok=True)

    for epoch in range(done + 1, args.epochs + 1):
        torch.manual_seed(args.seed + epoch)
        for batch in torch.randperm(1400).split(32):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
        accuracy = (model(x[1400:]).argmax(dim=1) == y[1400:]).float().mean().item()
        print(f"epoch {epoch}/{args.epochs}  loss={loss.item():.4f}  val_acc={accuracy:.4f}")
        state = {"model": model.state_dict()}
        if accuracy > best:
            best = accuracy
            save(state, args.out / "best.pt")
        state |= {"optimizer": optimizer.state_dict(), "epoch": epoch, "best": best}
        save(state, args.out / "last.pt")


if __name__ == "__main__":
    main(parser.parse_args())
