"""How many rows of the public sources the import audit flags. Run `latpred data fetch` first.

    python benchmarks/import_audit.py

The sources have no DRAM counters, and only NeuSight has grids. Its shapes are right, so each grid
that the rule refuses there would be a false alarm.
"""

from collections import Counter

import pandas as pd

from latpred.core.progress import silent
from latpred.measurements.audit import imported_rows
from latpred.measurements.profiler import kernel_names
from latpred.measurements.sources import corpus, downloads, neusight


def flagged(rows):
    return Counter(map(imported_rows.rule_of, rows.loc[rows["status"] != "ok", "reason"]))


def physics():
    read, found = Counter(), Counter()
    tables, notes = corpus.public_tables(silent, download=False)
    for rows, _ in tables:
        if len(rows):
            origin = rows["origin"].iloc[0]
            read[origin] += len(rows)
            found[origin, "in a table with a known fault"] += int((rows["status"] != "ok").sum())
            # Those tables are audited too, to show what the general rules find without help.
            fresh = rows.assign(status=pd.Categorical(["ok"] * len(rows)))
            found.update({(origin, k): n for k, n in flagged(imported_rows.audit(fresh)).items()})
    for origin, count in read.items():
        print(f"{origin}: {count:,} rows")
        for (source, rule), hits in (+found).items():
            if source == origin:
                print(f"  {hits:>9,}  {rule}")
    print(*notes, sep="\n")


def grids():
    judged, found = 0, Counter()
    for file in downloads.fetch(silent, download=False).files:
        if file.source != neusight.ORIGIN or not file.path.endswith(".csv"):
            continue
        table = pd.read_csv(file.local)
        if "M" not in table or "Grid x" not in table:
            continue
        table = table[table["Kernel Name"].astype(str).map(kernel_names.tile).notna()]
        rows = neusight.read(table).frame
        blocks = table[["Grid x", "Grid y", "Grid z"]].prod(axis=1).to_numpy()
        rows = rows.assign(kernel=table["Kernel Name"].to_numpy(), blocks=blocks)
        judged += len(rows)
        found += flagged(imported_rows.audit(rows))
    print(
        f"NeuSight's GEMMs with a tile in their kernel's name: {judged:,}; flagged: {dict(found)}"
    )


if __name__ == "__main__":
    physics()
    grids()
