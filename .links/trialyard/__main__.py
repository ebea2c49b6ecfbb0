"""``python -m trialyard`` is the ``trialyard`` command."""

from trialyard.hpo.cli import main

if __name__ == "__main__":
    main(prog_name="trialyard")
