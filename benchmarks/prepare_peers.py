"""What a scikit-learn user would write in place of a stage: STAGE INPUT OUTPUT."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl

stage, source, target = sys.argv[1:]
features = json.loads(pl.read_parquet_metadata(source)["iotctl.recipe"])["features"]
table = pl.read_parquet(source)
training = (table["split"] == "train").to_numpy()

if stage == "impute-knn":
    from sklearn.impute import KNNImputer
    from sklearn.preprocessing import StandardScaler

    values = table.select(features).to_numpy()
    scaler = StandardScaler().fit(values[training])
    scaled = scaler.transform(values)
    guesses = scaler.inverse_transform(KNNImputer().fit(scaled[training]).transform(scaled))
    filled = pl.DataFrame(np.where(np.isnan(values), guesses, values), schema=features)
    table.with_columns(filled).write_parquet(target)
else:
    from sklearn.feature_selection import mutual_info_classif

    text = [table.schema[name] == pl.String for name in features]
    coded = table.select(features).with_columns(pl.col(pl.String).rank("dense"))
    values = np.nan_to_num(coded.cast(pl.Float64).to_numpy(), nan=-1)
    scores = mutual_info_classif(
        values[training], table["label"].filter(training), discrete_features=text, random_state=0
    )
    table.drop(features[index] for index in np.argsort(-scores)[24:]).write_parquet(target)
    Path(target).with_suffix(".json").write_text(
        json.dumps(dict(zip(features, scores, strict=True)))
    )
