// Follows a replica's output.

const LARGE_PIECE = 500_000; // bytes; more is likely to follow at once
const followed = new WeakSet();

export function followLogs() {
  for (const box of document.querySelectorAll("[data-log]")) {
    if (!followed.has(box)) {
      followed.add(box);
      follow(box);
    }
  }
}

async function follow(box) {
  const note = box.querySelector("p");
  let screen;
  let offset = "0";
  let warning = "";
  while (box.isConnected) {
    let pause = 1000;
    if (!document.hidden) {
      try {
        screen ??= new (await import("./screen.js")).Screen(box.querySelector("pre"));
        const response = await fetch(`${box.dataset.log}&offset=${offset}`, { signal: AbortSignal.timeout(30_000) });
        if (response.ok) {
          const bytes = new Uint8Array(await response.arrayBuffer());
          offset = response.headers.get("Next-Offset");
          warning ||= decodeURIComponent(response.headers.get("Log-Warning") ?? "");
          await screen.write(bytes);
          if (bytes.length < LARGE_PIECE) screen.draw();
          const extent = screen.isCut ? "Only the end is shown. The download has all that is kept." : offset === "0" && "No output yet.";
          say(note, [extent, warning && `Note: ${warning}.`].filter(Boolean).join(" "));
          if (bytes.length > 4096) pause = 0;
        } else {
          const { error, hint } = await response.json();
          screen.draw();
          say(note, `${error}. ${hint}`);
          pause = 5000;
        }
      } catch {
        say(note, "The output can't be reached. Trying again.");
      }
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  screen?.close();
}

function say(note, text) {
  if (note.textContent !== text) note.textContent = text;
}
