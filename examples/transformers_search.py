"""The Trainer's own ``hyperparameter_search``, which knows nothing of trialyard.

trialyard run examples/transformers_search.py --workers 2
"""

from transformers import Trainer, TrainingArguments
from transformers_digits import accuracy, datasets, make_model

if __name__ == "__main__":
    train, val = datasets()
    arguments = TrainingArguments(
        max_steps=60,
        eval_strategy="steps",
        eval_steps=20,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=512,
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model_init=lambda: make_model(dropout=0.1),
        args=arguments,
        train_dataset=train,
        eval_dataset=val,
        compute_metrics=accuracy,
    )
    best = trainer.hyperparameter_search(
        backend="optuna",
        direction="maximize",
        n_trials=4,
        hp_space=lambda trial: {
            "learning_rate": trial.suggest_float("learning_rate", 3e-4, 3e-2, log=True)
        },
        compute_objective=lambda metrics: metrics["eval_accuracy"],
    )
    print(best)
