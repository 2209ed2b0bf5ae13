// The films, filtered, sorted and paged. The address holds every choice, so Back and a reload restore them all.

const STATUSES = ["review", "ok", "skipped"];
const FIELDS = ["find", "over", "under", "only", "sort"];
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const ORDERS = new Map([
  ["ctr", (a, b) => (b.ctr ?? -1) - (a.ctr ?? -1)],
  ["score", (a, b) => (a.score ?? 101) - (b.score ?? 101)],
  ["file", (a, b) => byName(a.file, b.file)],
]);
const SUBSETS = new Map([
  ["reviewed", (film) => film.reviewed],
  ["unreviewed", (film) => !film.reviewed],
]);

// Reasons that differ only in their figures are counted as one.
const kindOf = (reason) => reason.replace(/\b\d+(\.\d+)?\b/g, "…");

class FilmList {
  #films;
  #viewer;
  #choices;
  #chosen = [];

  constructor(films, viewer) {
    this.#films = films;
    this.#viewer = viewer;
    for (const id of [...STATUSES, ...FIELDS]) {
      const event = control(id).matches("select") ? "change" : "input";
      control(id).addEventListener(event, () => this.choose({ [id]: this.#valueOf(id) }));
    }
    control("choices").addEventListener("submit", (event) => event.preventDefault());
    control("back").addEventListener("click", () => this.#turnTo(this.#page - 1));
    control("next").addEventListener("click", () => this.#turnTo(this.#page + 1));
    viewer.addEventListener("step", (event) => this.#step(event.detail));
    viewer.addEventListener("leave", () => this.#leave());
    addEventListener("hashchange", () => this.#restore());
    this.#restore();
  }

  choose(changes) {
    this.#remember({ ...changes, page: "" });
    this.refresh();
    this.#scrollToFirst();
  }

  // While a film is open the order stands still, even if a correction has changed that film's place in it.
  refresh() {
    if (this.#viewer.film) return;
    this.#chosen = this.#films.filter(this.#filter());
    this.#chosen.sort(ORDERS.get(this.#choice("sort")) ?? byStatus);
    this.#showControls();
    this.#showReasons();
    this.#showCards();
  }

  addressOf(film) {
    const choices = new URLSearchParams(this.#choices);
    choices.set("film", film.id);
    return `#${choices}`;
  }

  get #page() {
    const last = Math.ceil(this.#chosen.length / PAGE_SIZE);
    return Math.max(1, Math.min(last, parseInt(this.#choice("page")) || 1));
  }

  #choice(name) {
    return this.#choices.get(name) ?? "";
  }

  #valueOf(id) {
    if (STATUSES.includes(id)) return control(id).checked ? "" : "no";
    return control(id).value;
  }

  #remember(changes) {
    for (const [name, value] of Object.entries(changes)) {
      if (value) this.#choices.set(name, value);
      else this.#choices.delete(name);
    }
    history.replaceState(null, "", `#${this.#choices}`);
  }

  #restore() {
    this.#choices = new URLSearchParams(location.hash.slice(1));
    this.#viewer.close();
    this.refresh();
    const film = this.#films.find((one) => one.id === this.#choice("film"));
    if (!film) return;
    if (!this.#chosen.includes(film)) this.#chosen.unshift(film);
    this.#viewer.open(film, this.#chosen.indexOf(film), this.#chosen.length);
  }

  #filter() {
    const name = this.#choice("find").trim().toLowerCase();
    const reason = this.#choice("reason");
    const [over, under] = [this.#choice("over"), this.#choice("under")].map(parseFloat);
    const statuses = STATUSES.filter((status) => !this.#choice(status));
    const tests = [(film) => statuses.includes(film.status)];
    if (name) tests.push((film) => film.file.toLowerCase().includes(name));
    if (reason) tests.push((film) => film.reasons.map(kindOf).includes(reason));
    if (!isNaN(over)) tests.push((film) => film.ctr !== null && film.ctr > over);
    if (!isNaN(under)) tests.push((film) => film.ctr !== null && film.ctr <= under);
    if (SUBSETS.has(this.#choice("only"))) tests.push(SUBSETS.get(this.#choice("only")));
    return (film) => tests.every((test) => test(film));
  }

  #showControls() {
    for (const status of STATUSES) {
      control(status).checked = !this.#choice(status);
      control(`${status}-count`).textContent = this.#films.filter((film) => film.status === status).length;
    }
    for (const id of FIELDS) {
      // Setting a field to the value that it has would drop a half-typed "0."
      if (control(id).value !== this.#choice(id)) control(id).value = this.#choice(id);
    }
  }

  #showReasons() {
    const chosen = this.#choice("reason");
    const counts = new Map(chosen ? [[chosen, 0]] : []);
    for (const film of this.#films) {
      for (const kind of new Set(film.reasons.map(kindOf))) counts.set(kind, (counts.get(kind) ?? 0) + 1);
    }
    const commonestFirst = [...counts].sort((a, b) => b[1] - a[1]);
    const buttons = commonestFirst.map(([kind, count]) => {
      const onclick = () => this.choose({ reason: kind === chosen ? "" : kind });
      const properties = { type: "button", ariaPressed: String(kind === chosen), onclick };
      return element("button", properties, element("b", {}, count), ` ${kind}`);
    });
    control("reasons").replaceChildren(...buttons);
    control("tally").hidden = !buttons.length;
  }

  #showCards() {
    const first = (this.#page - 1) * PAGE_SIZE;
    const films = this.#chosen.slice(first, first + PAGE_SIZE);
    const last = first + films.length;
    document.querySelector("main").replaceChildren(...films.map((film) => this.#card(film)));
    control("place").textContent = films.length ? `${first + 1} to ${last} of ${this.#chosen.length}` : "No films";
    control("back").disabled = first === 0;
    control("next").disabled = last === this.#chosen.length;
  }

  #card(film) {
    const path = film.file.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", {})]);
    const link = element("a", { href: this.addressOf(film) }, element("h2", {}, ...path));
    if (film.outputs.overlay) link.prepend(element("img", { loading: "lazy", alt: "", src: overlayAddress(film) }));
    const card = element("article", {}, link, ...summary(film));
    card.dataset.status = film.status;
    return card;
  }

  #turnTo(page) {
    this.#remember({ page });
    this.#showCards();
    this.#scrollToFirst();
  }

  #scrollToFirst() {
    const hidden = control("choices").getBoundingClientRect().bottom;
    if (hidden < 0) scrollBy(0, hidden);
  }

  #step(by) {
    const index = this.#chosen.indexOf(this.#viewer.film) + by;
    const film = this.#chosen[index];
    this.#remember({ film: film.id, page: Math.floor(index / PAGE_SIZE) + 1 });
    this.#viewer.open(film, index, this.#chosen.length);
  }

  #leave() {
    const film = this.#viewer.film;
    this.#remember({ film: "" });
    this.#restore();
    const links = [...document.querySelectorAll("article > a")];
    links.find((link) => link.hash === this.addressOf(film))?.focus();
  }
}

function byStatus(a, b) {
  return STATUSES.indexOf(a.status) - STATUSES.indexOf(b.status);
}
