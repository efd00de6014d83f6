// Airflow keeps the chosen theme in local storage, and other frames are told when it changes.
const followTheme = () => (document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "");
followTheme();
addEventListener("storage", followTheme);
