// A picture that can be zoomed, panned and windowed. Sends "view" when it has moved.

const MAX_ZOOM = 32;
const LEFT = 0, RIGHT = 2;

class Stage extends EventTarget {
  frame = control("stage");
  picture = control("picture");
  scale = 1; // screen pixels to one of the picture's
  left = 0;
  top = 0;
  #fitted = true;
  #pointers = new Map();

  constructor() {
    super();
    this.frame.addEventListener("pointerdown", (event) => this.#press(event));
    this.frame.addEventListener("pointermove", (event) => this.#drag(event));
    this.frame.addEventListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
    this.frame.addEventListener("contextmenu", (event) => event.preventDefault());
    this.frame.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    control("window").addEventListener("input", () => this.#applyWindow());
    control("level").addEventListener("input", () => this.#applyWindow());
    new ResizeObserver(() => (this.#fitted ? this.fit() : this.#place())).observe(this.frame);
  }

  // Resolves to whether the picture could be loaded.
  async show(source) {
    this.clear();
    this.picture.src = source;
    try {
      await this.picture.decode();
    } catch {
      return false;
    }
    this.picture.hidden = false;
    this.fit();
    return true;
  }

  clear() {
    this.picture.hidden = true;
    this.picture.removeAttribute("src");
  }

  fit() {
    const { naturalWidth, naturalHeight } = this.picture;
    if (!naturalWidth) return;
    this.scale = this.#fittingScale();
    this.left = (this.frame.clientWidth - naturalWidth * this.scale) / 2;
    this.top = (this.frame.clientHeight - naturalHeight * this.scale) / 2;
    this.#fitted = true;
    this.#place();
  }

  reset() {
    for (const slider of [control("window"), control("level")]) slider.value = slider.defaultValue;
    this.#applyWindow();
    this.fit();
  }

  // The point (x, y) of the frame stays where it is.
  zoom(factor, x = this.frame.clientWidth / 2, y = this.frame.clientHeight / 2) {
    const least = Math.min(1, this.#fittingScale() / 2);
    const scale = Math.min(MAX_ZOOM, Math.max(least, this.scale * factor));
    this.left = x - ((x - this.left) * scale) / this.scale;
    this.top = y - ((y - this.top) * scale) / this.scale;
    this.scale = scale;
    this.#fitted = false;
    this.#place();
  }

  inFrame(event) {
    const box = this.frame.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  inPicture(event) {
    const { x, y } = this.inFrame(event);
    return { x: (x - this.left) / this.scale, y: (y - this.top) / this.scale };
  }

  #fittingScale() {
    const across = this.frame.clientWidth / this.picture.naturalWidth;
    return Math.min(across, this.frame.clientHeight / this.picture.naturalHeight);
  }

  #press(event) {
    this.frame.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, { ...this.inFrame(event), button: event.button });
  }

  #drag(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const now = { ...before, ...this.inFrame(event) };
    this.#pointers.set(event.pointerId, now);
    const other = [...this.#pointers.values()].find((pointer) => pointer !== now);
    if (other) {
      const reach = (pointer) => Math.max(1, Math.hypot(pointer.x - other.x, pointer.y - other.y));
      this.zoom(reach(now) / reach(before), other.x, other.y);
    } else if (now.button === RIGHT) {
      control("window").valueAsNumber += (now.x - before.x) / 200;
      control("level").valueAsNumber += (now.y - before.y) / 400;
      this.#applyWindow();
    } else {
      this.left += now.x - before.x;
      this.top += now.y - before.y;
      this.#fitted = false;
      this.#place();
    }
  }

  #wheel(event) {
    event.preventDefault();
    const { x, y } = this.inFrame(event);
    this.zoom(Math.exp(-event.deltaY / 500), x, y);
  }

  #place() {
    this.picture.style.transform = `translate(${this.left}px, ${this.top}px) scale(${this.scale})`;
    control("zoom").textContent = `${Math.round(100 * this.scale)}%`;
    this.dispatchEvent(new Event("view"));
  }

  // A filter, since a page that is opened as a file may not read its pictures' pixels.
  #applyWindow() {
    const width = control("window").valueAsNumber;
    const level = control("level").valueAsNumber;
    for (const channel of control("greys").firstElementChild.children) {
      channel.setAttribute("slope", 1 / width);
      channel.setAttribute("intercept", 0.5 - level / width);
    }
    this.picture.style.filter = width === 1 && level === 0.5 ? "" : "url(#greys)";
  }
}
