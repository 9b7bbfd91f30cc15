"""Equivalent forms of a convolution's gradients, chosen by shape and device for speed."""

from onnxgrad.rulekit import Builder, Tensor

from .windows import Window, pad_spatial, spatial_sizes, spread


def bias_gradient(op: Builder, g: Tensor) -> Tensor:
    return op.sum(op.sum(g, range(2, g.rank)), [0])  # two contiguous sums beat a strided one


def input_gradient(
    op: Builder, g: Tensor, w: Tensor, x: Tensor, window: Window, group: int, device: str
) -> Tensor:
    return spread(op, g, w, window, spatial_sizes(op, x, window.rank), group)


def weight_gradient(
    op: Builder, g: Tensor, x: Tensor, w: Tensor, window: Window, group: int, device: str
) -> Tensor:
    if window.pads is None:
        x, window = pad_spatial(op, x, window.before, window.after), window.unpadded()
    return _by_convolving_over_the_batch(op, g, x, w, window, group)


def _by_convolving_over_the_batch(
    op: Builder, g: Tensor, x: Tensor, w: Tensor, window: Window, group: int
) -> Tensor:
    """The general form: the batch becomes the channels, and `g` the kernel."""
    batch, sizes, width = op.dim(x, 0), spatial_sizes(op, x, window.rank), op.dim(w, 1)
    if group == 1:
        images = op.move_axis(x, 0, 1)
    else:
        grouped = op.reshape(x, [batch, group, width, op.product(sizes)])
        images = op.reshape(
            op.Transpose(grouped, perm=[2, 1, 0, 3]), [width, group * batch, *sizes]
        )
    style = {"strides": window.dilations, "dilations": window.strides, "pads": window.pads}
    dw = op.Conv(images, op.move_axis(g, 0, 1), group=group, **style)
    for axis, size in enumerate(window.kernel, 2):  # a stride can leave input unused
        dw = op.slice(dw, axis, 0, size)
    return op.move_axis(dw, 0, 1)
