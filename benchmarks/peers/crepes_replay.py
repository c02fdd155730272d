import sys

import numpy as np
import pandas as pd
from crepes import ConformalClassifier


def main(path: str) -> None:
    table = pd.read_csv(path)
    scores, labels = table["score"].to_numpy(), table["label"].to_numpy()
    p = ConformalClassifier().predict_p_online(
        np.column_stack([scores, -scores]), [0, 1], labels, bins=labels, all_classes=False
    )
    table.assign(p=p).to_json(sys.stdout, orient="records", lines=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
