// The drawing tools, and undo. Sends "edit" when a mask has changed.

const TOOLS = {
  move: { key: "m" },
  brush: { key: "b", value: 1, round: true },
  eraser: { key: "e", value: 0, round: true },
  outline: { key: "o", value: 1 },
  cut: { key: "x", value: 0 },
};
const PEN_ERASER = 5; // the button that a pen's other end reports
const MAX_UNDO = 200;

class Editor extends EventTarget {
  layers = []; // each has a name, a colour, a mask, and that mask's runs as of the last whole stroke
  active = null;
  #stage;
  #tool;
  #stroke = null;
  #done = [];
  #undone = [];
  #hidden = false;
  #drawingSoon = false;

  constructor(viewer) {
    super();
    this.#stage = viewer.stage;
    for (const [name, { key }] of Object.entries(TOOLS)) viewer.command(name, [key], () => this.use(name));
    viewer.command("undo", ["ctrl+z"], () => this.#travel(this.#done, this.#undone));
    viewer.command("redo", ["ctrl+shift+z", "ctrl+y"], () => this.#travel(this.#undone, this.#done));
    viewer.command("clear", [], () => this.#clear());
    viewer.command("hide", ["h"], () => this.#hide(!this.#hidden));
    viewer.command("smaller", ["["], () => control("size").stepDown(4));
    viewer.command("larger", ["]"], () => control("size").stepUp(4));

    const frame = this.#stage.frame;
    frame.addEventListener("pointerdown", (event) => this.#begin(event), { capture: true });
    frame.addEventListener("pointermove", (event) => this.#move(event));
    frame.addEventListener("lostpointercapture", (event) => event.pointerId === this.#stroke?.pointer && this.#finish());
    frame.addEventListener("pointerleave", () => drawCursor(this.#stage, {}));
    this.#stage.addEventListener("view", () => this.redraw());
    this.use("move");
  }

  edit(layers) {
    this.layers = layers;
    this.#stroke = null;
    this.#done = [];
    this.#undone = [];
    this.select(layers.find((layer) => layer.name === this.active?.name) ?? layers[0] ?? this.active);
    this.#showHistory();
  }

  select(layer) {
    this.active = layer;
    this.redraw();
  }

  use(name) {
    this.#tool = TOOLS[name];
    for (const other of Object.keys(TOOLS)) control(other).ariaPressed = String(other === name);
    this.#stage.frame.classList.toggle("drawing", this.#tool !== TOOLS.move);
    this.redraw();
  }

  redraw() {
    if (this.#drawingSoon) return;
    this.#drawingSoon = true;
    requestAnimationFrame(() => {
      this.#drawingSoon = false;
      drawOutlines(this.#stage, this.#hidden ? [] : this.layers, this.#tool === TOOLS.move ? null : this.active);
    });
  }

  // The brush keeps its size on the screen, so zooming in makes it finer.
  get #radius() {
    return Math.max(0.75, control("size").valueAsNumber / 2 / this.#stage.scale);
  }

  #begin(event) {
    if (this.#stroke) return event.stopImmediatePropagation(); // a resting palm must not move the film
    const tool = event.button === PEN_ERASER ? TOOLS.eraser : this.#tool;
    const draws = tool !== TOOLS.move && event.pointerType !== "touch" && [LEFT, PEN_ERASER].includes(event.button);
    if (!draws || control("editing").disabled || !this.layers.includes(this.active)) return;
    event.stopImmediatePropagation();
    this.#stage.frame.setPointerCapture(event.pointerId);
    this.#stroke = { tool, layer: this.active, pointer: event.pointerId, path: [] };
    this.#hide(false);
    this.#extend(event);
  }

  #move(event) {
    if (event.pointerId === this.#stroke?.pointer) {
      const finer = event.getCoalescedEvents?.() ?? [];
      for (const one of finer.length ? finer : [event]) this.#extend(one);
    }
    const round = (this.#stroke?.tool ?? this.#tool).round;
    const rim = { centre: this.#stage.inPicture(event), radius: this.#radius };
    drawCursor(this.#stage, round ? rim : { path: this.#stroke?.path });
  }

  #extend(event) {
    const { tool, layer, path } = this.#stroke;
    const point = this.#stage.inPicture(event);
    if (tool.round) {
      layer.mask.line(path.at(-1) ?? point, point, this.#radius, tool.value);
      this.redraw();
    }
    path.push(point);
  }

  #finish() {
    const { tool, layer, path } = this.#stroke;
    this.#stroke = null;
    if (!tool.round) layer.mask.polygon(path, tool.value);
    drawCursor(this.#stage, {});
    this.#record(layer);
  }

  #clear() {
    this.active.mask.runs = [];
    this.#record(this.active);
  }

  #record(layer) {
    const runs = layer.mask.runs;
    if (sameRuns(runs, layer.runs)) return;
    this.#done = [...this.#done, { layer, runs: layer.runs }].slice(-MAX_UNDO);
    this.#undone = [];
    layer.runs = runs;
    this.#changed();
  }

  #travel(from, to) {
    if (this.#stroke) return;
    const { layer, runs } = from.pop();
    to.push({ layer, runs: layer.runs });
    layer.mask.runs = layer.runs = runs;
    this.#changed();
  }

  #changed() {
    this.#showHistory();
    this.redraw();
    this.dispatchEvent(new Event("edit"));
  }

  #showHistory() {
    control("undo").disabled = !this.#done.length;
    control("redo").disabled = !this.#undone.length;
  }

  #hide(hidden) {
    this.#hidden = hidden;
    control("hide").ariaPressed = String(hidden);
    this.redraw();
  }
}

function sameRuns(first, second) {
  return first.length === second.length && first.every((length, index) => length === second[index]);
}
