// Which films to label next, and how many are labelled so far.

SUBSETS.set("suggested", (film) => film.suggested);
SUBSETS.set("unsaved", (film) => film.unsaved);

function offerSuggestions(films, reviewer, list) {
  let first;

  async function update() {
    try {
      const { suggested, labelled, folder } = await ask("GET", "progress");
      for (const film of films) film.suggested = suggested.includes(film.id);
      first = films.find((film) => film.suggested);
      control("progress").textContent = `${labelled} labelled so far, in ${folder}/`;
    } catch (error) {
      control("progress").textContent = error.message;
    }
    control("suggest").disabled = !first;
    list.refresh();
  }

  control("suggest").disabled = true;
  control("suggest").addEventListener("click", () => {
    location.hash = new URLSearchParams({ only: "suggested", film: first.id });
  });
  reviewer.addEventListener("saved", update);
  update();
}
