import numpy as np

from ..support import ints
from .case import Between, Case

KINDS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
FORMS = {
    "all": ("<keepdims=0>(x)", {}),
    "kept": ("(x, axes)", {"axes": ints(0, -1)}),
    "dropped": ("<keepdims=0>(x, axes)", {"axes": ints(-1, 1)}),
    "empty": ("<keepdims=0>(x, axes)", {"axes": ints()}),
    "noop": ("<keepdims=0, noop_with_empty_axes=1>(x, axes)", {"axes": ints()}),
}
X = Between(0.5, 1.5, (2, 3, 2))

CASES = [
    *(
        Case(f"Reduce{kind}_{form}", f"y = Reduce{kind}{call}", x=X, **settings)
        for kind in KINDS
        for form, (call, settings) in FORMS.items()
    ),
    *(
        Case(f"Reduce{kind}_attribute", f"y = Reduce{kind}<axes=[1], keepdims=0>(x)", opset=11, x=X)
        for kind in KINDS
    ),
    Case(
        "ReduceProd_zeros", "y = ReduceProd(x, a)", x=[[2, 0, 3.0], [0, 0, 2], [0, 0, 0]], a=ints(1)
    ),
    *(
        Case(
            f"{name}_{exclusive}{reverse}",
            f"y = {name}<exclusive={exclusive}, reverse={reverse}>(x, axis)",
            opset=opset,
            x=[[0.5, 0, 2], [1.5, -1, 0.7]],
            axis=np.array(-1 if reverse else exclusive),
        )
        for name, opset in (("CumSum", 21), ("CumProd", 26))
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
    Case("TopK", "y, i = TopK<axis=0, largest=0>(x, k)", "y i", x=(4, 2), k=ints(2)),
    Case("TopK_attribute", "y, i = TopK<k=2>(x)", opset=9, x=(2, 4)),
]
