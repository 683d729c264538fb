"""What the tests share: builders of inputs, oracles, tools and the corpus."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
