"""The README's pipe with NFStream, pandas, scikit-learn, imbalanced-learn and PyTorch.

Takes a capture, rules and a directory for the model; prints the test macro-F1.
"""

import sys

import nfstream
import numpy as np
import pandas as pd
import torch
from imblearn.over_sampling import SMOTE
from imblearn.under_sampling import RandomUnderSampler
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_selection import SelectKBest, mutual_info_classif
from sklearn.impute import KNNImputer
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.model_peers import build_paper_network, train_with_plain_loop


def main(capture: str, rules: str, output_directory: str) -> None:
    flows = nfstream.NFStreamer(capture, statistical_analysis=True, n_dissections=0).to_pandas()
    flows = flows[flows["protocol"] == 6].sort_values("bidirectional_first_seen_ms")
    attackers = pd.read_csv(rules).query("protocol == 'tcp'").set_index("src_ip")["label"]
    labels = flows["src_ip"].map(attackers).fillna(flows["dst_ip"].map(attackers)).fillna("benign")
    y = pd.factorize(labels)[0]
    x = flows.filter(regex="^(bidirectional|src2dst|dst2src)_(?!first|last)").to_numpy(float)
    by_class = labels.groupby(labels)
    position = (by_class.cumcount() / by_class.transform("size")).to_numpy()
    train, test = position < 0.8, position >= 0.9

    prepare = make_pipeline(KNNImputer(), SelectKBest(mutual_info_classif, k=24), StandardScaler())
    x_train, y_train = prepare.fit_transform(x[train], y[train]), y[train]
    sizes = np.bincount(y_train)
    capped = dict(enumerate(np.minimum(sizes, int(sizes.mean()))))
    x_train, y_train = RandomUnderSampler(sampling_strategy=capped).fit_resample(x_train, y_train)
    x_train, y_train = SMOTE().fit_resample(x_train, y_train)

    trees = HistGradientBoostingClassifier().fit(x_train, y_train)
    network = build_paper_network("cnn-lstm", 24, len(sizes))
    inputs = torch.tensor(x_train).float()
    train_with_plain_loop(
        network, inputs.__getitem__, torch.tensor(y_train), epochs=20, batch_size=128
    )

    x_test = prepare.transform(x[test])
    with torch.no_grad():
        from_network = network.eval()(torch.tensor(x_test).float()).softmax(1).numpy()
    predicted = (from_network + trees.predict_proba(x_test)).argmax(1)
    small = torch.ao.quantization.quantize_dynamic(network)
    torch.jit.trace(small, inputs[:2]).save(f"{output_directory}/peer.pt")
    print(f1_score(y[test], predicted, average="macro"))


if __name__ == "__main__":
    main(*sys.argv[1:])
