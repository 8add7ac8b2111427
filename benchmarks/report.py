"""Measures averaging rounds and writes docs/rounds.md with its plot. Needs root and an idle machine.

python benchmarks/report.py                  every section
python benchmarks/report.py gigabit sizes    these again; the others keep their saved results
python benchmarks/report.py --render         only the page, from the saved results
"""

import argparse
import time

from averaging import page
from averaging.bench import Bench, run_command
from averaging.matrix import SECTIONS, rounds_for, shrunk
from averaging.results import Results, Run
from averaging.systems import ROOT
from averaging.units import show_ms


def measure(section, quick):
    """A case that a section lists several times gets the median of all its rounds."""
    results, started = {}, time.monotonic()
    with Bench() as bench:
        for case in dict.fromkeys(SECTIONS[section]) if quick else SECTIONS[section]:
            result = bench.measure(shrunk(case), 1, 1) if quick else bench.measure(case, *rounds_for(case))
            if results.setdefault(case, result) is not result:
                results[case].times += result.times
            name = page.label(case).replace("`", "") + ", encrypted" * case.key
            print(
                f"{section} {time.monotonic() - started:4.0f} s  {name:<26}"
                f"{page.describe_setting(case):<32}{show_ms(result.seconds):>8} ms",
                flush=True,
            )
    return [Run.of(section, case, result) for case, result in results.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--render", action="store_true", help="measure nothing")
    parser.add_argument(
        "--quick", action="store_true", help="try the machinery on shrunken cases; the figures mean nothing"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"No section is called {min(unknown)!r}. Choose from {', '.join(SECTIONS)}.")
    root = ROOT / "build/quick-report" if options.quick else ROOT
    results = Results(root / "benchmarks/round-results.json")
    for section in [] if options.render else options.sections or SECTIONS:
        results.replace_section(section, measure(section, options.quick))
    if missing := results.missing_sections():
        print(f"The page is not written until these are measured too: {' '.join(missing)}")
        return
    page.write(results, root / "docs")
    print(f"Wrote {root / 'docs/rounds.md'}")


if __name__ == "__main__":
    run_command(main)
