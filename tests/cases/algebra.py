import numpy as np

from .case import Case


def einsum(name, equation, *shapes):
    operands = dict(zip("abc", shapes, strict=False))
    return Case(
        f"Einsum_{name}", f'y = Einsum<equation="{equation}">({", ".join(operands)})', **operands
    )


def dft(name, attributes, x, length=None, axis=1):
    settings = {"axis": np.array(axis)} | ({"n": np.array(length)} if length else {})
    n = "n" if length else '""'
    return Case(f"DFT_{name}", f"y = DFT<{attributes}>(x, {n}, axis)", single=True, x=x, **settings)


def of_rank(rank, size):
    rng = np.random.default_rng(rank)
    return (rng.integers(-2, 3, (size, rank)) @ rng.integers(-2, 3, (rank, size))) / 4


CASES = [
    einsum("product", "bij, bjk -> bik", (2, 2, 3), (2, 3, 2)),
    einsum("implicit", "kj,jb", (2, 3), (3, 4)),
    einsum("ellipsis", "...ij,...j->...i", (2, 1, 2, 3), (1, 3, 3)),
    einsum("broadcast_letter", "ij,ij->i", (2, 1), (2, 3)),
    einsum("broadcast_output", "...ij,...ij->...ij", (1, 2, 1), (2, 2, 3)),
    einsum("summed_alone", "ijk->j", (2, 3, 2)),
    einsum("diagonals", "iji,jj->i", (2, 3, 2), (3, 3)),
    einsum("trace", "ii", (3, 3)),
    einsum("three", "i,ij,j->", (2,), (2, 3), (3,)),
    einsum("scalar", ",i->i", (), (3,)),
    Case("Einsum_square", 'y = Einsum<equation="ij,jk">(a, a)', a=(2, 2)),
    Case("Det_batch", "y = Det(x)", x=(2, 3, 3)),
    Case("Det_of_one", "y = Det(x)", x=(1, 1)),
    Case("Det_singular", "y = Det(x)", x=np.stack([of_rank(rank, 4) for rank in (3, 2, 0)])),
    dft("complex", "inverse=0", (1, 3, 2, 2)),
    dft("real_padded", "onesided=1", (2, 3, 1), length=5),
    dft("real_cut", "onesided=0", (1, 2, 6, 1), length=4, axis=-2),
    dft("inverse", "inverse=1", (2, 3, 2), length=4),
    dft("inverse_real_even", "inverse=1, onesided=1", (2, 3, 2)),
    dft("inverse_real_odd", "inverse=1, onesided=1", (2, 3, 2), length=5),
    Case("DFT_17", "y = DFT<onesided=1>(x)", opset=17, single=True, x=(1, 4, 2, 1)),
    Case("STFT_window", "y = STFT(x, step, w)", single=True, x=(2, 9, 1), step=np.array(2), w=(4,)),
    Case(
        "STFT_two_sided",
        'y = STFT<onesided=0>(x, step, "", n)',
        single=True,
        x=(1, 8, 1),
        step=np.array(2),
        n=np.array(3),
    ),
    Case(
        "STFT_complex",
        "y = STFT<onesided=0>(x, step, w)",
        single=True,
        x=(2, 7, 2),
        step=np.array(2),
        w=(4,),
    ),
]
