// Keeps how far each part of the page is scrolled in the address, and scrolls there again when that is opened.
import { noteOptions, optionsOf } from "./address";
import { isLoading } from "./data";

/** By the name of its option. On a narrow screen, the window scrolls in place of the page. */
const SCROLLERS = { window: "html", page: "main", list: ".list", detail: ".detail", changes: ".changes" };
const PAUSE = 100; // milliseconds
const SETTLED = 12; // frames in a row in which nothing was loading

let timer: number | undefined;
let frame: number | undefined;

function save() {
  clearTimeout(timer);
  timer = undefined;
  if (frame !== undefined) return;
  const tops = Object.entries(SCROLLERS).map(([name, selector]) => {
    const top = Math.round(document.querySelector(selector)?.scrollTop ?? 0);
    return [name, top > 0 ? `${top}` : ""];
  });
  noteOptions(Object.fromEntries(tops));
}

/** Browsers limit how often an address may change, so it waits for a pause. */
export function saveScrollingSoon() {
  clearTimeout(timer);
  timer = setTimeout(save, PAUSE);
}

export function stopRestoring() {
  if (frame !== undefined) cancelAnimationFrame(frame);
  frame = undefined;
}

/** The content arrives in parts, so the positions are held until it is all there, or the reader takes over. */
export function restoreScrolling() {
  stopRestoring();
  const options = optionsOf(location.hash);
  const wanted = Object.entries(SCROLLERS).filter(([name]) => Number(options[name]) > 0);
  for (const selector of [SCROLLERS.window, SCROLLERS.page]) document.querySelector(selector)?.scrollTo(0, 0);
  let idle = 0;
  const hold = () => {
    for (const [name, selector] of wanted) document.querySelector(selector)?.scrollTo(0, Number(options[name]));
    idle = isLoading() ? 0 : idle + 1;
    frame = idle < SETTLED ? requestAnimationFrame(hold) : undefined;
  };
  if (wanted.length) frame = requestAnimationFrame(hold);
}

export function watchScrolling() {
  history.scrollRestoration = "manual";
  addEventListener("scroll", saveScrollingSoon, true);
  for (const input of ["wheel", "touchstart", "pointerdown", "keydown"]) addEventListener(input, stopRestoring, true);
  for (const leaving of ["click", "beforeunload"]) addEventListener(leaving, () => timer !== undefined && save(), true);
}
