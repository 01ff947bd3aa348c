// Sends an operator's commands, and shows their progress and results. Users' text is only ever set as `textContent`.
import { getPageUrl } from "./refresh.js";

const MESSAGE_MS = 8000;
const PAST_TENSE = { pause: "paused", resume: "resumed", stop: "stopped", start: "started", retry: "retried", discard: "discarded" };
const getById = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const openUrls = new Set();
let messageTimer;

getById("dismiss").addEventListener("click", () => showDetails([]));

// Leaving the page would end a command that is under way.
addEventListener("beforeunload", (event) => getById("progress").hidden || event.preventDefault());

export async function sendPoke(form) {
  const name = form.dataset.name;
  showMessage(`Poking ${name ?? "all"}…`);
  try {
    const response = await fetch(new URL(form.getAttribute("action"), getPageUrl()), { method: "POST" });
    const report = await response.json();
    showMessage(response.ok ? describePoke(name, report) : report.detail, MESSAGE_MS);
  } catch (error) {
    showMessage(`The poke of ${name ?? "all"} got no answer (${error.message}).`, MESSAGE_MS);
  }
}

export async function sendCommand(button) {
  const { url, method, question } = button.dataset;
  const command = button.ariaLabel;
  if (button.ariaDisabled || openUrls.has(url) || (question && !(await confirmCommand(question, button)))) return;
  openUrls.add(url);
  showDetails([]);
  showMessage(`${command}…`);
  try {
    const target = new URL(url, getPageUrl());
    if (!url.startsWith("admin/workers/")) target.searchParams.set("progress", "true");
    const response = await fetch(target, { method });
    const result = await readResult(response, command);
    if (!response.ok) showFailure(`${command}: failed.`, typeof result.detail === "string" ? result.detail : response.statusText);
    else if (method === "DELETE") location.assign(new URL("./", getPageUrl()));
    else if ("running" in result) showMessage(describeWorker(result), MESSAGE_MS);
    else showReport(result);
  } catch (error) {
    showFailure(`${command}: no result.`, `The service did not answer (${error.message}). It is safe to try again.`);
  } finally {
    openUrls.delete(url);
    getById("progress").hidden = true;
  }
}

function confirmCommand(question, button) {
  const dialog = getById("confirmation");
  getById("question").textContent = question;
  getById("confirm").textContent = button.textContent;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "confirmed")));
}

// The reply is JSON lines. Each shows progress, except the last, which is the result.
async function readResult(response, command) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (text + chunk.value).split("\n");
    text = lines.pop();
    for (const update of lines.map((line) => JSON.parse(line))) {
      if (!response.ok || "action" in update) return update;
      Object.assign(getById("progress"), { hidden: false, max: update.workers || 1, value: update.done });
      showMessage(`${command}: ${update.done.toLocaleString("en")} of ${formatCount(update.workers, "worker")}…`);
    }
  }
  if (response.ok) throw new Error("its reply ended early");
  return {};
}

function describePoke(name, report) {
  if (name === undefined) return `Shard ${report.shard}: ${report.touched} touched, ${report.failed} failed.`;
  return report.failed ? `${name} failed: ${report.failures[0].reason}.` : `${name} answered: ${report.state}.`;
}

function describeWorker({ id, running, listening, problem }) {
  if (!running) return `${id} is stopped.`;
  return listening ? `${id} is started, and listening.` : `${id} is started, but not listening: ${problem}.`;
}

function showReport(report) {
  const isAboutMessages = report.action === "retry" || report.action === "discard";
  const workers = formatCount(report.changed, "worker");
  const subject = isAboutMessages ? `${formatCount(report.messages, "message")} of ${workers}` : workers;
  const sentences = [
    `${subject} ${PAST_TENSE[report.action]}${report.shard === "0/1" ? "" : ` in shard ${report.shard}`}.`,
    report.messages_left && `${report.messages_left.toLocaleString("en")} left.`,
    report.failures.length && `${formatCount(report.failures.length, "worker")} failed.`,
    report.done < report.workers && `${formatCount(report.workers - report.done, "worker")} not called.`,
    report.failures.length && "It is safe to try again.",
  ];
  const failures = report.failures.map(({ actor_type, id, reason, detail }) => `${actor_type}/${id}: ${reason}: ${detail}`);
  const details = [...report.warnings, ...failures];
  showMessage(sentences.filter(Boolean).join(" "), details.length ? 0 : MESSAGE_MS);
  showDetails(details);
}

function showFailure(message, detail) {
  showMessage(message);
  showDetails([detail]);
}

// Details stay until they are dismissed, or another command starts.
function showDetails(lines) {
  if (!lines.length && !getById("outcome").hidden) showMessage("");
  getById("outcome").hidden = !lines.length;
  getById("outcome-lines").replaceChildren(
    ...lines.map((textContent) => Object.assign(document.createElement("li"), { textContent })),
  );
}

function showMessage(text, milliseconds) {
  getById("message").textContent = text;
  clearTimeout(messageTimer);
  if (milliseconds) messageTimer = setTimeout(showMessage, milliseconds, "");
}
