const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const value = (id) => document.getElementById(id).value.trim().toLowerCase();

function filter() {
  const [name, status, dtype] = ["name", "status", "dtype"].map(value);
  const hasName = (element) => element.dataset.name.toLowerCase().includes(name);
  const hasDtype = (element) => !dtype || element.dataset.dtype === dtype;
  const hasStatus = (cell) => (status ? cell.className === status : cell.className !== "");
  for (const cell of all("table [data-dtype]")) cell.hidden = !hasDtype(cell);
  const rows = all("tbody tr");
  for (const row of rows) {
    row.hidden = !hasName(row) || !all("td", row).some((cell) => hasDtype(cell) && hasStatus(cell));
  }
  for (const failure of all("details")) {
    failure.hidden = !(hasName(failure) && hasDtype(failure) && ["", "failed"].includes(status));
  }
  for (const fault of all("section")) fault.hidden = all("details", fault).every((x) => x.hidden);
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} rows`;
}

function openLinked() {
  const failure = document.getElementById(location.hash.slice(1));
  if (failure) failure.open = true;
}

document.getElementById("filters").addEventListener("input", filter);
document.getElementById("filters").addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", openLinked);
filter();
openLinked();
