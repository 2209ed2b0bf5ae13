// Masks are drawn on the screen's own pixels, so an outline is as thin at any zoom, and a large film is no slower.

const EDGE = 2; // screen pixels
const TINT = 40; // of 255, inside the structure that is being edited

function sized(canvas, stage) {
  canvas.width = Math.max(1, stage.frame.clientWidth);
  canvas.height = Math.max(1, stage.frame.clientHeight);
  return canvas.getContext("2d");
}

function drawOutlines(stage, layers, tinted) {
  const context = sized(control("outlines"), stage);
  const image = context.createImageData(context.canvas.width, context.canvas.height);
  const screen = new Uint32Array(image.data.buffer);
  const packed = (colour, alpha) => new Uint32Array(Uint8Array.of(...colour, alpha).buffer)[0];
  const stride = image.width + 2 * EDGE;
  for (const layer of layers) {
    const inside = onScreen(layer.mask, stage, stride, image.height + 2 * EDGE);
    const edge = packed(layer.colour, 255);
    const tint = layer === tinted ? packed(layer.colour, TINT) : 0;
    for (let y = 0; y < image.height; y++) {
      for (let x = 0; x < image.width; x++) {
        const at = (y + EDGE) * stride + x + EDGE;
        if (!inside[at]) continue;
        const deep = inside[at - EDGE] & inside[at + EDGE] & inside[at - EDGE * stride] & inside[at + EDGE * stride];
        if (deep) screen[y * image.width + x] ||= tint;
        else screen[y * image.width + x] = edge;
      }
    }
  }
  context.putImageData(image, 0, 0);
}

// The mask under each pixel of the frame, and of a margin round it.
function onScreen(mask, stage, width, height) {
  const inside = new Uint8Array(width * height);
  const under = (pixel, offset) => Math.floor((pixel - EDGE + 0.5 - offset) / stage.scale);
  const columns = Int32Array.from({ length: width }, (_, x) => under(x, stage.left));
  for (let y = 0; y < height; y++) {
    const row = under(y, stage.top);
    if (row < 0 || row >= mask.height) continue;
    for (let x = 0; x < width; x++) {
      if (columns[x] >= 0 && columns[x] < mask.width) inside[y * width + x] = mask.pixels[row * mask.width + columns[x]];
    }
  }
  return inside;
}

// The brush's rim round `centre`, or else the `path` of an outline that is being drawn. Both are on the picture.
function drawCursor(stage, { centre, radius, path }) {
  const context = sized(control("cursor"), stage);
  context.setTransform(stage.scale, 0, 0, stage.scale, stage.left, stage.top);
  if (centre) context.arc(centre.x, centre.y, radius, 0, 2 * Math.PI);
  for (const point of path ?? []) context.lineTo(point.x, point.y);
  context.closePath();
  for (const [colour, width] of [["#000", 3], ["#fff", 1]]) {
    context.strokeStyle = colour;
    context.lineWidth = width / stage.scale;
    context.stroke();
  }
}
