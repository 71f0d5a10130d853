// Runs before the first paint, so that a dark page never flashes white.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (theme) => {
    document.documentElement.dataset.theme = theme ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  };
  // A browser that blocks storage throws at the mere mention of it.
  const stored = (use) => { try { return use(localStorage); } catch { return null; } };
  system.onchange = () => apply(stored((storage) => storage.getItem("theme")));
  system.onchange();
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").onclick = () => {
      const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
      const isDefault = (theme === "dark") === system.matches;
      stored((storage) => (isDefault ? storage.removeItem("theme") : storage.setItem("theme", theme)));
      apply(theme);
    };
  });
}
