// The light and dark themes. This is a blocking script, so that a dark page does not flash white as it loads.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (theme) => {
    document.documentElement.dataset.theme = theme ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  };
  // Where storage is blocked, as in a sandboxed report, even reading `localStorage` throws.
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
