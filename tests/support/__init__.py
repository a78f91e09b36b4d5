"""What several test files share. No test file imports another."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SAMPLES = ROOT / "samples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = (SAMPLES / "sentences.en").read_text().splitlines()
