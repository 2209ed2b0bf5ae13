// Keeps the page current without reloading it, which would clear what the reader has selected.
async function refresh() {
  try {
    const response = await fetch("/");
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    const shown = document.querySelector("main");
    if (getSelection().isCollapsed && !fresh.isEqualNode(shown)) shown.replaceWith(fresh);
    document.querySelector("#stale").hidden = true;
  } catch {
    document.querySelector("#stale").hidden = false;
  }
}

setInterval(refresh, 5000);
