// The viewer, with the film itself and the means to correct it. Sends "saved" when the labels have changed.

class Reviewer extends Viewer {
  #editor = new Editor(this);
  #opened = null; // the server's account of the film on show
  #draftIsLost = false;

  constructor() {
    super();
    this.command("save", ["s", "ctrl+s"], () => this.#save(this.#changed));
    this.command("accept-all", ["a"], () => this.#save(this.#editor.layers.filter(isWorthAccepting)));
    this.command("reject", [], () => this.#giveUp("rejection", "Rejected."));
    this.command("withdraw", [], () => this.#giveUp("withdrawal", "The model's masks are back."));
    control("adding").addEventListener("submit", (event) => this.#add(event));
    control("patient").addEventListener("input", () => this.#showButtons());
    this.#editor.addEventListener("edit", () => this.#keepDraft());
    addEventListener("beforeunload", (event) => (changesUnderWay || this.#draftIsLost) && event.preventDefault());
  }

  async load(film) {
    this.#opened = null;
    this.#editor.edit([]);
    this.stage.clear();
    this.#showStructures();
    control("editing").disabled = true;
    if (!film.outputs.overlay) return tell("This file was skipped, so there is nothing to correct.");
    tell("Loading…");
    try {
      await lastRequest;
      if (film !== this.film) return; // a held key has gone on already
      const opened = await ask("GET", `films/${film.id}`);
      if (film !== this.film) return;
      const shown = await this.stage.show(`films/${film.id}/picture`);
      if (film !== this.film || !shown) return;
      this.#begin(opened);
      if (control("message").className) return; // the last film's save has failed meanwhile
      tell(this.#changed.length ? "Your unsaved changes are back." : "");
    } catch (error) {
      if (film !== this.film) return;
      super.load(film);
      tell(error.message, "failure");
    }
  }

  get #changed() {
    return this.#editor.layers.filter(isChanged);
  }

  #begin(opened) {
    this.#opened = opened;
    this.#editor.edit(opened.structures.map((structure) => this.#layer(structure)));
    control("patient").value = opened.patient ?? "";
    control("editing").disabled = false;
    this.#showStructures();
  }

  #layer({ name, colour, how, saved, draft }) {
    const mask = new Mask(this.#opened.width, this.#opened.height, draft ?? saved ?? []);
    const runs = mask.runs;
    return { name, colour, how, mask, runs, saved: saved ?? [mask.pixels.length] };
  }

  #showStructures() {
    control("structures").replaceChildren(...this.#editor.layers.map((layer) => this.#structureRow(layer)));
    control("whose").hidden = !this.#opened || this.#opened.patient === null;
    if (this.#opened) this.#showButtons();
  }

  #structureRow(layer) {
    const checked = layer === this.#editor.active;
    const onchange = () => this.#editor.select(layer);
    const choice = element("input", { type: "radio", name: "structure", value: layer.name, checked, onchange });
    const label = element("label", {}, choice, ` ${layer.name}`);
    label.style.color = `rgb(${layer.colour})`;
    const state = isChanged(layer) ? "unsaved" : layer.how;
    const accept = element("button", { onclick: () => this.#save([layer]), disabled: isEmpty(layer) }, "Accept");
    const row = element("div", { className: "structure" }, label);
    row.append(state ? element("span", { className: "person" }, state) : accept);
    row.dataset.name = layer.name;
    return row;
  }

  #showButtons() {
    const { patient, rejected } = this.#opened;
    const labelled = this.#editor.layers.some((layer) => layer.how);
    const renamed = labelled && patient !== null && patient !== control("patient").value.trim();
    control("save").disabled = !this.#changed.length && !renamed;
    control("reject").disabled = rejected;
    control("withdraw").disabled = !(labelled || rejected || this.#changed.length);
  }

  async #add(event) {
    event.preventDefault();
    const opened = this.#opened;
    try {
      const structure = await ask("GET", `structure?${new URLSearchParams({ name: control("new-name").value })}`);
      if (opened !== this.#opened) return;
      const layers = this.#editor.layers;
      if (!layers.some((layer) => layer.name === structure.name)) layers.push(this.#layer(structure));
      this.#editor.select(layers.find((layer) => layer.name === structure.name));
      this.#editor.use("outline");
      this.#showStructures();
      control("new-name").value = "";
      control("outline").focus();
      tell(`Draw round the ${structure.name}.`);
    } catch (error) {
      tell(error.message, "failure");
    }
  }

  async #keepDraft() {
    const film = this.film;
    film.unsaved = this.#changed.length > 0;
    this.#showStructures();
    tell("");
    try {
      await ask("PUT", `films/${film.id}/draft`, { masks: runsOf(this.#changed) });
      this.#draftIsLost = false;
    } catch (error) {
      this.#draftIsLost = true;
      tell(`The last change to ${film.file} was not kept. ${error.message}`, "failure");
    }
  }

  async #save(layers) {
    const opened = await this.#decide("labels", { masks: runsOf(layers), patient: control("patient").value.trim() });
    if (!opened) return;
    this.#opened = opened;
    for (const layer of this.#editor.layers) {
      const { how, saved } = opened.structures.find((structure) => structure.name === layer.name) ?? layer;
      Object.assign(layer, { how, saved: saved ?? layer.saved });
    }
    this.#showStructures();
    tell("Saved.");
  }

  async #giveUp(decision, outcome) {
    const hasWork = this.#editor.layers.some((layer) => isChanged(layer) || ["corrected", "drawn"].includes(layer.how));
    if (hasWork && !confirm("This discards what you drew on this film.")) return;
    const opened = await this.#decide(decision, {});
    if (!opened) return;
    this.#begin(opened);
    tell(outcome);
  }

  // Resolves to the server's new account of the film, unless it failed or another film is on show by then.
  async #decide(decision, content) {
    const film = this.film;
    const before = this.#opened;
    control("editing").disabled = true;
    tell("Saving…");
    try {
      const opened = await ask("POST", `films/${film.id}/${decision}`, content);
      Object.assign(film, opened.film, { edition: Date.now() });
      this.#draftIsLost = false;
      this.dispatchEvent(new Event("saved"));
      if (film === this.film) this.describe();
      return film === this.film && before === this.#opened ? opened : null;
    } catch (error) {
      tell(`Saving ${film.file} failed. ${error.message}`, "failure");
      return null;
    } finally {
      if (before === this.#opened) control("editing").disabled = false;
    }
  }
}

const isChanged = (layer) => !sameRuns(layer.runs, layer.saved);
const isEmpty = (layer) => layer.runs.length < 2;
const isWorthAccepting = (layer) => isChanged(layer) || !isEmpty(layer);
const runsOf = (layers) => Object.fromEntries(layers.map((layer) => [layer.name, layer.runs]));

function tell(textContent, className = "") {
  Object.assign(control("message"), { textContent, className });
}
