import numpy as np

from .case import Between, Case

POSITIVE = Between(0.5, 2, (2, 3))
SMOOTH = (
    "Identity Neg Abs Exp Erf Sin Cos Atan Sinh Cosh Tanh Asinh Relu Sigmoid Softplus Softsign"
    " Mish Gelu HardSwish Elu Selu Floor Ceil Round Sign Hardmax Softmax LogSoftmax"
)
WITH_ATTRIBUTES = [
    "Elu<alpha=0.4>",
    "Elu<alpha=0.0>",
    "Elu<alpha=-0.7>",
    "Selu<alpha=1.5, gamma=2.0>",
    "Celu<alpha=0.6>",
    "LeakyRelu<alpha=0.2>",
    "ThresholdedRelu<alpha=0.5>",
    "HardSigmoid<alpha=0.5, beta=0.5>",
    'Gelu<approximate="tanh">',
    "Softmax<axis=0>",
    "LogSoftmax<axis=0>",
]

CASES = [
    *(Case(name, f"y = {name}(x)", x=(2, 3)) for name in SMOOTH.split() + WITH_ATTRIBUTES),
    *(Case(name, f"y = {name}(x)", x=POSITIVE) for name in ("Log", "Sqrt", "Reciprocal")),
    *(
        Case(name, f"y = {name}(x)", x=Between(-0.8, 0.8, (2, 3)))
        for name in ("Asin", "Acos", "Atanh", "Tan")
    ),
    Case("Shrink", "y = Shrink<lambd=0.5, bias=0.2>(x)", single=True, x=(2, 3)),
    Case("Acosh", "y = Acosh(x)", x=Between(1.3, 3, (4,))),
    Case("HardSwish_wide", "y = HardSwish(x)", x=Between(-6, 6, (8,))),
    Case("Swish", "y = Swish<alpha=1.5>(x)", opset=24, x=(2, 3)),
    Case("Softmax_flattening", "y = Softmax<axis=1>(x)", opset=11, x=(2, 3, 2)),
    Case("LogSoftmax_flattening", "y = LogSoftmax(x)", opset=9, x=(2, 3, 2)),
    *(
        Case(f"{name}_{label}", f"y = {name}(a, b)", a=Between(0.5, 2, a), b=Between(0.6, 1.7, b))
        for name in ("Add", "Sub", "Mul", "Div", "Pow")
        for label, a, b in [
            ("same", (2, 3), (2, 3)),
            ("both_ways", (2, 1, 3), (4, 1)),
            ("scalar", (), (3,)),
            ("by_one", (3,), (1,)),
        ]
    ),
    *(
        Case(name, f"y = {name}(a, b, c)", a=[[-1.0, 0.3, 2.0]], b=[[0.1], [0.9]], c=[0.5, -2, 0.7])
        for name in ("Max", "Min", "Sum", "Mean")
    ),
    Case("Mod", "y = Mod<fmod=1>(a, b)", a=[3.4, -2.3, 0.4], b=[[1.0], [-0.9]]),
    Case("Mod_floored", "y = Mod(a, b)", opset=28, a=[3.4, -2.3, 0.4], b=[[1.0], [-0.9]]),
    Case("Pow_integer_exponent", "y = Pow(x, n)", x=(2, 3), n=np.array([0, 1, 3])),
    Case("Pow_cube", "k = Constant<value_int=3>() n = CastLike(k, x) y = Pow(x, n)", x=(2, 3)),
    Case("PRelu", "y = PRelu(x, slope)", x=(2, 3, 2), slope=(3, 1)),
    Case("Where", "y = Where(c, a, b)", c=np.array([[True], [False]]), a=(3,), b=(2, 3)),
    Case("Clip", "y = Clip(x, low, high)", x=(2, 3), low=np.array(-0.5), high=np.array(1.0)),
    Case(
        "Clip_crossed", "y = Clip(x, low, high)", x=(2, 3), low=np.array(1.0), high=np.array(-0.5)
    ),
    Case("Clip_above", 'y = Clip(x, "", high)', x=(2, 3), high=np.array(0.5)),
    Case("Clip_attributes", "y = Clip<min=-0.5, max=0.5>(x)", opset=9, x=(2, 3)),
    Case("Cast_and_back", "wide = Cast<to=11>(x) y = CastLike(wide, x)", x=(3,)),
    Case("Cast_to_integer", "n = Cast<to=7>(x) f = CastLike(n, x) y = Mul(f, x)", x=(6,)),
    Case("Range", "y = Range(a, b, d)", a=np.array(0.5), b=np.array(3.0), d=np.array(0.75)),
    Case("Dropout_inference", "y = Dropout<ratio=0.3>(x)", opset=10, x=(2, 3)),
    Case("value_used_thrice", "a = Mul(x, x) b = Div(x, a) y = Add(a, b)", x=POSITIVE),
]
