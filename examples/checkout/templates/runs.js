// Back shows the page as it was. Bring its lists up to date, and leave its forms as they are.
addEventListener("pageshow", async (event) => {
  const [navigation] = performance.getEntriesByType("navigation");
  if (!event.persisted && navigation?.type !== "back_forward") return;
  const { address } = document.querySelector("[data-address]").dataset;
  const response = await fetch(address, { cache: "no-store" });
  if (!response.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.querySelectorAll(".runs").forEach((list) => list.replaceWith(page.getElementById(list.id)));
});
