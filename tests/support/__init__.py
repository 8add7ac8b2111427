"""What the tests share: brokers, processes, test machines and made-up data."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
