"""Tune a small vision transformer on scikit-learn's 1,797 handwritten digits.

trialyard run examples/transformers_digits.py --direction maximize --trials 20 --workers 2

The model starts from random weights, so nothing is downloaded.
"""

from functools import cache

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import (
    EvalPrediction,
    Trainer,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
)

import trialyard


@cache
def datasets() -> list[list[dict]]:
    images, labels = load_digits(return_X_y=True)
    pixels = torch.tensor(images / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
    samples = [{"pixel_values": x, "labels": int(y)} for x, y in zip(pixels, labels, strict=True)]
    return train_test_split(samples, test_size=0.25, stratify=labels, random_state=0)


def make_model(dropout: float) -> ViTForImageClassification:
    config = ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=dropout,
        initializer_range=0.2,
        num_labels=10,
    )
    return ViTForImageClassification(config)


def accuracy(results: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (results.predictions.argmax(axis=1) == results.label_ids).mean()}


def objective(trial) -> float:
    arguments = TrainingArguments(
        learning_rate=trial.suggest_float("lr", 3e-4, 3e-2, log=True),
        max_steps=120,
        eval_strategy="steps",
        eval_steps=15,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=512,
        dataloader_pin_memory=False,
        save_strategy="no",  # trialyard keeps the checkpoints.
    )
    train, val = datasets()
    trainer = Trainer(
        model=make_model(trial.suggest_float("dropout", 0.0, 0.3)),
        args=arguments,
        train_dataset=train,
        eval_dataset=val,
        compute_metrics=accuracy,
    )
    return trialyard.fit_transformers(trial, trainer, monitor="eval_accuracy", patience=4)
