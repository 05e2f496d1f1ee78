"""Print a table's attack classes, given `iotctl inspect --json` on stdin.

The classes in the arguments come first, and then the others from the largest to the smallest.
"""

import json
import sys

table = json.load(sys.stdin)
benign = {name.casefold() for name in table["recipe"]["benign"] or ("benign", "normal")}
row_counts = {name: sum(rows.values()) for name, rows in table["classes"].items()}
attacks = [name for name in row_counts if name.casefold() not in benign]
ranked = list(dict.fromkeys([*sys.argv[1:], *sorted(attacks, key=row_counts.get, reverse=True)]))
if len(ranked) < 3:
    sys.exit(f"the meta-learner needs three attack classes, and the table has {len(ranked)}")
print(*ranked, sep="\n")
