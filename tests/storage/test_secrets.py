import time

import pytest

from trialyard.storage import secrets
from trialyard.storage.secrets import mask, mask_command, remember_arguments, without_arguments
from trialyard.storage.sql.url import parse_url, remember_secrets


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("no postgresql://me:a@b/c?d@db/x today", "no postgresql://me:***@db/x today"),
        ("'https://s3.invalid/d?v=2&sig=abc'", "'https://s3.invalid/d?v=2&sig=***'"),
        ("bad token hf_FAKE0123456789.", "bad token ***."),
        ("https://ghp_FAKE0123456789@git.invalid/x", "https://***@git.invalid/x"),
        ("Authorization: Bearer FAKE_C", "Authorization: Bearer ***"),
    ],
)
def test_a_secret_is_known_by_its_form(text, masked):
    assert mask(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        '["http://minio:9000/a@2x.png","http://minio:9000","me@example.invalid"]',
        "http://[::1]:8000/a@b?tokenizer=bert&max_tokens=5",
        "hf_hub_download failed in /data/hf_Cache0123456789/sk-learn-model-of-a-long-name",
        "commit cfa1311cfa1311cfa1311cfa1311cfa1311cfa13, KeyError: 'token'",
    ],
)
def test_other_text_stays(text):
    assert mask(text) == text


def test_the_values_of_options_with_secret_names_are_masked_wherever_they_are_repeated(tmp_path):
    others = f"--tokenizer bert --pad-token 50256 --credentials {tmp_path} --sort-key val_loss"
    remember_arguments(["--db-pass", "sword fish", "--apiKey=a1b2c3", *others.split()])
    remember_arguments(["wandb.secret=tiger", "--use-auth", "--verbose", "--cls-token=True"])
    assert mask("no: sword fish, sword%20fish, ['a1b2c3'], tiger") == "no: ***, ***, ['***'], ***"
    kept = f"bert 50256 {tmp_path} val_loss tigers --verbose True"
    assert mask(kept) == kept


def test_a_command_is_shown_without_its_secrets():
    words = ["sh", "-c", "env HF_TOKEN=lion train --password tiger --lr 1", "--token", "it's"]
    assert mask_command(words) == "sh -c 'env HF_TOKEN=*** train --password *** --lr 1' --token ***"


def test_a_password_that_is_a_word_is_masked_only_where_it_is_labelled():
    for password in ("optuna", "Sup3r%20S3cret"):
        remember_secrets(parse_url(f"postgresql://me:{password}@127.0.0.1/x"))
    kept = "Study 'optuna-mnist', in site-packages/optuna/study.py: import optuna"
    assert mask(kept) == kept
    assert "optuna" not in mask("PGPASSWORD=optuna {'password': 'optuna'} me:optuna@127.0.0.1")
    assert mask("it is Sup3r S3cret") == "it is ***"


def test_a_file_is_masked_and_keeps_its_other_bytes(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\xff 10%\r hf_FAKE0123456789\r\nend")
    secrets.mask_file(log)
    assert log.read_bytes() == b"\xff 10%\r ***\r\nend"


@pytest.mark.parametrize(
    "piece", ['"http://minio:9000/1.jpg",', "a://b:c", "?a", "&key", "sk-", "eyJaaaaaaaa.", ":x"]
)
def test_masking_takes_linear_time(piece):
    """At this length, quadratic time would be minutes."""
    remember_arguments(["--token", "xxxxy"])
    began = time.process_time()
    mask("://" + piece * (200_000 // len(piece)))
    assert time.process_time() - began < 2


def test_masking_a_command_does_not_make_it_the_users_arguments():
    remember_arguments(["--name", "private"])
    mask_command(["train", "1"])
    assert without_arguments(["train", "1", "--name", "private"]) == ["train", "1", "ARGS"]
