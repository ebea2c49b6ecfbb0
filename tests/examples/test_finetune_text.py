import csv
import re
from importlib.util import find_spec

from yard import ROOT, require

EXAMPLE = ROOT / "examples" / "finetune_text.py"


def write_tiny_model(folder):
    """With random weights, so that nothing is downloaded."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = sorted(set(re.findall(r"[a-z]+|,", EXAMPLE.read_text())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    BertModel(config).save_pretrained(folder)


def test_a_model_from_a_folder_is_tuned_on_dict_batches(yard):
    require(find_spec("transformers"), "transformers")
    import torch
    from transformers import AutoModelForSequenceClassification

    write_tiny_model(yard.dir / "tiny")
    options = ("--direction=maximize", "--trials=2", "--seed=0", "--pruner=none")
    own = ("--model=tiny", "--epochs=3", "--samples=32")
    yard("run", EXAMPLE, *options, "--", *own, env={"HF_HUB_OFFLINE": "1"})

    trials = yard.trials()
    assert [list(trial.intermediate_values) for trial in trials] == [[1, 2, 3]] * 2
    with (yard.folder(trials[0]) / "epochs.csv").open() as file:
        rates = [float(row["lr/group_0"]) for row in csv.DictReader(file)]
    assert rates[2] < rates[1] <= trials[0].params["lr"]

    model = AutoModelForSequenceClassification.from_pretrained(yard.dir / "tiny", num_labels=2)
    before = model.bert.pooler.dense.weight.clone()
    model.load_state_dict(torch.load(yard.json("best")["checkpoint"])["model"])
    assert not torch.equal(model.bert.pooler.dense.weight, before)
