// The server renders everything. These scripts only keep a page current, and send commands without leaving it.
import { sendCommand, sendPoke } from "./commands.js";
import { refreshPage, startRefreshing } from "./refresh.js";

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  sendPoke(event.target).then(refreshPage);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-url]");
  if (button) sendCommand(button).then(refreshPage);
});

// After Back, a browser shows old rows beside what was last typed.
addEventListener("pageshow", (event) => {
  document.querySelector(".search")?.reset();
  if (event.persisted) refreshPage();
});

startRefreshing();
