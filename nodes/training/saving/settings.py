"""A setting that the script has changed since its last start wins over the saved one.

Otherwise a resumed run would go on with the very learning rate that it was stopped for.
"""

from typing import Any

from .trees import outline


def with_changes(saved: Any, then: Any, now: Any, path: str, changed: list[str]) -> Any:
    """`now` is the state at this `join`, and `then` its outline at the last. It adds names to `changed`."""
    if ascii(outline(now)) == ascii(then):  # unlike ==, this takes NaN for itself
        return saved
    if all(isinstance(each, dict) for each in (saved, then, now)) and not _is_data(now):
        merged = {key: value for key, value in saved.items() if key in now or key not in then}
        for key, value in now.items():
            is_known = key in saved and key in then
            merged[key] = with_changes(saved[key], then[key], value, key, changed) if is_known else value
        return _with_the_rate_scaled(merged, saved, then, now)
    if all(isinstance(each, list) for each in (saved, then, now)) and len(saved) == len(then) == len(now):
        return [with_changes(*items, path, changed) for items in zip(saved, then, now, strict=True)]
    if not path.startswith("_"):
        changed.append(path)
    return now


def _is_data(items: dict[Any, Any]) -> bool:
    """Such as a scheduler's milestones, which are one setting."""
    return not all(isinstance(key, str) for key in items)


def _with_the_rate_scaled(merged: dict[str, Any], saved: Any, then: Any, now: Any) -> dict[str, Any]:
    """In a group that a scheduler drives, the rate stays where the schedule is, under the new peak."""
    if "initial_lr" not in saved or not all("lr" in each for each in (saved, then, now)):
        return merged
    old = then.get("initial_lr", then["lr"])
    new = outline(now.get("initial_lr", now["lr"]))
    if old and new is not None and new != old:
        merged["lr"] = saved["lr"] * (new / old)
        merged["initial_lr"] = now.get("initial_lr", saved["initial_lr"] * (new / old))
    return merged
