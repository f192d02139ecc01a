// The buttons that cancel or retry a job. job_actions.py says why the request has a header of its own.

document.addEventListener("click", async ({ target }) => {
  const { action, serial, question } = target.dataset ?? {};
  if (!action || (question && !confirm(question))) return;
  target.disabled = true;
  try {
    const response = await fetch(action, { method: "POST", headers: { "Job-Serial": serial } });
    const { error, hint, unchanged } = await response.json();
    if (response.status === 401) location.reload();
    else if (!response.ok) alert(`Nothing was changed: ${error}. ${hint}`);
    else for (const [job, state] of Object.entries(unchanged)) alert(`Nothing was changed: ${job} is now ${state}.`);
  } catch {
    alert("The server didn't answer, so the job may or may not have changed.");
  }
  target.disabled = false;
});
