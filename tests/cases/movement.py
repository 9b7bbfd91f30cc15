import numpy as np

from ..support import ints
from .case import Case

END = 2**62

CASES = [
    Case("Reshape", "y = Reshape(x, s)", x=(2, 3, 2), s=ints(0, -1)),
    Case("Flatten", "y = Flatten<axis=2>(x)", x=(2, 3, 2)),
    Case("Squeeze", "y = Squeeze(x, a)", x=(2, 1, 3), a=ints(-2)),
    Case("Unsqueeze_attribute", "y = Unsqueeze<axes=[0, 3]>(x)", opset=11, x=(2, 3)),
    Case("Expand", "y = Expand(x, s)", x=(3, 1), s=ints(2, 1, 2)),
    Case("Transpose", "y = Transpose<perm=[1, 2, 0]>(x)", x=(2, 3, 4)),
    Case("Transpose_default", "y = Transpose(x)", x=(2, 3, 4)),
    Case("Concat", "y = Concat<axis=-1>(a, b, a)", a=(2, 1), b=(2, 3)),
    Case("Split_uneven", "y, u, z = Split<axis=1, num_outputs=3>(x)", "y z", x=(2, 5)),
    Case("Split_sizes", "y, z = Split(x, s)", "y z", x=(4, 2), s=ints(1, 3)),
    Case("Split_equal_old", "y, z = Split<axis=1>(x)", "z", opset=11, x=(2, 4)),
    Case("Tile", "y = Tile(x, r)", x=(2, 3), r=ints(3, 2)),
    Case("Slice", "y = Slice(x, s, e)", x=(4, 5), s=ints(1, -3), e=ints(3, END)),
    Case("Slice_clamped", "y = Slice(x, s, e, a)", x=(4, 3), s=ints(-9), e=ints(2), a=ints(-1)),
    Case("Slice_empty", "y = Slice(x, s, e)", x=(4,), s=ints(9), e=ints(2)),
    Case(
        "Slice_strided",
        "y = Slice(x, s, e, a, t)",
        x=(5, 2, 6),
        s=ints(-1, 1),
        e=ints(-END, 5),
        a=ints(2, 0),
        t=ints(-2, 3),
    ),
    Case("Slice_flip", "y = Slice(x, s, e, a, s)", x=(2, 3), s=ints(-1), e=ints(-END), a=ints(1)),
    Case("Slice_attributes", "y = Slice<starts=[1], ends=[3], axes=[1]>(x)", opset=9, x=(2, 4)),
    Case("Pad_value", "y = Pad(x, p, v)", x=(2, 3), p=ints(1, -1, 0, 2), v=np.array(0.5)),
    Case("Pad_axes", 'y = Pad(x, p, "", a)', x=(2, 3, 2), p=ints(1, 0, 2, 1), a=ints(-1, 0)),
    Case("Pad_attributes", "y = Pad<pads=[0, 1, 2, 0], value=1.0>(x)", opset=10, x=(2, 3)),
    *(
        case
        for mode in ("reflect", "edge", "wrap")
        for case in (
            Case(f"Pad_{mode}", f'y = Pad<mode="{mode}">(x, p)', x=(3, 4), p=ints(1, 2, 2, 0)),
            Case(
                f"Pad_{mode}_axes",
                f'y = Pad<mode="{mode}">(x, p, "", a)',
                x=(2, 5),
                p=ints(2, -1),
                a=ints(-1),
            ),
        )
    ),
    Case("CenterCropPad", "y = CenterCropPad(x, s)", x=(5, 2), s=ints(2, 5)),
    Case("Trilu", "y = Trilu<upper=0>(x, k)", x=(2, 3, 3), k=np.array(-1)),
    Case("ReverseSequence", "y = ReverseSequence(x, n)", x=(3, 2, 2), n=ints(2, 3)),
    Case("DepthToSpace", "y = DepthToSpace<blocksize=2>(x)", x=(1, 8, 2, 1)),
    Case("DepthToSpace_crd", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', x=(1, 8, 1, 2)),
    Case("SpaceToDepth", "y = SpaceToDepth<blocksize=2>(x)", x=(1, 2, 2, 4)),
    Case("Gather_repeated", "y = Gather(x, i)", x=(3, 2), i=np.array([[0, -1], [2, 0]])),
    Case(
        "Gather_inner", "y = Gather<axis=-2>(x, i)", x=(2, 3, 2), i=np.array([1, 1, -3], np.int32)
    ),
    Case("Gather_short", "y = Gather(x, i)", x=(3, 2, 2), i=np.array([[0, -1], [2, 0]], np.int32)),
    Case("Gather_scalar", "y = Gather<axis=1>(x, i)", x=(2, 3, 2), i=np.array(-1)),
    Case(
        "GatherElements",
        "y = GatherElements<axis=1>(x, i)",
        x=(3, 3),
        i=np.array([[0, 0], [-1, 1]]),
    ),
    Case("GatherND", "y = GatherND(x, i)", x=(2, 3, 2), i=np.array([[0, -1], [1, 1], [0, 2]])),
    Case(
        "GatherND_batched",
        "y = GatherND<batch_dims=1>(x, i)",
        x=(2, 3, 2),
        i=np.array([[[1], [1]], [[-1], [0]]]),
    ),
    *(
        Case(
            f"{name}_{reduction}",
            f'y = {name}<reduction="{reduction}">(x, i, u)',
            x=[[0.5, -1], [0.1, 2], [1.2, 0.0]],
            i=np.array(indices),
            u=[[0.9, 0.3], [0.0, 1.4], [0.7, -0.6]],
        )
        for name, indices in (
            ("ScatterElements", [[0, -1], [0, 1], [1, 2]]),
            ("ScatterND", [[0], [-2], [0]]),
        )
        for reduction in ("none", "add", "mul", "max", "min")
    ),
    Case(
        "Scatter",
        "y = Scatter<axis=1>(x, i, u)",
        opset=10,
        x=(1, 4),
        i=np.array([[3, 1]]),
        u=(1, 2),
    ),
    Case("Compress", "y = Compress<axis=1>(x, c)", x=(2, 3), c=np.array([True, False, True])),
    Case("Compress_flat", "y = Compress(x, c)", x=(2, 3), c=np.array([False, True, True])),
    Case("Unique", "y = Unique(x)", x=(2, 3)),
    Case("OneHot", "y = OneHot(i, n, v)", i=ints(0, -1, 1), n=np.array(3), v=(2,)),
]
