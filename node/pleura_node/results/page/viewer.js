// One film, filling the window. Sends "step" and "leave", for the list decides which film comes next.

const ZOOM_STEP = 1.4;
const UNITS = { cm2: "cm²", mm: "mm", px: "px" };
const OUTPUT_NAMES = { seg: "SEG", sr: "SR" };

class Viewer extends EventTarget {
  dialog = control("viewer");
  stage = new Stage();
  film = null;
  #keys = new Map();

  constructor() {
    super();
    const step = (by) => this.dispatchEvent(new CustomEvent("step", { detail: by }));
    const leave = () => this.dispatchEvent(new Event("leave"));
    this.command("previous-film", ["arrowleft", "p"], () => step(-1));
    this.command("next-film", ["arrowright", "n"], () => step(1));
    this.command("close", ["escape"], leave);
    this.command("zoom-in", ["+", "="], () => this.stage.zoom(ZOOM_STEP));
    this.command("zoom-out", ["-"], () => this.stage.zoom(1 / ZOOM_STEP));
    this.command("actual", ["1"], () => this.stage.zoom(1 / this.stage.scale));
    this.command("fit", ["0"], () => this.stage.reset());
    this.dialog.addEventListener("close", () => this.film && !this.dialog.open && leave());
    document.addEventListener("keydown", (event) => this.#press(event));
  }

  // A button, and the keys that press it.
  command(id, keys, action) {
    control(id).addEventListener("click", action);
    for (const key of keys) this.#keys.set(key, control(id));
  }

  open(film, index, count) {
    if (!this.dialog.open) this.dialog.showModal();
    control("film-place").textContent = `${index + 1} of ${count}`;
    control("previous-film").disabled = index === 0;
    control("next-film").disabled = index === count - 1;
    if (film === this.film) return;
    this.film = film;
    this.describe();
    this.load(film);
  }

  close() {
    this.film = null;
    this.dialog.close();
  }

  load(film) {
    if (film.outputs.overlay) this.stage.show(overlayAddress(film));
    else this.stage.clear();
  }

  describe() {
    const { file, score, measurements, outputs } = this.film;
    const figures = Object.entries(measurements).map(([column, value]) => figure(column, value));
    if (score !== null) figures.unshift(figure("expected_score", Math.round(score)));
    control("name").textContent = control("name").title = file;
    control("facts").replaceChildren(...summary(this.film), element("dl", {}, ...figures.flat()));
    control("links").replaceChildren(...Object.entries(outputs).map(([column, path]) => outputLink(column, path)));
  }

  #press(event) {
    if (!this.film || event.altKey || event.target.matches("input[type=text]")) return;
    if (event.target.matches("input[type=range]:focus-visible") && event.key.startsWith("Arrow")) return;
    const held = event.ctrlKey || event.metaKey ? `ctrl+${event.shiftKey ? "shift+" : ""}` : "";
    const button = this.#keys.get(held + event.key.toLowerCase());
    if (!button) return;
    event.preventDefault();
    button.click();
  }
}

function figure(column, value) {
  const words = column.split("_");
  const unit = Object.hasOwn(UNITS, words.at(-1)) ? UNITS[words.pop()] : "";
  return [element("dt", {}, words.join(" ")), element("dd", {}, `${value} ${unit}`)];
}

function outputLink(column, path) {
  const name = OUTPUT_NAMES[column] ?? column.replaceAll("_", " ");
  return element("a", { href: address(path), target: "_blank" }, name);
}
