"""Writes transformers_logits.npz.

Run it from tests/, with torch and transformers: python -m language.record_logits
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from support.language import FAMILIES, write_language_model

tokens, found = np.random.RandomState(1).randint(96, size=(1, 40)).astype(np.int32), {}
with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    for family in FAMILIES:
        folder = write_language_model(Path(scratch, family), family)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        found[family] = model(torch.from_numpy(tokens).long()).logits[0].numpy()
np.savez(
    Path(__file__).with_name("transformers_logits.npz"),
    tokens=tokens,
    version=transformers.__version__,
    **found,
)
