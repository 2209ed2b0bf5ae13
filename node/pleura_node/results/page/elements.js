// What the list and the viewer both show of a film. Text only ever enters the page as text nodes.

const control = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function address(path) {
  return path.split("/").map(encodeURIComponent).join("/");
}

function overlayAddress(film) {
  const edition = film.edition ? `?${film.edition}` : ""; // a corrected film's picture keeps its name
  return address(film.outputs.overlay) + edition;
}

function summary(film) {
  const headline = element("p", {}, element("b", {}, film.status));
  if (film.ctr !== null) headline.append(` · CTR ${film.ctr.toFixed(2)}`);
  if (film.view) headline.append(` · ${film.view}`);
  const lines = [
    ["person", film.reviewed && `By a person: ${film.reviewed}`],
    ["person", film.unsaved && "Has unsaved changes"],
    ["", film.reasons.join("; ")],
    ["quiet", film.notes.join("; ")],
  ];
  const written = lines.filter(([, text]) => text);
  return [headline, ...written.map(([className, text]) => element("p", { className }, text))];
}
