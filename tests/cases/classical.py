import numpy as np

from ..support import ints
from .case import Case


def ml(name, nodes, outputs="y", **inputs):
    nodes = nodes.replace("ml.", "ai.onnx.ml.")
    return Case(f"ml_{name}", nodes, outputs, domains={"ai.onnx.ml": 1}, single=True, **inputs)


CASES = [
    ml("Scaler", "y = ml.Scaler<offset=[1.0, 0.0, -2.0], scale=[0.5, 2.0, -1.0]>(x)", x=(2, 3)),
    ml("Scaler_uniform", "y = ml.Scaler<offset=[1.0], scale=[0.5]>(x)", x=(2, 2, 3)),
    *(
        ml(f"Normalizer_{norm}_{len(x)}d", f'y = ml.Normalizer<norm="{norm}">(x)', x=x)
        for norm in ("L1", "L2")
        for x in ((4,), (2, 4))
    ),
    ml(
        "Normalizer_MAX",
        'y = ml.Normalizer<norm="MAX">(x)',
        x=np.array([[0.5, -2.0, 1.0], [-1.0, -3.0, -2.0]]),
    ),
    ml(
        "Imputer",
        "gap = Sub(x, x) kept = Where(known, x, gap)"
        " y = ml.Imputer<imputed_value_floats=[1.0, 2.0], replaced_value_float=0.0>(kept)",
        x=(2, 2),
        known=np.array([[True, False], [False, True]]),
    ),
    ml(
        "FeatureVectorizer",
        "y = ml.FeatureVectorizer<inputdimensions=[2, 3, 4]>(a, b, c)",
        a=(2, 3),
        b=(2, 2),
        c=(2, 2, 2),
    ),
    ml("FeatureVectorizer_1d", "y = ml.FeatureVectorizer<inputdimensions=[3]>(a)", a=(3,)),
    *(
        ml(
            f"ArrayFeatureExtractor_{len(x)}d",
            "y = ml.ArrayFeatureExtractor(x, at)",
            x=x,
            at=ints([2, 0], [2, 1]),
        )
        for x in ((3,), (2, 3), (2, 2, 3))
    ),
]
