"""Hides datasets, which cannot be imported beside the huggingface_hub that transformers 4 needs."""

import sys

sys.modules["datasets"] = None
