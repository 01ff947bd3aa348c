// Fetches the page again periodically, and marks it when that fails.
import { patchPage } from "./patch.js";

const REFRESH_MS = 1000 * document.body.dataset.refreshSeconds;
const STALE_MS = 3 * REFRESH_MS;
const LOCAL_TIME = new Intl.DateTimeFormat("en", {
  month: "short", day: "2-digit", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
  timeZoneName: "short",
});

let refreshedAt = Date.now();
let failure = null;
let startedCount = 0;
let appliedNumber = 0;

// A URL with a password in it cannot be fetched, and the browser sends the password anyway.
export const getPageUrl = () => location.origin + location.pathname + location.search;

export function startRefreshing() {
  convertTimes(document);
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
  setInterval(markIfStale, 1000);
  (function scheduleRefresh() {
    setTimeout(() => (document.hidden ? scheduleRefresh() : refreshPage().then(scheduleRefresh)), REFRESH_MS);
  })();
}

export async function refreshPage() {
  const number = ++startedCount;
  const result = await fetchPage();
  if (number < appliedNumber) return; // A later refresh has overtaken this one.
  [appliedNumber, failure] = [number, result.failure];
  if (result.page) {
    refreshedAt = Date.now();
    convertTimes(result.page);
    patchPage(result.page);
  }
  markIfStale();
}

async function fetchPage() {
  try {
    const options = { headers: { "X-Page-Refresh": "true" }, signal: AbortSignal.timeout(STALE_MS) };
    const response = await fetch(getPageUrl(), options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && page.getElementById("main")) return { page };
    if (response.status === 401) return { failure: { text: "The admin token has changed.", needsSignIn: true } };
    const text = page.querySelector("#verdict p")?.textContent ?? `The service answered ${response.status}.`;
    return { failure: { text } };
  } catch (error) {
    return { failure: { text: `The service does not answer (${error.message}).` } };
  }
}

// A stale verdict may be wrong, so it is replaced and not only dimmed.
function markIfStale() {
  const age = Date.now() - refreshedAt;
  const isStale = Boolean(failure) || age > STALE_MS;
  document.body.classList.toggle("stale", isStale);
  if (!isStale) return;
  const verdict = document.getElementById("verdict");
  if (!verdict.querySelector("#stale-text")) {
    const [text, link] = [document.createElement("p"), document.createElement("a")];
    text.id = "stale-text";
    Object.assign(link, { href: getPageUrl(), textContent: "Sign in" });
    verdict.replaceChildren(document.createElement("h1"), text, link);
  }
  const [headline, text, link] = verdict.children;
  verdict.className = "verdict bad";
  headline.textContent = failure?.needsSignIn ? "Sign in again: this page is out of date" : "This page is out of date";
  text.textContent = `What it shows is ${Math.round(age / 1000)} s old. ${failure?.text ?? "The service does not answer."}`;
  link.hidden = !failure?.needsSignIn;
  document.title = "Out of date · dapr-keepalive";
}

function convertTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    if (!Number.isNaN(date.getTime())) [time.title, time.textContent] = [date.toISOString(), LOCAL_TIME.format(date)];
  }
}
