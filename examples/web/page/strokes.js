// A drawing is a list of strokes. A stroke is a list of points [x, y], each from 0 to 1.

export const SIDE = 8;
const BLOCK = 4;

export function paint(canvas, strokes, color, thickness = 0.05) {
  const pen = canvas.getContext("2d");
  pen.setTransform(canvas.width, 0, 0, canvas.height, 0, 0);
  pen.clearRect(0, 0, 1, 1);
  Object.assign(pen, {
    strokeStyle: color,
    lineWidth: thickness,
    lineCap: "round",
    lineJoin: "round",
  });
  pen.beginPath();
  for (const stroke of strokes) {
    pen.moveTo(stroke[0][0] - 1e-3, stroke[0][1]); // a tap alone would leave no mark
    for (const point of stroke) pen.lineTo(...point);
  }
  pen.stroke();
}

/** Centred and enlarged, so that where and how large one draws does not matter. */
export function fitted(strokes) {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const places = strokes.flat().map((point) => point[axis]);
    return [Math.min(...places), Math.max(...places)];
  });
  const scale = 0.84 / Math.max(right - left, bottom - top, 0.1);
  const fit = ([x, y]) => [
    0.5 + (x - (left + right) / 2) * scale,
    0.5 + (y - (top + bottom) / 2) * scale,
  ];
  return strokes.map((stroke) => stroke.map(fit));
}

/** The model's input: the ink in each 4×4 block of a 32×32 picture, from 0 to 16. */
export function pixelsOf(strokes) {
  const size = SIDE * BLOCK;
  const canvas = Object.assign(document.createElement("canvas"), { width: size, height: size });
  paint(canvas, fitted(strokes), "black", 0.15);
  const { data } = canvas.getContext("2d").getImageData(0, 0, size, size);
  const pixels = Array(SIDE * SIDE).fill(0);
  for (let i = 0; i < size * size; i++) {
    const [row, column] = [i / size, i % size].map((place) => Math.floor(place / BLOCK));
    pixels[row * SIDE + column] += data[4 * i + 3] / 255;
  }
  return pixels;
}
