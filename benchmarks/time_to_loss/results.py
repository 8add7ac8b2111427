"""The file of results. Each entry is saved as it comes, so that any one can be measured again."""

import json
from pathlib import Path

DEFAULT_PATH = Path(__file__).parents[1] / "speedup-results.json"


class WrongResult(Exception):
    pass


class Results:
    """Tables of entries: each row by seed, each sweep by its settings, and "link"."""

    def __init__(self, path):
        self._path = Path(path)
        self._tables = json.loads(self._path.read_text()) if self._path.exists() else {}

    def __getitem__(self, table):
        return self._tables.get(table, {})

    def save(self, table, key, entry):
        self._tables.setdefault(table, {})[str(key)] = entry
        tables = []
        for name, entries in self._tables.items():
            lines = [f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
            tables.append(f"{json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n}")
        self._path.write_text("{\n" + ",\n".join(tables) + "\n}\n")
