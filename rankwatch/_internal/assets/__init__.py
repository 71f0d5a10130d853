"""Scripts and styles for both the console and reports. A report joins the scripts, so none may import."""
