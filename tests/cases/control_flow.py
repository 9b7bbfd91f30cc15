import numpy as np

from ..support import ints
from .case import Case

IF = """y = If(c) <
    then_branch = yes () => (t) { p = Mul(x, w) t = Tanh(p) },
    else_branch = no () => (e) { e = Exp(x) }>"""

NESTED_IF = """y = If(c) <
    then_branch = yes () => (t) {
        h = Sin(x)
        t = If(d) <
            then_branch = both () => (u) { u = Identity(w) },
            else_branch = one () => (v) { v = Mul(h, w) }>
    },
    else_branch = no () => (e) { e = Identity(x) }>"""

RECURRENCE = """y, all = Loop(n, "", h) <body = step (int64 i, bool go, float[] s) => (on, next, out) {
    on = Identity(go)
    row = Gather(x, i) mixed = MatMul(s, w) sum = Add(mixed, row) next = Tanh(sum)
    out = Mul(next, s)
}>"""

UNTIL = """six = Constant<value_int=6>() limit = CastLike(six, x)
y = Loop("", c, x) <body = step (int64 i, bool go, float[] s) => (on, next) {
    next = Mul(s, w) size = ReduceL1<keepdims=0>(next) on = Less(size, limit)
}>"""

GROWING = """y = Loop(n, "", x) <body = step (int64 i, bool go, float[] s) => (on, next) {
    on = Identity(go) t = Sin(s) u = Mul(t, w) next = Concat<axis=0>(s, u)
}>"""

NESTED_LOOP = """y = Loop(n, "", x) <body = outer (int64 i, bool go, float[] s) => (on, next) {
    on = Identity(go)
    inner = Loop(i, "", s) <body = step (int64 j, bool go2, float[] r) => (on2, next2) {
        on2 = Identity(go2) p = Mul(r, w) next2 = Sin(p)
    }>
    one = Constant<value=int64 {1}>() odd = Equal(i, one)
    next = If(odd) <
        then_branch = yes () => (t) { t = Mul(inner, s) },
        else_branch = no () => (e) { e = Add(inner, w) }>
}>"""

SWAPPING = """y, z, k = Loop(n, "", a, b, n) <
body = step (int64 i, bool go, float[] p, float[] q, int64 count) => (on, p2, q2, count2) {
    on = Identity(go) p2 = Identity(q) q2 = Mul(p, q) count2 = Add(count, i)
}>"""

INDEXED = """y = Loop(n, "") <body = step (int64 i, bool go) => (on, out) {
    on = Identity(go) k = Gather(order, i) column = Gather<axis=1>(x, k) out = Mul(column, column)
}>"""

APPENDING = """first = SequenceConstruct(x)
list = Loop(n, "", first) <body = step (int64 i, bool go, seq(float[]) s) => (on, next) {
    on = Identity(go) previous = SequenceAt(s, i) p = Mul(previous, w) item = Sin(p)
    next = SequenceInsert(s, item)
}>
y = ConcatFromSequence<axis=0, new_axis=1>(list)"""

SCAN = """y, all = Scan(h, x) <num_scan_inputs=1, {} body = step (float[] s, float[] row) => (next, out) {{
    p = Mul(s, row) q = Add(p, w) next = Tanh(q) out = Mul(next, row)
}}>"""
REVERSED = "scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],"

ENCODED = """e = Sin(x)
y = Loop(n, "", h) <body = step (int64 i, bool go, float[] s) => (on, next) {
    on = Identity(go) a = MatMul(e, w) b = MatMul(w, w) c = MatMul(s, b) d = Add(a, c) next = Tanh(d)
}>"""

YES, NO = np.array(True), np.array(False)
STATE = {"h": (2, 2), "x": (3, 2, 2), "w": (2, 2)}

CASES = [
    Case("If_then", IF, c=YES, x=(2, 3), w=(3,)),
    Case("If_else", IF, c=NO, x=(2, 3), w=(3,)),
    Case("If_nested", NESTED_IF, c=YES, d=NO, x=(3,), w=(3,)),
    Case("If_passing_through", NESTED_IF, c=YES, d=YES, x=(3,), w=(3,)),
    Case("Loop", RECURRENCE, "y all", n=np.array(3), **STATE),
    Case("Loop_short", RECURRENCE, "all", n=np.array(2), **STATE),
    Case("Loop_no_trips", RECURRENCE, "y", n=np.array(0), **STATE),
    Case("Loop_product_of_captures", ENCODED, n=np.array(2), x=(2, 2), w=(2, 2), h=(2, 2)),
    Case(
        "unbind_as_pytorch_writes_it",
        "n = Constant<value_int=1>() s = SplitToSequence<axis=1, keepdims=0>(x, n)"
        " e = SequenceAt(s, i) y = Mul(e, x)",
        x=(2, 2, 3),
        i=np.array(1),
    ),
    Case("Loop_until", UNTIL, c=YES, x=[0.5, -0.7], w=[1.7, 1.4]),
    Case("Loop_never_entered", UNTIL, c=NO, x=(2,), w=(2,)),
    Case("Loop_growing", GROWING, n=np.array(3), x=(1, 2), w=(2,)),
    Case("Loop_nested", NESTED_LOOP, n=np.array(3), x=(2,), w=(2,)),
    Case("Loop_swapping", SWAPPING, "y", n=np.array(3), a=(2,), b=(2,)),
    Case("Loop_indexed", INDEXED, n=np.array(3), order=ints(2, -1, 0), x=(2, 3)),
    Case("Loop_appending", APPENDING, n=np.array(3), x=(2,), w=(2,)),
    Case("Scan", SCAN.format(""), "y all", h=(2,), x=(3, 2), w=(2,)),
    Case("Scan_reversed", SCAN.format(REVERSED), "y all", h=(2,), x=(2, 3), w=(2,)),
    Case(
        "Scan_batched",
        SCAN.format("directions=[1],")
        .replace("(h, x)", "(n, h, x)")
        .replace("float[]", "float[2]"),
        "y all",
        opset=8,
        n=ints(3, 2),
        h=(2, 2),
        x=(2, 3, 2),
        w=(2,),
    ),
    Case(
        "unbind",
        "s = SplitToSequence<axis=1, keepdims=0>(x) a = SequenceAt(s, i) b = SequenceAt(s, j) y = Mul(a, b)",
        x=(2, 3),
        i=np.array(0),
        j=np.array(-1),
    ),
    Case(
        "split_in_chunks",
        "s = SplitToSequence(x, n) a = SequenceAt(s, i) b = Sin(a) t = SequenceInsert(s, b, i)"
        " y = ConcatFromSequence<axis=0>(t)",
        x=(5, 2),
        n=np.array(2),
        i=np.array(-1),
    ),
    Case(
        "stack",
        "s = SequenceConstruct(a, b, a) t = SequenceErase(s, i) u = SequenceInsert(t, b)"
        " y = ConcatFromSequence<axis=-1, new_axis=1>(u)",
        a=(2,),
        b=(2,),
        i=np.array(-2),
    ),
    Case(
        "SequenceMap",
        """s = SplitToSequence(x)
        t = SequenceMap(s, w) <body = each (float[] e, float[] v) => (float[] o) { o = Mul(e, v) }>
        y = ConcatFromSequence<axis=0>(t)""",
        x=(3, 2),
        w=(2,),
    ),
    Case("Optional", "o = Optional(x) e = OptionalGetElement(o) y = Mul(e, x)", x=(3,)),
]
