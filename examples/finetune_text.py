"""Fine-tune a small Hugging Face text model through `fit`, with dict batches.

    pip install transformers
    trialyard run examples/finetune_text.py --direction maximize --trials 8

The file makes its own task: is a review good or bad? "Not" turns its word round, and of two
clauses the one after "but" decides. Validation uses adjectives that training never sees, so
only what the model learnt in pretraining can get them right. `-- --model NAME_OR_FOLDER` takes
another model.
"""

import argparse
import random

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
    logging,
)

import trialyard

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--samples", type=int, default=256, help="for training, and for validation")
args = parser.parse_args()

THINGS = ["film", "plot", "meal", "room", "service", "music", "book", "view", "staff", "ending"]
# For each part of the data: the bad words, then the good ones.
WORDS = {
    "train": (
        ["bad", "awful", "dull", "poor", "terrible", "boring", "ugly", "weak"],
        ["good", "great", "lovely", "superb", "pleasant", "brilliant", "charming", "fine"],
    ),
    "val": (
        ["dreadful", "horrible", "tedious", "lousy", "disappointing", "unpleasant"],
        ["excellent", "wonderful", "delightful", "fantastic", "enjoyable", "impressive"],
    ),
}

# Each trial's new classifier head is meant, and needs no warning.
logging.set_verbosity_error()
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(args.model)


def make_data(part: str) -> list[dict]:
    draw = random.Random(part)

    def clause(good: bool) -> str:
        negated = draw.random() < 0.4
        word = draw.choice(WORDS[part][good != negated])
        return f"the {draw.choice(THINGS)} was {'not ' * negated}{word}"

    def review(good: bool) -> str:
        return f"{clause(not good)}, but {clause(good)}" if draw.random() < 0.5 else clause(good)

    return [{**tokenizer(review(bool(i % 2))), "labels": i % 2} for i in range(args.samples)]


def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()


def objective(trial) -> float:
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    # Half of a small model's weights are its vocabulary, and unseen words must keep their meaning.
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad],
        lr=trial.suggest_float("lr", 1e-5, 1e-3, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-4, 1e-1, log=True),
    )
    pad = DataCollatorWithPadding(tokenizer)
    train = DataLoader(make_data("train"), batch_size=16, shuffle=True, collate_fn=pad)
    val = DataLoader(make_data("val"), batch_size=64, collate_fn=pad)
    steps = args.epochs * len(train)
    warmup = round(trial.suggest_float("warmup", 0.0, 0.3) * steps)
    return trialyard.fit(
        trial,
        model,
        optimizer,
        train=train,
        val=val,
        metrics={"acc": accuracy},
        monitor="val_acc",
        scheduler=get_linear_schedule_with_warmup(optimizer, warmup, steps),
        clip_grad_norm=1.0,
        epochs=args.epochs,
    )
