// One structure's pixels, on the upright film. Nothing is smoothed: a pixel is inside if its centre is.

class Mask {
  constructor(width, height, runs) {
    this.width = width;
    this.height = height;
    this.pixels = new Uint8Array(width * height);
    this.runs = runs;
  }

  // The lengths of the stretches outside and inside, in turn and row after row. The first is outside.
  get runs() {
    const runs = [];
    for (let start = 0; start < this.pixels.length; start += runs.at(-1)) {
      const end = this.pixels.indexOf(1 - (runs.length % 2), start);
      runs.push((end < 0 ? this.pixels.length : end) - start);
    }
    return runs;
  }

  set runs(runs) {
    this.pixels.fill(0);
    let start = 0;
    runs.forEach((length, index) => {
      if (index % 2) this.pixels.fill(1, start, start + length);
      start += length;
    });
  }

  line(from, to, radius, value) {
    const length = Math.hypot(to.x - from.x, to.y - from.y);
    this.#disc(to, radius, value);
    if (!length) return;
    const x = ((to.y - from.y) / length) * radius;
    const y = ((from.x - to.x) / length) * radius;
    const beside = (point, side) => ({ x: point.x + side * x, y: point.y + side * y });
    this.polygon([beside(from, 1), beside(to, 1), beside(to, -1), beside(from, -1)], value);
  }

  polygon(corners, value) {
    const crossings = new Map(); // by row
    corners.forEach((to, index) => {
      const from = corners.at(index - 1);
      const end = Math.min(this.height, Math.round(Math.max(from.y, to.y)));
      for (let row = Math.max(0, Math.round(Math.min(from.y, to.y))); row < end; row++) {
        if (!crossings.has(row)) crossings.set(row, []);
        crossings.get(row).push(from.x + ((row + 0.5 - from.y) / (to.y - from.y)) * (to.x - from.x));
      }
    });
    for (const [row, columns] of crossings) {
      columns.sort((a, b) => a - b);
      for (let index = 0; index < columns.length; index += 2) this.#span(row, columns[index], columns[index + 1], value);
    }
  }

  #disc(centre, radius, value) {
    const end = Math.min(this.height, Math.round(centre.y + radius));
    for (let row = Math.max(0, Math.round(centre.y - radius)); row < end; row++) {
      const reach = Math.sqrt(Math.max(0, radius ** 2 - (row + 0.5 - centre.y) ** 2));
      this.#span(row, centre.x - reach, centre.x + reach, value);
    }
  }

  #span(row, left, right, value) {
    const index = (column) => row * this.width + Math.min(this.width, Math.max(0, Math.round(column)));
    this.pixels.fill(value, index(left), index(right));
  }
}
