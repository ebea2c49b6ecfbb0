"""A linear model on scikit-learn's digits, with Hydra. It knows nothing of the tuner."""

import logging
import pickle
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    images, y = load_digits(return_X_y=True)
    x = images / 16
    checkpoint = Path(HydraConfig.get().runtime.output_dir) / "last.pkl"
    if checkpoint.exists():
        done, model = pickle.loads(checkpoint.read_bytes())
    else:
        settings = {"eta0": cfg.optim.lr, "penalty": cfg.model.penalty, "random_state": cfg.seed}
        done, model = 0, SGDClassifier("log_loss", learning_rate="constant", **settings)

    for epoch in range(done, cfg.epochs):
        model.partial_fit(x[:1400], y[:1400], classes=range(10))
        log.info("epoch %d, val_acc: %.4f", epoch, model.score(x[1400:], y[1400:]))
        checkpoint.with_suffix(".tmp").write_bytes(pickle.dumps((epoch + 1, model)))
        checkpoint.with_suffix(".tmp").replace(checkpoint)


if __name__ == "__main__":
    main()
