import numpy as np

from ..support import ints
from .case import Between, Case, Setting


def scaled(name, attributes, scales, x=(1, 2, 3, 4), **more):
    roi = "roi" if "roi" in more else '""'
    call = f"y = Resize<{attributes}>(x, {roi}, scales)"
    return Case(f"Resize_{name}", call, x=x, scales=Setting(scales), **more)


def sized(name, attributes, sizes, x=(1, 2, 3, 4)):
    return Case(
        f"Resize_{name}", f'y = Resize<{attributes}>(x, "", "", sizes)', x=x, sizes=ints(*sizes)
    )


def off_the_pixels(*shape):
    """Offsets that keep a finite difference clear of the kinks at whole pixels."""
    rng = np.random.default_rng(shape)
    return rng.integers(-2, 2, shape) + rng.uniform(0.1, 0.9, shape)


def grid_sample(mode, padding, align, x=(2, 2, 3, 4), points=(2, 2)):
    sizes = np.array(x[:1:-1])
    pixels = off_the_pixels(x[0], *points, len(sizes)) * 0.5 + np.arange(points[-1])[:, None] * 2
    grid = 2 * pixels / (sizes - 1) - 1 if align else (2 * pixels + 1) / sizes - 1
    call = (
        f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align}>(x, grid)'
    )
    return Case(f"GridSample_{len(sizes)}d_{mode}_{padding}", call, x=x, grid=grid)


def roi_align(name, attributes):
    call = f"y = RoiAlign<output_height=2, output_width=2, {attributes}>(x, rois, images)"
    rois = np.array([[0.33, 0.41, 4.62, 2.17], [-2.13, 1.27, 1.44, 5.93], [1.21, 1.13, 1.83, 1.67]])
    return Case(f"RoiAlign_{name}", call, x=(2, 2, 3, 4), rois=rois, images=ints(1, 0, 1))


COORDINATES = "coordinate_transformation_mode"

CASES = [
    scaled("repeating", f'{COORDINATES}="asymmetric", nearest_mode="floor"', [1, 1, 2, 3]),
    scaled("nearest", 'nearest_mode="ceil"', [1, 2, 0.7, 1.6]),
    scaled("linear", 'mode="linear"', [1, 1, 2, 0.6]),
    scaled("one_size_stays", 'mode="linear"', [1, 1, 1.2, 2]),
    scaled("every_size_stays", 'mode="linear"', [1, 1, 1.2, 1.1]),
    scaled("antialias", 'mode="cubic", antialias=1, axes=[3, 2]', [0.3, 1.5], x=(1, 1, 2, 14)),
    scaled(
        "crop",
        f'mode="linear", {COORDINATES}="tf_crop_and_resize", extrapolation_value=2.0',
        [1, 1, 2, 1.5],
        roi=Setting([0, 0, 0.2, -0.3, 1, 1, 1.4, 0.8]),
    ),
    sized("corners", f'mode="linear", {COORDINATES}="align_corners"', [1, 2, 7], x=(1, 2, 4)),
    sized("cubic", 'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', [1, 2, 5, 3]),
    sized("aspect", 'mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger"', [5, 9]),
    Case(
        "Upsample",
        'y = Upsample<mode="linear">(x, s)',
        opset=9,
        x=(1, 1, 2, 3),
        s=Setting([1, 1, 2, 2]),
    ),
    grid_sample("linear", "zeros", 0),
    grid_sample("linear", "border", 1),
    grid_sample("cubic", "reflection", 0),
    grid_sample("nearest", "reflection", 1),
    grid_sample("linear", "zeros", 1, x=(1, 2, 2, 3, 2), points=(2, 1, 2)),
    Case("AffineGrid_2d", "y = AffineGrid(theta, size)", theta=(2, 2, 3), size=ints(2, 1, 3, 2)),
    Case(
        "AffineGrid_3d",
        "y = AffineGrid<align_corners=1>(theta, size)",
        theta=(1, 3, 4),
        size=ints(1, 1, 2, 3, 2),
    ),
    roi_align("adaptive", 'mode="avg"'),
    roi_align("fixed", f'sampling_ratio=2, spatial_scale=0.8, {COORDINATES}="output_half_pixel"'),
    roi_align("max", 'mode="max"'),
    Case(
        "MaxRoiPool",
        "r = CastLike(rois, x) y = MaxRoiPool<pooled_shape=[2, 2], spatial_scale=0.5>(x, r)",
        x=(2, 2, 4, 4),
        rois=Setting([[1, 0, 1, 5, 7], [0, 3, 2, 14, 4], [1, 2, 2, 2, 2]]),
    ),
    Case(
        "DeformConv_plain",
        "y = DeformConv(x, w, offset)",
        x=(1, 2, 3, 3),
        w=(2, 2, 2, 2),
        offset=off_the_pixels(1, 8, 2, 2),
    ),
    Case(
        "DeformConv_grouped",
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, w, offset, b, mask)",
        x=(2, 4, 2, 3),
        w=(2, 2, 1, 2),
        offset=off_the_pixels(2, 8, 2, 2),
        b=(2,),
        mask=Between(0, 1, (2, 4, 2, 2)),
    ),
    Case(
        "Col2Im",
        "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, image, block)",
        x=(1, 8, 4),
        image=ints(4, 3),
        block=ints(2, 2),
    ),
]
