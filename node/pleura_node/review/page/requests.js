// Talking to `pleura review`. Requests go one after another, so an earlier draft never overtakes a later one.

const KEEPALIVE_BYTES = 60_000; // a request this small is still sent if the tab closes
let lastRequest = Promise.resolve();
let changesUnderWay = 0;

function ask(method, path, content) {
  const changes = method === "GET" ? 0 : 1;
  changesUnderWay += changes;
  const answer = lastRequest.then(() => send(method, path, content)).finally(() => (changesUnderWay -= changes));
  lastRequest = answer.catch(() => {});
  return answer;
}

async function send(method, path, content) {
  const body = content && JSON.stringify(content);
  const keepalive = Boolean(body) && body.length < KEEPALIVE_BYTES;
  let response;
  try {
    response = await fetch(path, { method, body, keepalive, headers: { "Content-Type": "application/json" } });
  } catch {
    throw new Error("pleura review has stopped. Start it again, and open the address that it prints.");
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
