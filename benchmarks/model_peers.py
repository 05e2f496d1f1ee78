"""What a researcher would write without iotctl, on a table that `iotctl split` wrote.

    python -m benchmarks.model_peers lightgbm TABLE OUTPUT
    python -m benchmarks.model_peers NETWORK TABLE

A network has the paper's layers, scaling, batch size and epochs. It prints its validation macro-F1.
"""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq


def read_frame(path: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the table at `path` with text as category codes, and its feature names."""
    features = json.loads(pq.read_metadata(path).metadata[b"iotctl.recipe"])["features"]
    frame = pd.read_parquet(path, columns=[*features, "label", "split"])
    for name in frame[features].select_dtypes(exclude="number"):
        frame[name] = frame[name].astype("category").cat.codes
    return frame, features


def run_lightgbm(path: str, output: str) -> None:
    """Fit LightGBM on the table at `path`, and write its test predictions to `output`."""
    from lightgbm import LGBMClassifier, early_stopping

    frame, features = read_frame(path)
    x, y = frame[features].to_numpy(), frame["label"].to_numpy()
    train, valid = (frame["split"] == name for name in ("train", "valid"))
    # Without some regularisation, LightGBM diverges on classes of a few rows.
    model = LGBMClassifier(n_estimators=400, reg_lambda=1, verbose=-1)
    model.fit(
        x[train],
        y[train],
        eval_set=(x[valid], y[valid]),
        callbacks=[early_stopping(15, verbose=False)],
    )
    test = frame["split"] == "test"
    frame[test].assign(prediction=model.predict(x[test]))[["label", "prediction"]].to_parquet(
        output, index=False
    )


def train_with_plain_loop(network: Any, inputs: Any, y: Any, epochs: int, batch_size: int) -> None:
    """Fit `network` to `y` with Adam. `inputs` maps a batch of row indices to its input."""
    import torch

    optimizer = torch.optim.Adam(p for p in network.parameters() if p.requires_grad)
    loader = torch.utils.data.DataLoader(range(len(y)), batch_size, shuffle=True)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs(batch)), y[batch]).backward()
            optimizer.step()


def build_paper_network(model: str, feature_count: int, class_count: int) -> Any:
    """Return the paper's layers of `model`, from `feature_count` inputs to `class_count` logits."""
    from iotctl.models.neural.tabular import build_layers
    from iotctl.models.registry import Hyperparameters

    return build_layers(Hyperparameters(model, variant="paper"), feature_count, class_count)


def build_image_network(model: str, feature_count: int, class_count: int) -> Any:
    """Return the paper's image network `model`, whose backbone runs on every image each epoch."""
    import torch
    from torch import nn

    from iotctl.models.neural.backbones import FrozenBackbone
    from iotctl.models.neural.images import build_head
    from iotctl.models.registry import Hyperparameters

    hyperparameters = Hyperparameters(model, variant="paper")
    backbone = FrozenBackbone(hyperparameters.spec.load_definition(), None, 224)
    shape = backbone(torch.zeros(1, 3, 1, 1)).shape[1:]
    return nn.Sequential(backbone, build_head(hyperparameters, shape, class_count))


def run_network(model: str, path: str) -> None:
    """Train `model` with its paper's settings on `path`, and print the validation macro-F1."""
    import torch
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MinMaxScaler, QuantileTransformer, StandardScaler

    from iotctl.models.registry import MODELS

    torch.manual_seed(0)
    paper = MODELS[model].published
    frame, features = read_frame(path)
    train, valid = (frame["split"].to_numpy() == name for name in ("train", "valid"))
    scaler = {"minmax": MinMaxScaler, "standard": StandardScaler, None: QuantileTransformer}
    values = frame[features].replace([np.inf, -np.inf], np.nan).fillna(0).to_numpy(float)
    x = torch.tensor(scaler[paper.get("scale")]().fit(values[train]).transform(values)).float()
    y = torch.tensor(pd.factorize(frame["label"])[0])
    build = build_paper_network
    if MODELS[model].uses_images:
        side = int(np.ceil(np.sqrt(len(features))))
        grey = torch.nn.functional.pad(255 * x, (0, side**2 - len(features)))
        x, build = grey.view(-1, 1, side, side).expand(-1, 3, -1, -1), build_image_network
    module = build(model, len(features), int(y.max()) + 1)
    train_with_plain_loop(
        module, x[train].__getitem__, y[train], paper["epochs"], paper["batch_size"]
    )
    with torch.no_grad():
        predicted = torch.cat([module.eval()(rows).argmax(1) for rows in x[valid].split(64)])
    print(f1_score(y[valid], predicted, labels=y[valid].unique(), average="macro"))


if __name__ == "__main__":
    if sys.argv[1] == "lightgbm":
        run_lightgbm(*sys.argv[2:])
    else:
        run_network(*sys.argv[1:])
